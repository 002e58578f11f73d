"""Kernel Flows: its losses, its step and its loop, and kernel ridge regression."""
