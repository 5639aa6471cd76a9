"""Triton kernels. Each is an op with the same name as the plain PyTorch definition that it replaces.

Only a model's own dimensions are compile-time constants. Counts and index tensors are left unspecialized, so the binary
that was checked at start-up is the one that serves, and no batch makes Triton compile again.
"""
