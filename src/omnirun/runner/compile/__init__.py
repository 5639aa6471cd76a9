"""Compiling the functions that models and parts hand to `Backend.compile`."""
