"""Turns a config into a warmed-up engine."""
