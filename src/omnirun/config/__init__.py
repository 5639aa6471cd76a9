"""Composes a config with Hydra, and checks settings against their types."""
