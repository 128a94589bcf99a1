"""`x[key]` for tensors, from slices and gathers."""

import math
from typing import Any

import numpy as np

from cuops.core.dim import is_static
from cuops.core.dispatch import (
    apply,
    get_concrete_array,
    is_concrete,
    is_operand,
    requires_grad,
    unwrap_operand,
)
from cuops.core.dtypes import bool_, get_dtype, int64
from cuops.core.errors import make_index_error
from cuops.core.primitive import Primitive
from cuops.core.spec import Array, Spec
from cuops.ops.arguments import as_extent, as_indices, as_int
from cuops.ops.elementwise.arithmetic import add, compare, multiply, where
from cuops.ops.fill import broadcast_scalar
from cuops.ops.gather import take_slices
from cuops.ops.shape import FULL_SLICE, reshape, slice_array, slice_axis


def get_item(x: Array, key: Any) -> Array:
    """Index by ints, slices, None, `...`, and index arrays or masks on adjacent axes."""
    bounds: list[tuple[Any, Any, Any]] = []
    sources: list[int | None] = []  # for each axis that stays, its axis in x; None for a new one
    arrays: dict[int, Array] = {}
    for item in _expand_key(key, x):
        axis = len(bounds)
        if item is None:
            sources.append(None)
        elif isinstance(item, slice):
            ends = (item.start, item.stop, item.step)
            bounds.append(tuple(_as_slice_bound(end) for end in ends))
            sources.append(axis)
        elif _is_array(item):
            arrays[len(sources)] = item
            bounds.append(FULL_SLICE)
            sources.append(axis)
        else:
            index = as_int(item, "an index")
            if is_static(x.shape[axis]) and not -x.shape[axis] <= index < x.shape[axis]:
                raise make_index_error(index, x.shape[axis])
            bounds.append((index, index + 1 or None, None))
    x = slice_array(x, tuple(bounds))
    x = reshape(x, [1 if axis is None else x.shape[axis] for axis in sources])
    return _apply_index_arrays(x, arrays) if arrays else x


def _is_array(item: Any) -> bool:
    return isinstance(item, list | range) or is_operand(item)


def _as_slice_bound(end: Any) -> Any:
    return end if end is None else as_extent(end, "a slice bound")


def _expand_key(key: Any, x: Array) -> list[Any]:
    """One item for each axis of x, and None for each new axis."""
    items: list[Any] = []
    masks: dict[int, tuple[int, ...]] = {}
    for item in key if isinstance(key, tuple) else (key,):
        item = as_indices(item, "an index") if _is_array(item) else item
        if _is_array(item) and get_dtype(item) == bool_:
            masks[len(items)] = tuple(item.shape)
            items += get_concrete_array(item, "a mask, which decides the result's size,").nonzero()
        else:
            items.append(item)
    ellipses = [k for k, item in enumerate(items) if item is ...] or [len(items)]
    missing = x.ndim - sum(item is not None and item is not ... for item in items)
    if len(ellipses) > 1 or missing < 0:
        raise IndexError(f"too many indices for a tensor of {x.ndim} dimensions")
    for index, shape in masks.items():
        axis = sum(item is not None and item is not ... for item in items[:index])
        axis += missing if ellipses[0] < index else 0
        if is_static(*x.shape) and x.shape[axis : axis + len(shape)] != shape:
            raise IndexError(f"a mask of shape {shape} does not fit {x.shape} at axis {axis}")
    return [*items[: ellipses[0]], *[slice(None)] * missing, *items[ellipses[0] + 1 :]]


def _apply_index_arrays(x: Array, arrays: dict[int, Array]) -> Array:
    first, last = min(arrays), max(arrays)
    if last - first >= len(arrays):
        raise IndexError("index arrays must be on adjacent axes; transpose first")
    if first == last:
        return take_slices(x, arrays[first], first, check=True)
    flat = None
    for axis, index in arrays.items():
        extent = x.shape[axis]
        zeros = take_slices(broadcast_scalar(np.int64(0), (extent,), x), index, 0, check=True)
        if _is_constant_along(x, axis):  # which the reshape below would materialize
            x, resolved = slice_axis(x, axis, 0, 1), zeros
        else:
            index = apply(AS_INDEX, (x, index))[0]
            resolved = where(compare("less", index, 0), add(index, extent), index)
        outer = 0 if flat is None else multiply(flat, x.shape[axis])
        flat = add(outer, resolved)
    merged_shape = (*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :])
    return take_slices(reshape(x, merged_shape), flat, first, check=False)


def _is_constant_along(x: Array, axis: int) -> bool:
    """Whether `x` is broadcast along `axis`, and no gradient tells its elements apart."""
    return is_concrete(x) and not requires_grad(x) and not unwrap_operand(x).strides[axis]


# The index as int64, on the device of the first operand.
AS_INDEX = Primitive(
    "as_index",
    lambda like, index: (Spec(index.shape, int64),),
    lambda xp, like, layout: lambda _, index: (index.astype(int64),),
    index_operands=(1,),
)
