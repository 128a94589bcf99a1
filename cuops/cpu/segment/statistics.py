"""Segmented counts, variances, first and last values, and reductions that skip NaN."""

import math
from typing import Any

import numpy as np

from cuops.core.dtypes import DType, int64, widen_dtype
from cuops.core.primitive import register_planner
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Layout, Plan
from cuops.cpu.keys import get_key_format, is_half, view_bits, widen_half
from cuops.cpu.segment.batches import Batch, PaddedBatch, process_batches, take_rows
from cuops.cpu.segment.reduce import reshape_per_row
from cuops.ops.segment.operators import Statistic
from cuops.ops.segment.statistics import SEGMENT_SELECT, SEGMENT_STATISTIC

# The rows that a search for a number tries from a segment's end, before it reads all rows.
_MAX_PROBES = 16


@register_planner(SEGMENT_STATISTIC, "cpu")
def plan_segment_statistic(
    x: Layout,
    offsets: Layout,
    order: Layout | None,
    fill: Layout,
    statistic: Statistic,
    skipna: bool,
    correction: float,
) -> Plan:
    shape = (offsets.size - 1, *x.shape[1:])
    dtype = fill.dtype

    def count_rows(x: Array, offsets: Array, order: Array, fill: np.generic) -> tuple[Array]:
        lengths = offsets[1:] - offsets[:-1]
        out = np.empty(shape, int64)
        out[...] = reshape_per_row(np.where(lengths, lengths, fill) if fill else lengths, out)
        return (out,)

    def run(x: Array, offsets: Array, order: Array, fill: np.generic) -> tuple[Array]:
        def reduce_batch(batch: Batch, x: Array) -> None:
            items = batch.read_rows(x)
            is_nan = find_nans(items) if skipna else None
            if statistic.reduction:
                is_neutral = fill == statistic.reduction.get_identity(dtype)
                values = reduce_numbers(batch, items, is_nan, statistic.reduction, dtype)
                if is_neutral:  # which a column of only NaN gives anyway
                    out[batch.segments] = values
                    return
            counts = count_numbers(batch, items, is_nan)
            if statistic is Statistic.COUNT:
                values = counts
            elif statistic is Statistic.MEAN:
                values /= counts.astype(values.dtype)
            elif statistic.is_dispersion:
                values = _compute_variances(batch, items, is_nan, counts, dtype, correction)
                values = np.sqrt(values) if statistic is Statistic.STD else values
            if is_nan is not None:
                np.copyto(values, fill, "unsafe", counts == 0)
            out[batch.segments] = values

        out = np.full(shape, fill)
        process_batches(reduce_batch, x, offsets, order, is_compute_bound=True)
        return (out,)

    if statistic.is_endpoint:
        is_last = statistic is Statistic.LAST
        return lambda *arrays: _select_endpoints(*arrays, is_last=is_last, skipna=skipna)[:1]
    return count_rows if statistic is Statistic.COUNT and not skipna else run


@register_planner(SEGMENT_SELECT, "cpu")
def plan_segment_select(
    x: Layout,
    offsets: Layout,
    order: Layout | None,
    fill: Layout,
    statistic: Statistic,
    skipna: bool,
) -> Plan:
    shape = (offsets.size - 1, *x.shape[1:])
    largest = statistic is Statistic.AMAX

    def select_endpoints(*arrays: Array) -> tuple[Array, Array]:
        is_last = statistic is Statistic.LAST
        values, rows = _select_endpoints(*arrays, is_last=is_last, skipna=skipna)
        return values, np.broadcast_to(rows, shape).copy()

    def select_extrema(x: Array, offsets: Array, order: Array, fill: Any) -> tuple[Array, Array]:
        def reduce_batch(batch: Batch, x: Array) -> None:
            items = batch.read_rows(x)
            is_nan = find_nans(items)
            extrema, rows = batch.find_extrema(_replace(items, is_nan, identity), largest=largest)
            # A replaced NaN may have won a tie with the identity.
            if is_nan is not None and (is_identity := extrema == identity).any():
                rows = np.where(is_identity, _find_number_rows(batch, is_nan, False), rows)
                extrema = np.where(rows < 0, fill, extrema)
            values[batch.segments], indices[batch.segments] = extrema, rows

        identity = Reduction.from_direction(largest).get_identity(x.dtype)
        values, indices = np.full(shape, fill), np.full(shape, -1, int64)
        process_batches(reduce_batch, x, offsets, order)
        return values, indices

    return select_endpoints if statistic.is_endpoint else select_extrema


def find_nans(items: Array) -> Array | None:
    """The mask of the NaN items, or None if there are none."""
    if is_half(items.dtype):
        _, magnitude_mask, infinity_key = get_key_format(items.dtype)
        is_nan = view_bits(items) & magnitude_mask > infinity_key
    else:
        is_nan = np.isnan(items)
    return is_nan if is_nan.any() else None


def count_numbers(batch: Batch, items: Array, is_nan: Array | None) -> Array:
    """Each segment's count of items that are not NaN, broadcastable to its results."""
    if is_nan is None:
        return reshape_per_row(batch.lengths, items[0] if isinstance(batch, PaddedBatch) else items)
    counts = batch.reduce_items(Reduction.SUM, ~is_nan, np.min_scalar_type(len(items)))
    return counts.astype(int64)


def reduce_numbers(
    batch: Batch, items: Array, is_nan: Array | None, reduction: Reduction, dtype: DType
) -> Array:
    """`Batch.reduce_items` without the items that are NaN."""
    reduction = Reduction.SUM if reduction is Reduction.MEAN else reduction
    items = _replace(items, is_nan, reduction.get_identity(items.dtype))
    return batch.reduce_items(reduction, items, dtype)


def _replace(items: Array, mask: Array | None, value: np.generic) -> Array:
    """`np.where(mask, value, items)`, by integer operations, which NumPy vectorizes."""
    if mask is None:
        return items
    bits, value_bits = view_bits(items), view_bits(np.asarray(value))
    if not value_bits:
        return (bits * ~mask).view(items.dtype)
    result = bits ^ value_bits
    result *= ~mask
    result ^= value_bits
    return result.view(items.dtype)


def _compute_variances(
    batch: Batch, items: Array, is_nan: Array | None, counts: Array, dtype: DType, correction: float
) -> Array:
    """The corrected two-pass algorithm, whose second term removes the mean's rounding error."""
    dtype = widen_dtype(dtype)
    items = _replace(widen_half(items).astype(dtype, copy=False), is_nan, dtype.type(0))
    counts = counts.astype(dtype)
    means = batch.reduce_items(Reduction.SUM, items, dtype) / counts
    deviations = items - batch.expand_values(means.astype(dtype, copy=False))
    if is_nan is not None:
        bits = view_bits(deviations)
        bits *= ~is_nan
    residuals = batch.reduce_items(Reduction.SUM, deviations, dtype)
    deviations *= deviations
    squares = batch.reduce_items(Reduction.SUM, deviations, dtype)
    if dtype == np.float32 and np.isinf(squares).any():  # an intermediate sum may have overflowed
        return _compute_variances(batch, items, is_nan, counts, np.dtype(np.float64), correction)
    return finish_variances(squares, residuals, counts, correction)


def finish_variances(squares: Array, residuals: Array, counts: Array, correction: float) -> Array:
    """From the sums of the squared and plain deviations. It overwrites `squares`."""
    np.subtract(squares, residuals * (residuals / counts), squares, where=squares < np.inf)
    divisors = counts - squares.dtype.type(correction)
    return np.maximum(squares, 0) / np.where(divisors > 0, divisors, np.nan)


def _find_number_rows(batch: Batch, is_nan: Array, is_last: bool) -> Array:
    """Each segment's first or last row of x that is not NaN, or -1."""
    if not is_last:
        is_missing, rows = batch.find_extrema(is_nan.view(np.uint8), largest=False)
        return np.where(is_missing, -1, rows)
    rows = batch.get_row_indices()
    rows = rows.reshape(*rows.shape, *[1] * (is_nan.ndim - rows.ndim))
    return batch.reduce_items(Reduction.AMAX, (rows + 1) * ~is_nan, int64) - 1


def _select_endpoints(
    x: Array, offsets: Array, order: Array, fill: np.generic, *, is_last: bool, skipna: bool
) -> tuple[Array, Array]:
    """Each segment's first or last value, and its row, which may have to be broadcast."""
    lengths = offsets[1:] - offsets[:-1]
    (empty_segments,) = (lengths == 0).nonzero()
    sorted_rows = offsets[1:] - 1 if is_last else offsets[:-1].copy()
    sorted_rows[empty_segments] = 0
    rows = sorted_rows if order is None else order[sorted_rows]
    values = np.require(take_rows(x, rows), requirements=["C", "W"])
    values[empty_segments] = 0
    is_nan = find_nans(values) if skipna else None
    values[empty_segments] = fill
    rows[empty_segments] = -1
    rows = reshape_per_row(rows, values)
    if is_nan is None:
        return values, rows

    def select_in_batch(batch: Batch, x: Array) -> None:
        if (is_nan := find_nans(batch.read_rows(x))) is not None:
            rows[batch.segments] = _find_number_rows(batch, is_nan, is_last)

    def read_elements(source_rows: Array, columns: Array) -> Array:
        return x[source_rows, *(np.unravel_index(columns, x.shape[1:]) if x.ndim > 1 else ())]

    rows = np.broadcast_to(rows, values.shape).copy()
    missing = pending = np.flatnonzero(is_nan)
    width = math.prod(x.shape[1:])
    rows.put(missing, -1)
    for distance in range(1, _MAX_PROBES):
        pending = pending[lengths[pending // width] > distance]
        if not len(pending) or len(pending) * _MAX_PROBES > x.size:
            break
        segments, columns = np.divmod(pending, width)
        probes = sorted_rows[segments] + (-distance if is_last else distance)
        probes = probes if order is None else order[probes]
        is_nan = find_nans(read_elements(probes, columns))
        rows.put(pending, probes if is_nan is None else np.where(is_nan, -1, probes))
        pending = pending[:0] if is_nan is None else pending[is_nan]
    if len(pending):
        process_batches(select_in_batch, x, offsets, order)
    found = rows.take(missing)
    values.put(missing, np.where(found < 0, fill, read_elements(found, missing % width)))
    return values, rows
