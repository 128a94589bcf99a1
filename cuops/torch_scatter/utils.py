"""The broadcasting rule of `index`."""

from typing import Any

from cuops.core.spec import Shape
from cuops.core.types import ArrayT
from cuops.ops.shape import broadcast_to, reshape

__all__ = ["broadcast"]


def broadcast(src: ArrayT, other: Any, dim: int) -> ArrayT:
    """A view of `src` with the shape of `other`.

    A 1-D `src` lies along `dim`. Any other is aligned with the leading axes of `other`.
    """
    axis = dim + other.ndim if dim < 0 else dim
    return broadcast_to(reshape(src, align_shape(src.shape, other.ndim, axis)), other.shape)


def align_shape(shape: Shape, ndim: int, axis: int) -> Shape:
    """`shape` extended with ones to `ndim` axes."""
    leading = (1,) * axis if len(shape) == 1 else ()
    return (*leading, *shape) + (1,) * (ndim - len(leading) - len(shape))
