"""Compiles the runner's parts, and the functions that models hand to `Backend.compile`."""
