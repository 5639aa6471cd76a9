"""Passes encodings and KV from one engine to another."""
