"""Codecs, which turn frames of codes into sound and back. Several families may use one."""
