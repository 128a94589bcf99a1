"""Scatter-reduce. The order in which a target's items combine depends only on the shapes."""
