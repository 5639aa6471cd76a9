"""What a job reads, and what its results depend on. It tells whether stored work is still valid."""
