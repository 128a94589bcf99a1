"""A bitwise reproducible scatter: a stable sort by target, then a segmented reduction."""

from collections.abc import Sequence

import cupy
import numpy as np

from cuops.core.dispatch import apply
from cuops.core.dtypes import int64, is_complex
from cuops.core.integer_math import ceil_div
from cuops.core.primitive import register_planner
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Layout, Plan, replace_extent
from cuops.cuda.gather import plan_flatten_indices
from cuops.cuda.memory import allocate_zeros, copy_contiguous
from cuops.cuda.scatter.accumulators import choose_config, uint8
from cuops.cuda.scatter.target_passes import plan_finalize
from cuops.cuda.scatter.workspace import TargetKeys, pack_workspace_params
from cuops.cuda.slice_tiling import count_stored_elements
from cuops.cuda.tuning import scatter as tuning
from cuops.ops.scatter.primitives import (
    DETERMINISTIC_SCATTER,
    compute_item_counts,
    plan_complex_scatter,
)
from cuops.ops.segment.primitives import SEGMENT_REDUCE
from cuops.ops.sort.axis import sort_axis

# The peak memory of the sort: an item's flat target, its index and the sort's buffers.
_SORT_BYTES_PER_ITEM = 30


@register_planner(DETERMINISTIC_SCATTER, "cuda")
def plan_deterministic_scatter(
    x: Layout,
    index: Layout,
    src: Layout,
    axis: int,
    reduction: Reduction,
    include_self: bool,
    check: bool,
) -> Plan:
    if is_complex(x.dtype):
        return plan_complex_scatter(DETERMINISTIC_SCATTER, (axis, reduction, include_self, check))
    # The axes along which the index is broadcast go last, as columns of rows that are sorted once.
    column_axes = TargetKeys(x, index, axis).broadcast_axes
    row_axes = [k for k in range(x.ndim) if k not in column_axes]
    order = (*row_axes, *column_axes)
    inverse_order = None if order == tuple(range(x.ndim)) else np.argsort(order).tolist()
    row_axis = row_axes.index(axis)
    row_targets = _select_axes(x, row_axes)
    row_index = _select_axes(index, row_axes)
    column_shape = _select_axes(x, column_axes).shape
    transposed_x = _select_axes(x, order)
    length = index.shape[axis]

    config = choose_config(x.dtype, reduction, length, include_self=include_self)
    keys = TargetKeys(transposed_x, _select_axes(index, order), row_axis)
    finalize_targets = plan_finalize(transposed_x, config, keys, pack_workspace_params())
    is_product = reduction is Reduction.PROD
    segment_params = (reduction if is_product else Reduction.SUM,)
    merge_totals = cupy.multiply if is_product else cupy.add
    # `finalize_targets` recognizes a target without items by this value.
    identity = config.global_dtype.type(1.0 if is_product else -0.0)

    def plan_chunk(chunk_size: int) -> Plan:
        """Each target's total and item count, over `chunk_size` items from `start` on `axis`."""
        chunk = row_index._replace(shape=replace_extent(row_index.shape, row_axis, chunk_size))
        flatten_indices = plan_flatten_indices(row_targets.shape, chunk, row_axis, check=check)

        def reduce_chunk(indices: Array, items: Array, start: int) -> tuple[Array, Array]:
            key = (*[slice(None)] * axis, slice(start, start + chunk_size))
            targets = flatten_indices(indices[key])[0].ravel()
            (permutation,) = sort_axis(targets, 0, with_values=False)
            counts = compute_item_counts(cupy, (row_targets.size,), targets, 0, length)
            offsets = allocate_zeros((row_targets.size + 1,), int64)
            cupy.cumsum(counts, out=offsets[1:])
            rows = items[key].transpose(order).reshape(chunk.size, *column_shape)
            (totals,) = apply(
                SEGMENT_REDUCE, (rows, offsets, permutation, identity), segment_params
            )
            return totals, counts

        return reduce_chunk

    chunk_size = _choose_chunk_size(x, row_index, src, length)
    first_size = (length - 1) % chunk_size + 1
    reduce_first_chunk = plan_chunk(first_size)
    reduce_full_chunk = plan_chunk(chunk_size)

    def run_deterministic(old_values: Array, indices: Array, items: Array) -> tuple[Array]:
        totals, counts = reduce_first_chunk(indices, items, 0)
        for start in range(first_size, length, chunk_size):
            chunk_totals, chunk_counts = reduce_full_chunk(indices, items, start)
            merge_totals(totals, chunk_totals, out=totals)
            counts += chunk_counts
        result = totals if totals.dtype == x.dtype else cupy.ndarray(totals.shape, x.dtype)
        finalize_targets(
            old_values, totals, counts > 0 if config.count_dtype is uint8 else counts, result
        )
        result = result.reshape(transposed_x.shape)
        return (copy_contiguous(result.transpose(inverse_order)) if inverse_order else result,)

    return run_deterministic


def _choose_chunk_size(x: Layout, row_index: Layout, src: Layout, length: int) -> int:
    """How many of the `length` items of each slice are sorted at once."""
    # A few chunks keep the workspace under twice the size of the operands and the result.
    max_bytes = 2 * (
        row_index.size * row_index.dtype.itemsize + (src.size + 2 * x.size) * x.dtype.itemsize
    )
    chunk_count = ceil_div(row_index.size * _SORT_BYTES_PER_ITEM, max_bytes)
    # A chunk materializes broadcast operands, so it must not be much larger than what is stored.
    max_items = max(
        tuning.MAX_MATERIALIZED_ITEMS,
        x.size,
        count_stored_elements(src),
        count_stored_elements(row_index),
    )
    return ceil_div(length, max(chunk_count, ceil_div(src.size, max_items)))


def _select_axes(layout: Layout, axes: Sequence[int]) -> Layout:
    return layout._replace(
        shape=tuple(layout.shape[k] for k in axes), strides=tuple(layout.strides[k] for k in axes)
    )
