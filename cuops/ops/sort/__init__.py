"""Stable sorts."""
