"""Stable sorting along an axis."""

import numpy as np

from cuops.core.distinct_rows import plan_distinct_rows
from cuops.core.dtypes import int32, is_float
from cuops.core.primitive import register_planner
from cuops.core.spec import Array, Layout, Plan, replace_extent, split_shape
from cuops.cpu import tuning
from cuops.cpu.keys import find_max, find_min, from_keys, get_key_format, is_half, make_comparable
from cuops.cpu.reduce.tiled import gather_tile
from cuops.cpu.sort.packed_keys import (
    argsort_direct,
    argsort_rows,
    argsort_untiled,
    can_pack_untiled,
    prefers_direct,
    sort_in_place,
)
from cuops.cpu.threads import ignore_float_errors
from cuops.cpu.tiling import (
    AxisTiling,
    compute_slice_starts,
    copy_as_dtype,
    fill_by_tiles,
    is_small,
    map_by_tiles,
)
from cuops.ops.sort.axis import SORT


@register_planner(SORT, "cpu")
def plan_sort(
    x: Layout, axis: int, descending: bool, with_values: bool, with_indices: bool
) -> Plan:
    length = x.shape[axis]
    if is_small(x) or (with_indices and can_sort_directly(x, length)):
        return plan_direct_sort(
            x,
            axis,
            length,
            descending=descending,
            with_values=with_values,
            with_indices=with_indices,
        )
    params = axis, descending, with_values, with_indices
    if plan := plan_distinct_rows(x, axis, length, lambda rows: plan_sort(rows, *params)):
        return plan
    tiling = AxisTiling(x, (axis,), result_length=length, needs_rows=True, min_split_length=length)
    dtypes = [spec.dtype for spec in SORT.infer(x, *params)]

    def sort_tile(tile: Array) -> tuple[Array, ...]:
        rows = tile[..., 0]
        if not with_indices:
            return (_sort_values(rows, descending=descending),)
        order = argsort_rows(rows, descending)
        return (gather_rows(rows, order), order) if with_values else (order,)

    return ignore_float_errors(lambda array: tuple(tiling.map_tiles(sort_tile, array, *dtypes)))


def can_sort_directly(x: Layout, length: int) -> bool:
    """Whether `plan_direct_sort` is faster than tiling, for axis slices of `length`."""
    return x.ndim <= 32 and (
        prefers_direct(x.size, length, x.dtype) or can_pack_untiled(x.size, x.dtype)
    )


def plan_direct_sort(
    x: Layout,
    axis: int,
    k: int,
    *,
    descending: bool,
    with_values: bool = True,
    with_indices: bool = True,
) -> Plan:
    """The first `k` elements of each sorted axis slice, by one NumPy sort."""
    outer_size, length, inner_size = split_shape(x.shape, axis)
    starts = compute_slice_starts(outer_size, length, inner_size).reshape(
        replace_extent(x.shape, axis, 1)
    )
    limit = k if k < length else None
    is_packed = can_pack_untiled(x.size, x.dtype) and not prefers_direct(x.size, length, x.dtype)
    argsort = argsort_untiled if is_packed else argsort_direct

    def run_sort(array: Array) -> tuple[Array, ...]:
        indices = argsort(array, axis, limit, descending=descending)
        if not with_values:
            return (indices,)
        offsets = indices * inner_size if inner_size > 1 else indices
        values = array.take(offsets if length == x.size else starts + offsets)
        return (values, indices) if with_indices else (values,)

    return run_sort


def gather_rows(rows: Array, indices: Array) -> Array:
    """A faster `np.take_along_axis(rows, indices, 1)`."""
    if len(rows) > 1:
        return gather_tile(np.ascontiguousarray(rows)[..., None], indices[..., None])[..., 0]
    if indices.size <= tuning.TILE_ELEMENTS:
        return rows[0][indices]
    row = np.require(rows, None, ["C", "A"])
    result = np.empty(indices.shape, rows.dtype)
    return fill_by_tiles(lambda out, tile: row.take(tile, None, out, "wrap"), result, indices)


def _sort_values(rows: Array, *, descending: bool) -> Array:
    dtype = rows.dtype
    if rows.itemsize > 2:
        result = copy_as_dtype(rows, dtype)
        sort_in_place(result)
    elif rows.itemsize == 1 and rows.shape[1] > tuning.TILE_ELEMENTS:
        result = np.sort(rows, kind="stable")  # one counting pass, and no wider copy
    else:  # NumPy's vectorized sort needs 32 bits
        keys = map_by_tiles(make_comparable, rows.shape, int32, rows)
        sort_in_place(keys)
        narrow = np.int16 if is_half(dtype) else dtype
        result = map_by_tiles(
            lambda tile: from_keys(tile.astype(narrow), dtype), rows.shape, dtype, keys
        )
        del keys
    if descending:
        result = copy_as_dtype(result[:, ::-1], dtype)
    if is_float(dtype):
        _restore_bits(result, rows, descending=descending)
    return result


def _restore_bits(result: Array, rows: Array, *, descending: bool) -> None:
    """Give the sorted zeros and NaNs their input bits, in input order, as a stable sort would."""
    signed, magnitude, infinity = get_key_format(rows.dtype)
    source = rows.view(signed)
    target = result.view(signed)
    if find_min(source) == ~magnitude:  # a negative zero
        target[target & magnitude == 0] = source[source & magnitude == 0]
    if find_max(target[:, 0 if descending else -1] & magnitude) > infinity:
        target[target & magnitude > infinity] = source[source & magnitude > infinity]
