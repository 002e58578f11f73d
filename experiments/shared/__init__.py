"""Data and trained networks that experiments of several subjects use."""
