"""Running a plan for 1-D segments on every column of an N-D operand, by concatenating them."""

import math
from collections.abc import Callable

from cuops.core.arrays import get_array_module
from cuops.core.dtypes import get_unsigned_dtype
from cuops.core.spec import Array, Layout, Plan
from cuops.ops.gather import gather


def get_gathered_layout(x: Layout, row_count: int) -> Layout:
    """The layout of `gather_rows` for an order of `row_count` rows."""
    return Layout.from_shape((row_count, *x.shape[1:]), x.dtype)


def gather_rows(x: Array, order: Array) -> Array:
    shape = (len(order), *x.shape[1:])
    column = order.reshape(-1, *[1] * (x.ndim - 1))
    return gather(x, get_array_module(x).broadcast_to(column, shape), 0)


def restore_rows(indices: Array, order: Array, *, may_be_padded: bool = False) -> Array:
    """The rows `order[indices]`, for indices of any rank. If `may_be_padded`, -1 stays -1."""
    if may_be_padded:  # -1 counts from the end
        padded = get_array_module(order).full(len(order) + 1, -1, order.dtype)
        padded[:-1] = order
        order = padded
    return gather(order.reshape(-1, *[1] * (indices.ndim - 1)), indices, 0)


def plan_flat_columns(
    x: Layout, offsets: Layout, plan_flat: Callable[[Layout, Layout], Plan], *, has_tail: bool
) -> Plan:
    """A plan whose results are those of `plan_flat` for the concatenated columns of `x`.

    With `has_tail`, the rows after the last offset are one more segment of each column. Each
    result gets a leading axis of columns; `move_columns_last` undoes that.
    """
    row_count = x.shape[0]
    column_count = math.prod(x.shape[1:])
    segment_count = offsets.size if has_tail else offsets.size - 1
    flat_offsets = Layout.from_shape((column_count * segment_count + 1,), offsets.dtype)
    run_flat = plan_flat(Layout.from_shape((x.size,), x.dtype), flat_offsets)

    def run_columns(array: Array, offsets: Array) -> tuple[Array, ...]:
        xp = get_array_module(array)
        # As integers, so that the copy keeps the bits of NaNs.
        columns = xp.moveaxis(array.view(get_unsigned_dtype(x.dtype)), 0, -1)
        items = xp.ascontiguousarray(columns).reshape(-1).view(x.dtype)
        starts = xp.arange(0, x.size + 1, row_count)[:, None]
        tiled_offsets = (starts + offsets[:segment_count]).reshape(-1)[: flat_offsets.size]
        results = run_flat(items, tiled_offsets)
        return tuple(r.reshape(column_count, -1, *r.shape[1:]) for r in results)

    return run_columns


def move_columns_last(result: Array, x: Layout, *, holds_indices: bool = False) -> Array:
    """A contiguous result with the trailing axes of `x`. Flat indices become rows, or stay -1."""
    xp = get_array_module(result)
    source = xp.moveaxis(result, 0, -1)
    target = xp.empty(source.shape, source.dtype)
    if holds_indices and x.shape[0] == 1:
        xp.minimum(source, 0, out=target)
    elif holds_indices:
        xp.fmod(source, x.shape[0], out=target)
    else:
        unsigned = get_unsigned_dtype(source.dtype)
        target.view(unsigned)[...] = source.view(unsigned)
    return target.reshape(*source.shape[:-1], *x.shape[1:])
