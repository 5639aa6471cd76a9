"""Reports to run by hand, from the repository's root: `python -m benchmarks.reports.NAME --help`."""
