"""Runs a file of requests into a result folder that a later run can resume."""
