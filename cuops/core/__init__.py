"""Shapes, dtypes, primitives and dispatch: what every other package builds on."""
