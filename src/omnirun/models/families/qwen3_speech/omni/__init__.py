"""Qwen3-Omni: a thinker that listens, and a talker that reads its states."""
