"""What the reports are built from."""
