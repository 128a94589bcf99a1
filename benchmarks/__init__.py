"""Benchmarks of cuops. `python -m benchmarks --help` lists the commands."""
