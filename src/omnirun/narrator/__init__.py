"""Speaks a text as many utterances. It is a client of the engine's ordinary and open requests."""
