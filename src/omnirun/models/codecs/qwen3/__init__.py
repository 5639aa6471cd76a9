"""The decoder of Qwen3-TTS's 12 Hz codec, and Qwen3-Omni's Code2Wav."""
