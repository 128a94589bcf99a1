"""Ops over segments of rows."""
