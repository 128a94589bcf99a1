"""PyTorch tensors as operands. Importing this package registers their handler and operators."""

from cuops.interop.torch import handler, operators, segments

__all__ = ["handler", "operators", "segments"]
