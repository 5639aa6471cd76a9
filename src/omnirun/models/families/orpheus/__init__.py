"""Canopy Labs' Orpheus: a Llama that writes seven tokens a frame, and the SNAC codec.

This folder uses only public names and relative imports, so a copy of it can be the start of a model of your own.
"""
