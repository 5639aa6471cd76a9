"""Qwen3-TTS and Qwen3-Omni, which have the same kind of talker."""
