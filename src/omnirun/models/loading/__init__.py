"""Finds a checkpoint, and turns its tensors into layers on a device."""
