"""`python -m benchmarks report`: test, time and sanitize every kernel on one GPU."""
