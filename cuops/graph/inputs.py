"""Declaring the inputs of a program, and checking arrays against them."""

from collections.abc import Sequence
from typing import Any

from cuops.core.dim import is_static
from cuops.core.dtypes import as_dtype, get_dtype
from cuops.core.spec import Array
from cuops.ops.arguments import as_int


class InputSpec:
    """Describes an argument of a `to_static` function.

    Args:
        shape: Its extents; None or -1 matches any size.
        dtype: Its dtype.
        name: What errors call it.
        stop_gradient: True if the function never differentiates with respect to an array.
    """

    def __init__(
        self,
        shape: Sequence[int | None],
        dtype: Any = "float32",
        name: str | None = None,
        stop_gradient: bool = False,
    ) -> None:
        extents = [-1 if n is None else as_int(n, "an extent") for n in shape]
        if any(n < -1 for n in extents):
            raise ValueError(f"an extent must be None, -1 or a size, but the shape is {shape}")
        self.shape = tuple(None if n == -1 else n for n in extents)
        self.dtype, self.name, self.stop_gradient = as_dtype(dtype), name, stop_gradient

    def __repr__(self) -> str:
        return f"InputSpec({self.shape}, {self.dtype.name!r}, name={self.name!r})"


def require_match(array: Array, declared: Any, name: str) -> None:
    """Check an array against a `Symbol` or an `InputSpec`."""
    pairs = zip(declared.shape, array.shape, strict=False)
    fits = all(
        expected is None or not is_static(expected) or expected == actual
        for expected, actual in pairs
    )
    if not fits or len(declared.shape) != array.ndim or get_dtype(array) != declared.dtype:
        raise ValueError(
            f"{name} must be {declared.dtype} of shape {declared.shape}, "
            f"but is {array.dtype} of shape {tuple(array.shape)}"
        )
