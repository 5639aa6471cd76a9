"""Kyutai's Mimi codec, whose encoder Qwen3-TTS clones with, and whose layers Pocket TTS's codec has too."""
