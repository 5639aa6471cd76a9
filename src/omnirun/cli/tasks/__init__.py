"""What each `task=` of the command line runs."""
