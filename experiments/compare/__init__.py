"""Experiments on comparing representations, and on training with that distance."""
