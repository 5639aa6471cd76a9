"""The command line: its flags, its Hydra app, and a module for each `task`."""
