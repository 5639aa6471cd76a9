"""Kyutai's Mimi codec, whose encoder Qwen3-TTS clones with."""
