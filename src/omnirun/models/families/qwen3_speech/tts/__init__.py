"""Qwen3-TTS: CustomVoice, VoiceDesign, and Base, which clones voices."""
