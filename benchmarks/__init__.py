"""Measurements of quality and speed. Run each module with `python -m benchmarks.NAME --help`."""
