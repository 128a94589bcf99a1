"""Segment reductions, softmax and their gradients."""
