"""Checkpoints and the arithmetic of each model family."""
