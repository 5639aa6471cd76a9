"""Speaks a text as a series of segments. It is a client of the engine's ordinary and open requests."""
