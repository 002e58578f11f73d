"""UKP: distances between representations."""
