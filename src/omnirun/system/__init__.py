"""The machine: threads, memory, files and the cache on disk."""
