"""Qwen3-TTS 12Hz in its published layout."""
