"""Segmented softmax, log-softmax and logsumexp. A batch stays in cache for all its passes."""

import numpy as np

from cuops.core.dtypes import bool_
from cuops.core.primitive import register_planner
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Layout, Plan
from cuops.cpu import tuning
from cuops.cpu.keys import widen_half
from cuops.cpu.segment.batches import Batch, process_batches
from cuops.cpu.segment.reduce import allocate_rows
from cuops.ops.segment.softmax import (
    SEGMENT_LOG_SOFTMAX,
    SEGMENT_LOG_SOFTMAX_GRAD,
    SEGMENT_LOGSUMEXP,
    SEGMENT_SOFTMAX,
    SEGMENT_SOFTMAX_GRAD,
)


@register_planner(SEGMENT_SOFTMAX, "cpu")
def plan_segment_softmax(*_: Layout | None) -> Plan:
    def run(x: Array, offsets: Array, order: Array, scale: Array) -> tuple[Array]:
        def map_batch(batch: Batch, x: Array) -> None:
            weights, sums, _ = _compute_exponentials(batch, x)
            scales = 1 if scale is None else widen_half(batch.read_segments(scale))
            weights *= batch.expand_values(scales / sums)
            if scale is not None and np.isnan(sums).any():
                np.copyto(weights, 0, where=batch.expand_values(scales == 0))
            batch.write_rows(out, weights)

        out = allocate_rows(x.shape, x.dtype, offsets)
        process_batches(map_batch, x, offsets, order, is_compute_bound=True)
        return (out,)

    return run


@register_planner(SEGMENT_SOFTMAX_GRAD, "cpu")
def plan_segment_softmax_grad(*_: Layout | None) -> Plan:
    def run(y: Array, offsets: Array, order: Array, grad: Array) -> tuple[Array]:
        def map_batch(batch: Batch, y: Array) -> None:
            weights = widen_half(batch.read_rows(y))
            grads = widen_half(batch.read_rows(grad))
            items = weights * grads
            sums = _sum_items(batch, items)
            np.subtract(grads, batch.expand_values(sums), out=items)
            items *= weights
            if np.isnan(sums).any():  # a zero gradient stays zero where the softmax is NaN
                has_grad = batch.reduce_items(Reduction.AMAX, grads != 0, bool_)
                np.copyto(items, 0, where=batch.expand_values(~has_grad))
            batch.write_rows(out, items)

        out = allocate_rows(y.shape, y.dtype, offsets)
        process_batches(map_batch, y, offsets, order, is_compute_bound=True)
        return (out,)

    return run


@register_planner(SEGMENT_LOG_SOFTMAX, "cpu")
def plan_segment_log_softmax(*_: Layout | None) -> Plan:
    def run(x: Array, offsets: Array, order: Array) -> tuple[Array]:
        def map_batch(batch: Batch, x: Array) -> None:
            items, _ = _subtract_maxima(batch, x)
            items -= batch.expand_values(np.log(_sum_items(batch, np.exp(items))))
            batch.write_rows(out, items)

        out = allocate_rows(x.shape, x.dtype, offsets)
        process_batches(map_batch, x, offsets, order, is_compute_bound=True)
        return (out,)

    return run


@register_planner(SEGMENT_LOG_SOFTMAX_GRAD, "cpu")
def plan_segment_log_softmax_grad(*_: Layout | None) -> Plan:
    def run(y: Array, offsets: Array, order: Array, grad: Array) -> tuple[Array]:
        def map_batch(batch: Batch, y: Array) -> None:
            grads = widen_half(batch.read_rows(grad))
            # A sum overwrites only the padding, whose results are discarded.
            sums = _sum_items(batch, grads)
            items = np.exp(widen_half(batch.read_rows(y)))
            items *= batch.expand_values(sums)
            if not sums.all():  # a zero gradient stays zero where the log-softmax is NaN
                np.copyto(items, 0, where=batch.expand_values(sums == 0))
            batch.write_rows(out, np.subtract(grads, items, out=items))

        out = allocate_rows(y.shape, y.dtype, offsets)
        process_batches(map_batch, y, offsets, order, is_compute_bound=True)
        return (out,)

    return run


@register_planner(SEGMENT_LOGSUMEXP, "cpu")
def plan_segment_logsumexp(x: Layout, offsets: Layout, order: Layout | None) -> Plan:
    shape = (offsets.size - 1, *x.shape[1:])

    def run(x: Array, offsets: Array, order: Array) -> tuple[Array]:
        def reduce_batch(batch: Batch, x: Array) -> None:
            if len(batch.lengths) == 1:
                sums, maxima = _stream_exponentials(batch, x)
            else:
                _, sums, maxima = _compute_exponentials(batch, x)
            out[batch.segments] = np.where(np.isinf(maxima), maxima, np.log(sums) + maxima)

        out = np.full(shape, -np.inf, x.dtype)
        process_batches(reduce_batch, x, offsets, order, is_compute_bound=True)
        return (out,)

    return run


def _subtract_maxima(batch: Batch, x: Array) -> tuple[Array, Array]:
    """x - maxima as a new array, and the maxima."""
    items = widen_half(batch.read_rows(x))
    maxima = batch.reduce_items(Reduction.AMAX, items, items.dtype)
    is_temporary = not np.may_share_memory(items, x) and items.flags.writeable
    out = items if is_temporary else None
    return np.subtract(items, batch.expand_values(maxima), out=out), maxima


def _compute_exponentials(batch: Batch, x: Array) -> tuple[Array, Array, Array]:
    """exp(x - maxima), its sums, and the maxima. A non-finite maximum makes its sum NaN."""
    weights, maxima = _subtract_maxima(batch, x)
    np.exp(weights, out=weights)
    return weights, _sum_items(batch, weights), maxima


def _stream_exponentials(batch: Batch, x: Array) -> tuple[Array, Array]:
    """The sums and maxima of one segment, whose length does not affect the memory used."""
    items = batch.read_rows(x)
    maxima = widen_half(batch.reduce_items(Reduction.AMAX, items, items.dtype))
    tile_rows = max(1, tuning.TILE_ELEMENTS // maxima.size)
    sums = np.zeros(maxima.shape)
    for start in range(0, len(items), tile_rows):
        weights = widen_half(items[start : start + tile_rows]) - maxima
        sums += _sum_items(batch, np.exp(weights, out=weights))
    return sums, maxima


def _sum_items(batch: Batch, items: Array) -> Array:
    return batch.reduce_items(Reduction.SUM, items, items.dtype).astype(items.dtype, copy=False)
