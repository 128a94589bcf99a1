"""Ops that rearrange elements without changing them. Most return views."""

import functools
import itertools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from cuops.core.dim import derive_extent, is_provably_different, is_provably_equal, is_static
from cuops.core.dispatch import apply, validate_operand
from cuops.core.primitive import BackwardContext, Primitive
from cuops.core.spec import Array, Layout, Plan, Shape, Spec, replace_extent
from cuops.core.types import ArrayT, Axes
from cuops.ops.arguments import accept_aliases, as_axes, as_axis, as_shape
from cuops.ops.cast import astype, get_common_dtype

# (start, stop, step) for each axis. Tuples, unlike slices, are what `bind_dims` and PyTorch visit.
type Bounds = tuple[tuple[Any, Any, Any], ...]
FULL_SLICE = (None, None, None)


def reshape(x: ArrayT, shape: Sequence[int]) -> ArrayT:
    """`x` with a new shape.

    Args:
        x: An array.
        shape: The extents, of which one may be -1.

    Returns:
        A view where the strides allow one, and otherwise a copy.

    Raises:
        ValueError: `shape` has another number of elements.

    Example:
        >>> cuops.reshape(np.arange(6), [2, -1]).shape
        (2, 3)
    """
    x = validate_operand(x, "x")
    shape = as_shape(shape)
    return x if is_provably_equal(x.shape, shape) else apply(RESHAPE, (x,), (shape,))[0]


@accept_aliases("input", "dim")
def unsqueeze(x: ArrayT, axis: int) -> ArrayT:
    """`x` with a new axis of extent 1.

    Args:
        x: An array.
        axis: The new axis, as an axis of the result.

    Returns:
        A view of `x`.

    Raises:
        ValueError: `axis` is out of range.

    Example:
        >>> cuops.unsqueeze(np.zeros(3), -1).shape
        (3, 1)
    """
    x = validate_operand(x, "x")
    axis = as_axis(axis, x.ndim + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@accept_aliases("input", "dim")
def squeeze(x: ArrayT, axis: Axes = None) -> ArrayT:
    """`x` without axes of extent 1.

    Args:
        x: An array.
        axis: The axes to consider; by default all. One of another extent is kept.

    Returns:
        A view of `x`.

    Raises:
        ValueError: An axis is out of range, or has an unknown extent.

    Example:
        >>> cuops.squeeze(np.zeros((1, 3, 1)), 0).shape
        (3, 1)
    """
    x = validate_operand(x, "x")
    axes = as_axes(axis, x.ndim)
    if not is_static(*(x.shape[k] for k in axes)):
        raise ValueError(f"squeeze: cannot tell whether an unknown extent of {x.shape} is 1")
    return reshape(x, [n for k, n in enumerate(x.shape) if k not in axes or n != 1])


def transpose(x: ArrayT, perm: Sequence[int] | None = None) -> ArrayT:
    """`x` with its axes permuted.

    Args:
        x: An array.
        perm: For each axis of the result, its axis of `x`; by default the reverse order.

    Returns:
        A view of `x`.

    Raises:
        ValueError: `perm` is not a permutation of the axes.

    Example:
        >>> cuops.transpose(np.zeros((2, 3, 4)), [2, 0, 1]).shape
        (4, 2, 3)
    """
    x = validate_operand(x, "x")
    order = tuple(as_axis(k, x.ndim) for k in (range(x.ndim)[::-1] if perm is None else perm))
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(f"transpose: {perm} is not a permutation of {x.ndim} axes")
    return apply(TRANSPOSE, (x,), (order,))[0]


def broadcast_to(x: ArrayT, shape: Sequence[int]) -> ArrayT:
    """`x` broadcast to a shape.

    Args:
        x: An array.
        shape: The result's shape.

    Returns:
        A view of `x`.

    Raises:
        ValueError: `x` does not broadcast to `shape`.

    Example:
        >>> cuops.broadcast_to(np.arange(2), [2, 2]).tolist()
        [[0, 1], [0, 1]]
    """
    x = validate_operand(x, "x")
    shape = as_shape(shape)
    return x if is_provably_equal(x.shape, shape) else apply(BROADCAST_TO, (x,), (shape,))[0]


@accept_aliases("input", "dim")
def concat(x: Sequence[ArrayT], axis: int = 0) -> ArrayT:
    """Arrays joined along an axis.

    Args:
        x: One or more arrays of one rank.
        axis: The axis to join.

    Returns:
        A new array of their common dtype.

    Raises:
        ValueError: `x` is empty, or the shapes differ on another axis.

    Example:
        >>> cuops.concat([np.arange(2), np.arange(3)])
        array([0, 1, 0, 1, 2])
    """
    parts = [validate_operand(part, "an item of x") for part in x]
    if not parts or not parts[0].ndim:
        raise ValueError("concat needs at least one array, of one or more dimensions")
    dtype = get_common_dtype(parts)
    parts = [astype(part, dtype) for part in parts]
    return apply(CONCAT, parts, (as_axis(axis, parts[0].ndim),))[0]


def move_axis(x: Array, source: int, destination: int) -> Array:
    """A view of `x`, as by `np.moveaxis`."""
    if type(source) is type(destination) is int and not source and not destination:
        return x
    order = list(range(x.ndim))
    order.insert(as_axis(destination, x.ndim), order.pop(as_axis(source, x.ndim)))
    return apply(TRANSPOSE, (x,), (tuple(order),))[0]


def sum_to_shape(x: Array, shape: Shape) -> Array:
    """Sum over the axes that broadcasting from `shape` repeated."""
    return x if is_provably_equal(x.shape, shape) else apply(SUM_TO, (x,), (tuple(shape),))[0]


def slice_array(x: Array, bounds: Bounds) -> Array:
    return apply(SLICE, (x,), (bounds,))[0]


def slice_axis(x: Array, axis: int, start: Any, stop: Any) -> Array:
    return slice_array(x, replace_extent((FULL_SLICE,) * x.ndim, axis, (start, stop, None)))


def broadcast_shapes(*shapes: Shape) -> Shape:
    def broadcast_extents(a: Any, b: Any) -> Any:
        if is_provably_equal(b, 1) or is_provably_equal(a, b):
            return a
        if is_provably_equal(a, 1):
            return b
        if is_static(a, b):
            raise ValueError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
        return a if is_static(a) else b if is_static(b) else derive_extent("broadcast", a, b)

    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(functools.reduce(broadcast_extents, column) for column in columns)[::-1]


def _infer_reshape(x: Spec, shape: Shape) -> tuple[Spec]:
    free_axes = [k for k, n in enumerate(shape) if is_provably_equal(n, -1)]
    resolved = shape
    if len(free_axes) == 1:
        # Shared unknown extents cancel, so that the rest stays a plain number.
        dividend, divisor = list(x.shape), []
        for extent in replace_extent(shape, free_axes[0], 1):
            matches = [k for k, n in enumerate(dividend) if is_provably_equal(n, extent)]
            if matches and not is_static(extent):
                del dividend[matches[0]]
            elif not is_provably_equal(extent, 1):
                divisor.append(extent)
        size = math.prod(dividend)
        free_extent = derive_extent("//", size, math.prod(divisor)) if divisor else size
        resolved = replace_extent(shape, free_axes[0], free_extent)
    has_negative = any(is_static(n) and n < 0 for n in resolved)
    if has_negative or is_provably_different(math.prod(x.shape), math.prod(resolved)):
        raise ValueError(f"cannot reshape {x.shape} to {shape}")
    return (Spec(resolved, x.dtype),)


def _infer_broadcast_to(x: Spec, shape: Shape) -> tuple[Spec]:
    pairs = zip(x.shape[::-1], shape[::-1], strict=False)
    has_conflict = any(is_provably_different(n, to) and n != 1 for n, to in pairs)
    if has_conflict or x.ndim > len(shape) or any(is_static(n) and n < 0 for n in shape):
        raise ValueError(f"cannot broadcast {x.shape} to {shape}")
    return (Spec(shape, x.dtype),)


def _infer_slice(x: Spec, bounds: Bounds) -> tuple[Spec]:
    pairs = zip(x.shape, bounds, strict=True)
    shape = tuple(n if b == FULL_SLICE else derive_extent("slice", n, *b) for n, b in pairs)
    return (Spec(shape, x.dtype),)


def _infer_concat(*args: Any) -> tuple[Spec]:
    first, *others, axis = args
    other_extents = replace_extent(first.shape, axis, 0)
    for part in others:
        extents = replace_extent(part.shape, axis, 0)
        if part.ndim != first.ndim or any(map(is_provably_different, extents, other_extents)):
            raise ValueError(
                f"concat: shapes {first.shape} and {part.shape} differ off axis {axis}"
            )
    extent = sum(part.shape[axis] for part in (first, *others))
    return (Spec(replace_extent(first.shape, axis, extent), first.dtype),)


def plan_broadcast(xp: ModuleType, x: Layout, shape: Shape) -> Plan:
    if xp is np:
        return lambda array: (np.broadcast_to(array, shape),)
    byte_strides = [
        0 if n == 1 else k * x.dtype.itemsize for n, k in zip(x.shape, x.strides, strict=True)
    ]
    strides = (*[0] * (len(shape) - x.ndim), *byte_strides)
    return lambda array: (xp.ndarray(shape, x.dtype, array.data, strides),)


def _plan_sum_to(xp: ModuleType, x: Layout, shape: Shape) -> Plan:
    from cuops.ops.reduce.values import sum as reduce_sum

    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(k for k, n in enumerate(padded) if n != x.shape[k])
    return lambda array: ((reduce_sum(array, axes) if axes else array).reshape(shape),)


def make_slice_key(bounds: Bounds) -> tuple[Any, ...]:
    return (*itertools.starmap(slice, bounds), ...)


def _plan_slice(xp: ModuleType, x: Layout, bounds: Bounds) -> Plan:
    key = make_slice_key(bounds)
    return lambda array: (array[key],)


def _plan_slice_grad(xp: ModuleType, *args: Any) -> Plan:
    first_key, *other_keys = map(make_slice_key, args[-2])

    @np.errstate(all="ignore")
    def add_slices(first: Array, *others: Array) -> tuple[Array]:
        result = xp.zeros(args[-1], first.dtype)
        result[first_key] = first
        for key, array in zip(other_keys, others, strict=True):
            view = result[key]
            view += array
        return (result,)

    return add_slices


def _plan_concat(xp: ModuleType, *args: Any) -> Plan:
    # cupy.concatenate uploads a table of pointers for many parts, which no graph can capture.
    (spec,) = _infer_concat(*args)
    *parts, axis = args
    keys = [(*[slice(None)] * axis, slice(*pair)) for pair in _list_ranges(parts, axis)]

    def join_arrays(*arrays: Array) -> tuple[Array]:
        result = xp.empty(*spec)
        for key, array in zip(keys, arrays, strict=True):
            result[key] = array
        return (result,)

    return join_arrays


def _list_ranges(parts: Sequence[Any], axis: int) -> list[tuple[Any, Any]]:
    ends = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    return list(itertools.pairwise(ends))


def _concat_vjp(context: BackwardContext, axis: int) -> list[Array]:
    ranges = _list_ranges(context.operands, axis)
    return [slice_axis(context.grads[0], axis, start, stop) for start, stop in ranges]


def _slice_vjp(context: BackwardContext, bounds: Bounds) -> tuple[Array, ...]:
    return apply(SLICE_GRAD, context.grads, ((bounds,), tuple(context.operands[0].shape)))


RESHAPE = Primitive(
    "reshape",
    _infer_reshape,
    lambda xp, x, shape: lambda array: (array.reshape(shape),),
    vjp=lambda context, shape: (reshape(context.grads[0], context.operands[0].shape),),
    may_alias=True,
)
TRANSPOSE = Primitive(
    "transpose",
    lambda x, order: (Spec(tuple(x.shape[k] for k in order), x.dtype),),
    lambda xp, x, order: lambda array: (array.transpose(order),),
    vjp=lambda context, order: (transpose(context.grads[0], [*map(order.index, sorted(order))]),),
    may_alias=True,
)
BROADCAST_TO = Primitive(
    "broadcast_to",
    _infer_broadcast_to,
    plan_broadcast,
    vjp=lambda context, shape: (sum_to_shape(context.grads[0], context.operands[0].shape),),
    may_alias=True,
)
SUM_TO = Primitive(
    "sum_to",
    lambda x, shape: (Spec(shape, x.dtype),),
    _plan_sum_to,
    vjp=lambda context, shape: (broadcast_to(context.grads[0], context.operands[0].shape),),
    may_alias=True,
)
SLICE = Primitive("slice", _infer_slice, _plan_slice, _slice_vjp, may_alias=True)
# Zeros of `shape`, with each operand added to its slice. Params: a tuple of bounds, and `shape`.
SLICE_GRAD: Primitive = Primitive(
    "slice_grad",
    lambda *args: (Spec(args[-1], args[0].dtype),),
    _plan_slice_grad,
    vjp=lambda context, slices, _: [slice_array(context.grads[0], bounds) for bounds in slices],
)
CONCAT = Primitive("concat", _infer_concat, _plan_concat, _concat_vjp)
