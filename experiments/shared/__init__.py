"""Data, trained networks and oracles that experiments of several subjects use."""
