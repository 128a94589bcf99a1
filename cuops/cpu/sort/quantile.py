"""Quantiles within segments.

Segments of similar length are padded with NaN into a batch, which NumPy's vectorized sort orders
without indices. The terms of the gradient need the stable order, and use the segmented argsort.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from cuops.core.dtypes import DType, float64, get_mean_dtype, int64, is_float, widen_dtype
from cuops.core.primitive import register_planner
from cuops.core.spec import Array, Layout, Plan
from cuops.cpu import tuning
from cuops.cpu.keys import find_max, find_min
from cuops.cpu.sort.packed_keys import argsort_segments
from cuops.cpu.threads import ignore_float_errors, map_parallel
from cuops.ops.sort.columns import (
    gather_rows,
    move_columns_last,
    plan_flat_columns,
    restore_rows,
)
from cuops.ops.sort.quantile import SEGMENT_QUANTILE, SEGMENT_QUANTILE_TERMS, Quantiles

# Up to this padded size, the padding costs less than the calls for a second batch.
_MAX_SINGLE_BATCH_ELEMENTS = 1 << 13


@register_planner(SEGMENT_QUANTILE, "cpu")
def plan_quantile(
    x: Layout, offsets: Layout, order: Layout | None, q: Quantiles, skipna: bool
) -> Plan:
    dtype = get_mean_dtype(x.dtype)
    sort_dtype = widen_dtype(dtype)  # the conversion keeps the order
    quantiles = np.array(q)
    column_count = x.size // x.shape[0]
    shape = (offsets.size - 1, len(q), column_count)

    def run_quantile(array: Array, offsets: Array, order: Array) -> tuple[Array]:
        def compute_batch(segments: Array) -> None:
            batch_lengths = lengths[segments]
            batch = _gather_batch(array, order, offsets[segments], batch_lengths, sort_dtype)
            batch.sort()
            result[segments] = _read_quantiles(batch, batch_lengths, quantiles, skipna).mT

        lengths = offsets[1:] - offsets[:-1]
        result = np.full(shape, np.nan, dtype)
        map_parallel(ignore_float_errors(compute_batch), [*_iterate_batches(lengths, column_count)])
        return (result.reshape(*shape[:2], *x.shape[1:]),)

    return run_quantile


@register_planner(SEGMENT_QUANTILE_TERMS, "cpu")
def plan_quantile_terms(
    x: Layout, offsets: Layout, order: Layout | None, q: Quantiles, skipna: bool
) -> Plan:
    def find_flat_terms(items: Array, offsets: Array) -> tuple[Array, Array]:
        """The indices and weights, with the axes (segments, quantiles, 2); -1 for a zero weight."""
        valid_counts = lengths = np.diff(offsets)
        if is_float(items.dtype):
            valid_counts = lengths - np.diff(np.flatnonzero(np.isnan(items)).searchsorted(offsets))
        ranks, fraction = _locate_quantiles(np.array(q), valid_counts, lengths, skipna)
        weights = np.stack([1 - fraction, fraction], -1)
        weights[(valid_counts if skipna else lengths) == 0] = 0
        # The positions in the sorted items of the lower and the upper term.
        sorted_positions = (ranks + offsets[:-1, None])[..., None] + (0, 1)
        indices = argsort_segments(items, offsets, descending=False).take(
            sorted_positions, mode="clip"
        )
        return np.where(weights != 0, indices, -1), weights.astype(get_mean_dtype(x.dtype))

    has_tail = order is not None  # an order lists the dropped rows after the last segment
    find_column_terms = plan_flat_columns(x, offsets, lambda *_: find_flat_terms, has_tail=has_tail)

    def find_terms(array: Array, offsets: Array, order: Array) -> tuple[Array, Array]:
        terms = find_column_terms(array if order is None else gather_rows(array, order), offsets)
        indices, weights = (term[:, : len(offsets) - 1] for term in terms)  # without the tail
        indices = move_columns_last(indices, x, holds_indices=True)
        rows = indices if order is None else restore_rows(indices, order)
        return np.where(indices < 0, len(array), rows), move_columns_last(weights, x)

    return ignore_float_errors(find_terms)


def _iterate_batches(lengths: Array, column_count: int) -> Iterator[Array]:
    """The nonempty segments, in batches whose lengths differ by less than a factor of sqrt(2).

    A small input is a single batch, whatever its lengths.
    """
    segments = lengths.nonzero()[0]
    if not len(segments):
        return
    if len(segments) * find_max(lengths) * column_count <= _MAX_SINGLE_BATCH_ELEMENTS:
        yield segments
        return
    length_classes = (2 * np.log2(lengths[segments])).astype(np.uint8)
    segments = segments[length_classes.argsort(kind="stable")]
    bounds = itertools.accumulate(np.bincount(length_classes).tolist(), initial=0)
    for start, stop in itertools.pairwise(bounds):
        if start < stop:
            batch_size = max(tuning.TILE_ELEMENTS // (lengths[segments[start]] * column_count), 1)
            for first in range(start, stop, batch_size):
                yield segments[first : min(first + batch_size, stop)]


def _take_rows(x: Array, rows: Array) -> Array:
    """`x[rows]`, with `rows` clipped. `take` is faster, but would copy a strided `x` first."""
    return x.take(rows, 0, mode="clip") if x.flags.carray else x[np.minimum(rows, len(x) - 1)]


def _gather_batch(x: Array, order: Array, starts: Array, lengths: Array, dtype: DType) -> Array:
    """A new contiguous array with the axes (segments, columns, rows), padded with NaN."""
    width = find_max(lengths)
    if len(starts) == 1:
        rows: Array = slice(starts[0], starts[0] + width)
        items = x[rows] if order is None else _take_rows(x, order[rows])
    else:
        ranks = np.arange(width)
        rows = starts[:, None] + ranks
        items = _take_rows(x, rows if order is None else order.take(rows, mode="clip"))
    batch = items.reshape(len(starts), width, -1).mT
    # A slice is a view of `x`, which the in-place sort must not modify.
    batch = batch.astype(dtype, order="C", copy=len(starts) == 1 and order is None)
    if find_min(lengths) < width:  # never for a single segment
        np.copyto(batch, np.nan, where=ranks >= lengths[:, None, None])
    return batch


def _locate_quantiles(
    quantiles: Array, valid_counts: Array, lengths: Array, skipna: bool
) -> tuple[Array, Array]:
    """The lower rank and the upper weight, on a new last axis. `valid_counts` excludes NaN."""
    positions = np.maximum(valid_counts - 1, 0)[..., None] * quantiles
    if not skipna:  # the first NaN is the result
        np.copyto(positions, valid_counts[..., None], where=(valid_counts < lengths)[..., None])
    ranks = positions.astype(int64)
    return ranks, positions - ranks


def _read_quantiles(batch: Array, lengths: Array, quantiles: Array, skipna: bool) -> Array:
    """The float64 quantiles of a sorted batch, with the axes (segments, columns, quantiles)."""
    width = batch.shape[-1]
    starts = np.arange(0, batch.size, width).reshape(*batch.shape[:2], 1)
    lengths = lengths[:, None]
    valid_counts = lengths.repeat(batch.shape[1], 1)
    # NaN sorts last, so a segment has one exactly if its last element before the padding is NaN.
    has_nan = np.isnan(batch.take(starts[..., 0] + (lengths - 1)))
    if np.count_nonzero(has_nan):
        valid_counts[has_nan] = np.isnan(batch[has_nan]).argmax(-1)
    ranks, fraction = _locate_quantiles(quantiles, valid_counts, lengths, skipna)
    ranks += starts
    low = batch.take(ranks).astype(float64, copy=False)
    high = batch.take(ranks + (fraction > 0)).astype(float64, copy=False)
    gap = high - low
    # Starting from the nearer value keeps the result between the two.
    result = np.where(fraction < 0.5, low + gap * fraction, high - gap * (1 - fraction))
    if np.count_nonzero(is_finite := np.isfinite(gap)) < gap.size:
        # An infinite value or an overflowed gap needs the weighted sum, in which inf * 0 is NaN.
        result = np.where(is_finite, result, low * (1 - fraction) + high * fraction)
        np.copyto(result, low, where=fraction == 0)
    return result
