"""`fit`: from a table to a calibrated model, through one Kernel Flow."""
