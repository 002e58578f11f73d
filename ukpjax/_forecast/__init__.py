"""Forecasts: a rule on delays, a seasonal part, and their roll-outs."""
