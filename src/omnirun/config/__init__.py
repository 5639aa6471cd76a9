"""The config: its keys as attrs classes, and how Hydra composes their values."""
