"""A package, so that no folder in it is importable by its bare name: transformers probes for `kernels`."""
