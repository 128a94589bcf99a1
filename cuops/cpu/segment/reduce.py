"""Segmented reductions, their gradients, and the expansion of segments to rows."""

from collections.abc import Callable

import numpy as np

from cuops.core.dtypes import DType, int64, widen_dtype
from cuops.core.primitive import register_planner
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Layout, Plan
from cuops.cpu import tuning
from cuops.cpu.keys import apply_mask, find_ties
from cuops.cpu.reduce.planner import divide_by_counts, plan_arg_reduce, plan_reduce
from cuops.cpu.segment.batches import (
    Batch,
    get_batch_size,
    prefers_padded_batches,
    process_batches,
    reduce_consecutive,
)
from cuops.cpu.threads import ignore_float_errors
from cuops.cpu.tiling import is_small
from cuops.ops.segment.primitives import (
    SEGMENT_ARG_REDUCE,
    SEGMENT_EXPAND,
    SEGMENT_EXTREMUM_GRAD,
    SEGMENT_REDUCE,
)


@register_planner(SEGMENT_REDUCE, "cpu")
def plan_segment_reduce(
    x: Layout, offsets: Layout, order: Layout | None, fill: Layout, reduction: Reduction
) -> Plan:
    shape = (offsets.size - 1, *x.shape[1:])
    dtype = fill.dtype
    is_mean = reduction == Reduction.MEAN
    is_streaming = x.dtype == dtype == widen_dtype(dtype) and reduction != Reduction.PROD

    def run_batched(x: Array, offsets: Array, order: Array, fill: np.generic) -> tuple[Array]:
        def reduce_batch(batch: Batch, x: Array) -> None:
            totals = batch.reduce_items(reduction, batch.read_rows(x), dtype)
            if is_mean:
                totals /= reshape_per_row(batch.lengths, totals).astype(totals.dtype)
            out[batch.segments] = totals

        out = np.full(shape, fill)
        process_batches(
            reduce_batch, x, offsets, order, is_streaming=is_streaming and x.flags.aligned
        )
        return (out,)

    if order or reduction == Reduction.PROD:
        return run_batched

    @ignore_float_errors
    def run_direct(x: Array, offsets: Array, order: None, fill: np.generic) -> tuple[Array]:
        starts = offsets[:-1]
        lengths = offsets[1:] - starts
        if np.count_nonzero(lengths) < len(lengths):  # `reduceat` mishandles empty segments
            return run_batched(x, offsets, order, fill)
        out = reduce_consecutive(reduction, x, starts, dtype)
        if is_mean:
            out /= reshape_per_row(lengths.astype(out.dtype), out)
        return (np.asarray(out, dtype, "C"),)

    if is_small(x):
        return run_direct
    is_one_batch = x.size <= get_batch_size(x.dtype, is_streaming=is_streaming)
    return _add_equal_length_path(
        run_direct if is_one_batch and not prefers_padded_batches(x, shape[0]) else run_batched,
        x,
        offsets,
        lambda dense: plan_reduce(dense, reduction, (1,), False, dtype),
    )


@register_planner(SEGMENT_ARG_REDUCE, "cpu")
def plan_segment_arg_reduce(
    x: Layout, offsets: Layout, order: Layout | None, fill: Layout, largest: bool
) -> Plan:
    shape = (offsets.size - 1, *x.shape[1:])

    def run(x: Array, offsets: Array, order: Array, fill: np.generic) -> tuple[Array, Array]:
        def reduce_batch(batch: Batch, x: Array) -> None:
            extrema = batch.find_extrema(batch.read_rows(x), largest=largest)
            values[batch.segments], indices[batch.segments] = extrema

        values = np.full(shape, fill)
        indices = np.full(shape, -1, int64)
        process_batches(reduce_batch, x, offsets, order)
        return values, indices

    def plan_dense(dense: Layout) -> Plan:
        find_extrema = plan_arg_reduce(dense, largest, (1,), False, True)

        def run_dense(items: Array) -> tuple[Array, Array]:
            values, indices = find_extrema(items)
            indices += reshape_per_row(np.arange(0, x.shape[0], dense.shape[1]), indices)
            return values, indices

        return run_dense

    return run if order else _add_equal_length_path(run, x, offsets, plan_dense)


@register_planner(SEGMENT_EXPAND, "cpu")
def plan_segment_expand(
    values: Layout, offsets: Layout, order: Layout | None, row_count: int
) -> Plan:
    shape = (row_count, *values.shape[1:])
    can_repeat = not order and (values.is_contiguous or values.size <= tuning.TILE_ELEMENTS)

    def run(values: Array, offsets: Array, order: Array) -> tuple[Array]:
        def expand_batch(batch: Batch, _: Array) -> None:
            batch.write_rows(out, batch.expand_values(batch.read_segments(values)))

        if can_repeat:
            return (values.repeat(offsets[1:] - offsets[:-1], 0),)
        out = allocate_rows(shape, values.dtype, offsets)
        process_batches(expand_batch, out, offsets, order)
        return (out,)

    return run


@register_planner(SEGMENT_EXTREMUM_GRAD, "cpu")
def plan_segment_extremum_grad(*_: Layout | None) -> Plan:
    def run(x: Array, offsets: Array, order: Array, extrema: Array, grad: Array) -> tuple[Array]:
        def map_batch(batch: Batch, x: Array) -> None:
            is_tied = find_ties(
                batch.read_rows(x), batch.expand_values(batch.read_segments(extrema))
            )
            tie_counts = batch.reduce_items(
                Reduction.SUM, is_tied, np.min_scalar_type(len(is_tied))
            )
            row_grads = np.empty(tie_counts.shape, x.dtype)
            divide_by_counts(row_grads, batch.read_segments(grad), tie_counts)
            batch.write_rows(out, apply_mask(batch.expand_values(row_grads), is_tied))

        out = allocate_rows(x.shape, x.dtype, offsets)
        process_batches(map_batch, x, offsets, order)
        return (out,)

    return run


def _add_equal_length_path(
    run_segmented: Plan, x: Layout, offsets: Layout, plan_dense: Callable[[Layout], Plan]
) -> Plan:
    """A plan that reduces segments of equal length as an axis, which needs no gather."""
    length, remainder = divmod(x.shape[0], offsets.size - 1)
    if remainder:
        return run_segmented
    shape = (offsets.size - 1, length, *x.shape[1:])
    run_dense = plan_dense(Layout(shape, x.dtype, (length * x.strides[0], *x.strides)))

    def run(x: Array, offsets: Array, *others: Array) -> tuple[Array, ...]:
        if offsets.item(1) == length and not np.count_nonzero(offsets[1:] - offsets[:-1] - length):
            return run_dense(x.reshape(shape))
        return run_segmented(x, offsets, *others)

    return run


def allocate_rows(shape: tuple[int, ...], dtype: DType, offsets: Array) -> Array:
    """A result with one row per row of x, zeroed if some rows belong to no segment."""
    return (np.empty if offsets[-1] == shape[0] else np.zeros)(shape, dtype)


def reshape_per_row(vector: Array, like: Array) -> Array:
    """`vector` reshaped to broadcast along axis 0 of `like`."""
    return vector if like.ndim == 1 else vector.reshape(-1, *[1] * (like.ndim - 1))
