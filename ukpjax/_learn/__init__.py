"""Kernel Flows: learning kernels, and predicting with them."""
