"""Minima and maxima with their indices."""

import math
from typing import Any

import numpy as np

from cuops.core.dim import is_provably_greater
from cuops.core.dispatch import apply, validate_operand
from cuops.core.dtypes import as_dtype, int32, int64
from cuops.core.primitive import BackwardContext, Primitive
from cuops.core.spec import Array, Spec, get_reduced_shape
from cuops.core.types import ArrayT, DTypeLike
from cuops.ops.arguments import accept_aliases, as_axis
from cuops.ops.cast import astype
from cuops.ops.gather import scatter_unique
from cuops.ops.outputs import ValuesIndices
from cuops.ops.reduce.values import normalize_reduction_axes, require_nonempty_axes
from cuops.ops.shape import reshape


@accept_aliases("input", "dim", "keepdims")
def min_with_index(
    x: ArrayT, axis: int | None = None, keepdim: bool = False, flatten: bool = False
) -> ValuesIndices[ArrayT]:
    """The minimum and its first index, which gets all of the gradient. The first NaN wins.

    Args:
        x: A real array.
        axis: The axis to reduce. With None, all are reduced and indices count in C order.
        keepdim: Whether reduced axes stay, with extent 1.
        flatten: Whether to reduce all axes, whatever `axis` is.

    Returns:
        `values` and int64 `indices`.

    Raises:
        ValueError: `axis` is out of range, or a reduced axis is empty.

    Example:
        >>> cuops.min_with_index(np.array([[3, 1, 1], [0, 5, 2]]), axis=1)
        ValuesIndices(values=array([1, 0]), indices=array([1, 0]))
    """
    return ValuesIndices(*arg_reduce(x, None if flatten else axis, keepdim=keepdim, largest=False))


@accept_aliases("input", "dim", "keepdims")
def max_with_index(
    x: ArrayT, axis: int | None = None, keepdim: bool = False, flatten: bool = False
) -> ValuesIndices[ArrayT]:
    """The maximum and its first index, which gets all of the gradient. The first NaN wins.

    Args:
        x: A real array.
        axis: The axis to reduce. With None, all are reduced and indices count in C order.
        keepdim: Whether reduced axes stay, with extent 1.
        flatten: Whether to reduce all axes, whatever `axis` is.

    Returns:
        `values` and int64 `indices`.

    Raises:
        ValueError: `axis` is out of range, or a reduced axis is empty.

    Example:
        >>> cuops.max_with_index(np.array([[3, 1, 3], [0, 5, 2]]), axis=1)
        ValuesIndices(values=array([3, 5]), indices=array([0, 1]))
    """
    return ValuesIndices(*arg_reduce(x, None if flatten else axis, keepdim=keepdim, largest=True))


@accept_aliases("input", "dim", "keepdims")
def argmin(
    x: ArrayT, axis: int | None = None, keepdim: bool = False, dtype: DTypeLike = "int64"
) -> ArrayT:
    """The first index of the minimum, or of a NaN if there is one.

    Args:
        x: A real array.
        axis: The axis to reduce. With None, all are reduced and indices count in C order.
        keepdim: Whether reduced axes stay, with extent 1.
        dtype: int64 or int32.

    Returns:
        An array of `dtype`.

    Raises:
        ValueError: `axis` is out of range or empty, or `dtype` cannot hold its indices.

    Example:
        >>> cuops.argmin(np.array([[3, 1], [0, 5]]))
        array(2)
    """
    return _find_extremum_indices(x, axis, dtype, keepdim=keepdim, largest=False)


@accept_aliases("input", "dim", "keepdims")
def argmax(
    x: ArrayT, axis: int | None = None, keepdim: bool = False, dtype: DTypeLike = "int64"
) -> ArrayT:
    """The first index of the maximum, or of a NaN if there is one.

    Args:
        x: A real array.
        axis: The axis to reduce. With None, all are reduced and indices count in C order.
        keepdim: Whether reduced axes stay, with extent 1.
        dtype: int64 or int32.

    Returns:
        An array of `dtype`.

    Raises:
        ValueError: `axis` is out of range or empty, or `dtype` cannot hold its indices.

    Example:
        >>> cuops.argmax(np.array([[3, 1], [0, 5]]), axis=0)
        array([0, 1])
    """
    return _find_extremum_indices(x, axis, dtype, keepdim=keepdim, largest=True)


def arg_reduce(
    x: Array, axis: int | None, *, keepdim: bool, largest: bool, with_values: bool = True
) -> tuple[Array, ...]:
    x = validate_operand(x, "x")
    ndim = x.ndim
    axes = tuple(range(ndim)) if axis is None else (as_axis(axis, ndim),)
    if not ndim:
        x, axes, keepdim = normalize_reduction_axes(x, None, keepdim)
    return apply(ARG_REDUCE, (x,), (largest, axes, bool(keepdim), with_values))


def _find_extremum_indices(
    x: Array, axis: int | None, dtype: DTypeLike, *, keepdim: bool, largest: bool
) -> Array:
    x = validate_operand(x, "x")
    dtype = as_dtype(dtype)
    if dtype not in (int32, int64):
        raise ValueError(f"dtype must be int64 or int32, not {dtype}")
    if dtype == int32 and x.ndim:
        extent = math.prod(x.shape) if axis is None else x.shape[as_axis(axis, x.ndim)]
        if is_provably_greater(extent - 1, np.iinfo(int32).max):
            raise ValueError(f"int32 cannot hold the indices of {extent} elements")
    (indices,) = arg_reduce(x, axis, keepdim=keepdim, largest=largest, with_values=False)
    return astype(indices, dtype)


def _infer_arg_reduce(
    x: Spec, largest: bool, axes: tuple[int, ...], keepdim: bool, with_values: bool
) -> tuple[Spec, ...]:
    require_nonempty_axes(x, axes, "max" if largest else "min")
    indices = Spec(get_reduced_shape(x.shape, axes, keepdim), int64)
    return (Spec(indices.shape, x.dtype), indices) if with_values else (indices,)


def _arg_reduce_vjp(
    context: BackwardContext, largest: bool, axes: tuple[int, ...], *_: Any
) -> tuple[Array]:
    (x,) = context.operands
    shape, axis = (x.shape, axes[0]) if len(axes) == 1 else ((math.prod(x.shape),), 0)
    kept_shape = get_reduced_shape(shape, (axis,), True)
    grad = reshape(context.grads[0], kept_shape)
    indices = reshape(context.results[1], kept_shape)
    return (reshape(scatter_unique(grad, indices, axis, shape[axis]), x.shape),)


# `axes` is one axis or all of them. The results are (values, indices), or (indices,).
ARG_REDUCE = Primitive("arg_reduce", _infer_arg_reduce, vjp=_arg_reduce_vjp, saved_results=(1,))
