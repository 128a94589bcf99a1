"""Scatter-reduce."""
