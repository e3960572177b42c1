"""Benchmarks of Spectre against other solvers (peers). Run `python -m benchmarks --help`."""
