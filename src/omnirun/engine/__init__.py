"""Runs requests: `inputs/` prepares one, `handle.py` submits it, and `driver.py` has the loop in `step/` run it."""
