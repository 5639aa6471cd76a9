"""The transformer layers that all families share."""
