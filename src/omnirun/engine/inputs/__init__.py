"""Checks and tokenizes requests, in the caller's thread."""
