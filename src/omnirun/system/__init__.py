"""The machine and the basics: threads, memory, files, the cache on disk, and checks of values."""
