"""What goes into an engine and what comes out."""
