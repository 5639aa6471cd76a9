"""The loop that schedules, runs and reads one model's steps. Start at `loop.py`."""
