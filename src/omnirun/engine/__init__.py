"""The step loop, and how it is put together from a config."""
