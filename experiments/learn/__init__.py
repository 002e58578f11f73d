"""Experiments on learning kernels: regression, forecasting and deep kernels."""
