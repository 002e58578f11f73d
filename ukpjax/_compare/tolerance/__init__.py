"""Distances to a stated relative error, by deflation."""
