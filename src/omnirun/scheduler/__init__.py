"""Decides what each step computes. Plain Python, no tensors."""
