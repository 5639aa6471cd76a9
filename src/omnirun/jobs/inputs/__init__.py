"""Reads the files of requests."""
