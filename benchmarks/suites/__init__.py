"""The pytest-benchmark suites, which `pytest benchmarks` runs."""
