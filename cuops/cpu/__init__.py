"""Planners that run each primitive with NumPy."""
