"""Reads an engine's config, sizes its KV cache and builds its parts. `api/stage.py` puts them together."""
