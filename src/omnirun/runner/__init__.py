"""Turns the scheduler's plans into tokens, hidden states and audio. Start at `runner.py`."""
