"""The result folder: its format, its writer and its readers."""
