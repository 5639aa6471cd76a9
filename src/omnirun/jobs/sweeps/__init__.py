"""Runs a job for each point of a sweep, and compares them."""
