"""Descriptions of arrays: `Spec` for shape rules, `Layout` for planners."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from cuops.core.dtypes import DType

# A NumPy or CuPy array. In `ops`, also any operand that `apply` accepts.
type Array = Any
# Extents are ints, or `Dim`s while tracing.
type Shape = tuple[Any, ...]
# Takes a primitive's operands and returns its results. It keeps no buffer, stream or pointer.
type Plan = Callable[..., tuple[Array, ...]]


class Spec(NamedTuple):
    shape: Shape
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Layout(NamedTuple):
    """Everything about an operand that a plan may depend on."""

    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...]  # in elements; may be zero or negative
    misalignment: int = 0  # the first element's address modulo 16; always 0 on the CPU

    @classmethod
    def from_shape(cls, shape: tuple[int, ...], dtype: DType) -> "Layout":
        """The layout of a newly allocated array."""
        return cls(shape, dtype, tuple(math.prod(shape[k + 1 :]) for k in range(len(shape))))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        dense_strides = Layout.from_shape(self.shape, self.dtype).strides
        axes = zip(self.shape, self.strides, dense_strides, strict=True)
        return self.size == 0 or all(n == 1 or actual == expected for n, actual, expected in axes)


def replace_extent(shape: Shape, axis: int, extent: Any) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def get_reduced_shape(shape: Shape, axes: tuple[int, ...], keepdim: bool) -> Shape:
    reduced = list(shape)
    for axis in reversed(axes):
        reduced[axis : axis + 1] = (1,) if keepdim else ()
    return tuple(reduced)


def split_shape(shape: Shape, axis: int) -> tuple[Any, Any, Any]:
    """View a shape as (outer, extent of `axis`, inner)."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
