"""The main jobs, run on a device (`check`) or compiled for an absent one (`cross_compile`)."""
