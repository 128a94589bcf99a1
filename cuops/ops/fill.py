"""Arrays whose values depend on no operand. Their `like` operand supplies only the device."""

import math
from types import ModuleType

import numpy as np

from cuops.core.dispatch import apply, validate_operand
from cuops.core.dtypes import DType, as_dtype, int64
from cuops.core.primitive import Primitive
from cuops.core.spec import Array, Layout, Plan, Shape, Spec
from cuops.core.types import ArrayT, DTypeLike, Scalar
from cuops.ops.arguments import as_scalar
from cuops.ops.shape import plan_broadcast


def full_like(x: ArrayT, fill_value: Scalar, dtype: DTypeLike | None = None) -> ArrayT:
    """A constant array with the shape and device of `x`.

    Args:
        x: An array, which may be symbolic with unknown extents.
        fill_value: A number.
        dtype: The result's dtype; by default that of `x`.

    Returns:
        A new array, with no gradient.

    Raises:
        ValueError: `dtype` cannot hold `fill_value`.

    Example:
        >>> cuops.full_like(np.zeros(2), 7, "int8")
        array([7, 7], dtype=int8)
    """
    x = validate_operand(x, "x")
    value = as_scalar(fill_value, as_dtype(x.dtype if dtype is None else dtype), "fill_value")
    return apply(FULL, (x, value), (tuple(x.shape), False))[0]


def ones_like(x: ArrayT, dtype: DTypeLike | None = None) -> ArrayT:
    """`full_like(x, 1, dtype)`.

    Example:
        >>> cuops.ones_like(np.zeros(2))
        array([1., 1.])
    """
    return full_like(x, 1, dtype)


def zeros_like(x: ArrayT, dtype: DTypeLike | None = None) -> ArrayT:
    """`full_like(x, 0, dtype)`.

    Example:
        >>> cuops.zeros_like(np.ones(2))
        array([0., 0.])
    """
    return full_like(x, 0, dtype)


def broadcast_scalar(value: np.generic, shape: Shape, like: Array) -> Array:
    """One element, viewed as `shape`."""
    return apply(FULL, (like, value), (tuple(shape), True))[0]


def make_iota(shape: Shape, like: Array, start: int = 0) -> Array:
    """Consecutive int64s in C order."""
    return apply(IOTA, (like,), (tuple(shape), start))[0]


def make_extent_array(extent: object, dtype: DType, like: Array) -> Array:
    """An extent that may be unknown until run time, as a 0-d array."""
    return apply(EXTENT, (like,), (extent, dtype))[0]


def _plan_full(xp: ModuleType, like: Layout, value: Layout, shape: Shape, is_view: bool) -> Plan:
    broadcast = plan_broadcast(xp, value, shape) if is_view and shape else None

    def fill_array(_: Array, scalar: np.generic) -> tuple[Array, ...]:
        result = xp.ndarray(() if is_view else shape, value.dtype)
        result.fill(scalar)
        return broadcast(result) if broadcast else (result,)

    return fill_array


def _plan_iota(xp: ModuleType, like: Layout, shape: Shape, start: int) -> Plan:
    return lambda _: (xp.arange(start, start + math.prod(shape), dtype=int64).reshape(shape),)


def _plan_extent(xp: ModuleType, like: Layout, extent: int, dtype: DType) -> Plan:
    value = as_scalar(extent, dtype, "the extent")
    return lambda _: (xp.full((), value, dtype),)


FULL = Primitive("full", lambda like, value, shape, _: (Spec(shape, value.dtype),), _plan_full)
IOTA = Primitive("iota", lambda like, shape, start: (Spec(shape, int64),), _plan_iota)
EXTENT = Primitive("extent", lambda like, extent, dtype: (Spec((), dtype),), _plan_extent)
