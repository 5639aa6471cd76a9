"""Kyutai's Pocket TTS: a small decoder, a flow that makes one latent a step, and a codec of Mimi's layers."""
