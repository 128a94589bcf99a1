"""Segment reductions where the rows or the ids are lazy: which partial results merge when."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from cuops.core.arrays import get_array_module, get_device_id
from cuops.core.devices import move_to_device
from cuops.core.spec import Array
from cuops.interop.dask.chunks import (
    Sizes,
    get_boundaries,
    get_sizes,
    make_chunk_vector,
    map_chunks,
    rechunk_rows,
    remove_empty_chunks,
    split_extent,
    split_results,
    with_axes,
)
from cuops.interop.dask.rows import merge_runs
from cuops.interop.dask.segment_expand import expand_groups
from cuops.interop.dask.segment_groups import (
    ChunkGroups,
    choose_chunk_rows,
    group_by_ids,
    group_rows,
    make_chunk_segments,
)
from cuops.interop.dask.segment_reducers import SegmentReducer
from cuops.interop.dask.shape import make_constant
from cuops.interop.dask.tree import MAX_FAN_IN, Partial, merge_partials
from cuops.ops.elementwise.arithmetic import where
from cuops.ops.segment.descriptor import Segments
from cuops.ops.shape import concat

# Adjacent chunks merge if that leaves at most this share of their partial results.
MAX_MERGED_RATIO = 0.75


def reduce_by_segments(reducer: SegmentReducer, x: Array, segments: Segments) -> list[Array]:
    """Reduce each chunk over the segments it touches, then merge the rows of shared segments."""
    count, fills = segments.num_segments, reducer.get_fills()
    max_rows = choose_chunk_rows(count, x)
    sizes = split_extent(count, max_rows)
    groups = group_rows(segments, x.chunks[0])
    if not len(groups.touched_ids) or 0 in x.shape:
        return [make_constant(fill, (sizes, *x.chunks[1:]), x) for fill in fills]
    partials = map_chunks(
        partial(_reduce_chunk, reducer, groups.has_offsets),
        (groups.touched_counts, *x.chunks[1:]),
        with_axes(x),
        with_axes(make_chunk_vector(get_boundaries(x.chunks[0])[:-1])),
        *groups.get_operands(),
    )
    no_fields = reducer.reduce_chunk(np.zeros(0, x.dtype), Segments.from_offsets([0]), 0)
    while (np.diff(groups.touched_ids) <= 0).any():
        fields = split_results(partials, [field.dtype for field in no_fields])
        fields, groups = _regroup_partials(fields, groups.touched_ids, count, max_rows)
        partials = map_chunks(
            partial(_merge_chunk, reducer),
            (groups.touched_counts, *x.chunks[1:]),
            *groups.get_operands(),
            *map(with_axes, fields),
            like=x,
        )
    tuples = map_chunks(partial(_finalize_chunk, reducer), partials.chunks, with_axes(partials))
    results = split_results(tuples, [fill.dtype for fill in fills])
    if len(groups.touched_ids) == count:
        return [rechunk_rows(result, sizes) for result in results]
    return _insert_empty_segments(results, groups.touched_ids, sizes, fills)


def reduce_by_lazy_ids(
    reducer: SegmentReducer, x: Array, ids: Array, num_segments: int
) -> list[Array]:
    """Any chunk may touch any segment, so each chunk of the result has a tree over all of them."""
    sizes = split_extent(num_segments, choose_chunk_rows(num_segments, x))
    row_sizes = get_sizes([*get_boundaries(x.chunks[0]), *get_boundaries(ids.chunks[0])])
    row_axis, column_axes = x.ndim, range(1, x.ndim)
    partials = map_chunks(
        partial(_reduce_id_range, reducer),
        (sizes, *x.chunks[1:], row_sizes),
        (rechunk_rows(x, row_sizes), (row_axis, *column_axes)),
        (rechunk_rows(ids, row_sizes), (row_axis,)),
        (make_chunk_vector(get_boundaries(row_sizes)[:-1]), (row_axis,)),
        with_axes(make_chunk_vector(get_boundaries(sizes)[:-1])),
        with_axes(make_chunk_vector(sizes)),
    )
    merged = merge_partials(partial(_merge_id_range, reducer), partials, (row_axis,), MAX_FAN_IN)
    finalize = partial(_finalize_id_range, reducer)
    tuples = map_chunks(finalize, (sizes, *x.chunks[1:]), (merged, (0, *column_axes, -1)))
    return split_results(tuples, [fill.dtype for fill in reducer.get_fills()])


def _regroup_partials(
    fields: Sequence[Array], ids: Array, num_segments: int, max_rows: int
) -> tuple[list[Array], ChunkGroups]:
    """Move partial results so that more rows of each segment share a chunk, in their order."""
    fields = [remove_empty_chunks(field) for field in fields]
    boundaries = np.array(get_boundaries(fields[0].chunks[0]))
    steps = np.diff(ids, prepend=-1)
    if (steps < 0).any():
        sizes = get_sizes([*boundaries[::MAX_FAN_IN].tolist(), len(ids)])
        groups = group_by_ids(ids, num_segments, sizes)
        is_reduced = len(sizes) == 1 or len(groups.touched_ids) <= MAX_MERGED_RATIO * len(ids)
        if is_reduced and max(groups.touched_counts) <= max_rows:
            return [rechunk_rows(field, sizes) for field in fields], groups
    if steps.all():  # only distant chunks share segments, as in a mean for each day of the year
        fields, ids = merge_runs(fields, ids, max_rows)
        return fields, group_by_ids(ids, num_segments, fields[0].chunks[0])
    # A boundary between equal ids moves back to the first of them, or of a subtree of them.
    starts = np.maximum.accumulate(np.where(steps, np.arange(len(ids)), 0))[boundaries[:-1]]
    rounded_boundaries = starts + (boundaries[:-1] - starts) // MAX_FAN_IN * MAX_FAN_IN
    sizes = get_sizes([*rounded_boundaries.tolist(), len(ids)])
    return [rechunk_rows(field, sizes) for field in fields], group_by_ids(ids, num_segments, sizes)


def _insert_empty_segments(
    results: Sequence[Array], nonempty_ids: Array, sizes: Sizes, fills: Sequence[np.generic]
) -> list[Array]:
    row_count = len(nonempty_ids)
    rows = np.full(sum(sizes), row_count)
    rows[nonempty_ids] = np.arange(row_count)
    groups = group_by_ids(rows, row_count, sizes)
    pairs = zip(map(remove_empty_chunks, results), fills, strict=True)
    return [expand_groups(result, groups, sizes, fill) for result, fill in pairs]


def _reduce_chunk(
    reducer: SegmentReducer,
    has_offsets: bool,
    x: Array,
    first_row: Array,
    description: Array,
    touched_ids: Array,
) -> Partial:
    segments = make_chunk_segments(has_offsets, description, touched_ids, len(x))
    return reducer.reduce_chunk(x, segments, first_row.item())


def _merge_chunk(
    reducer: SegmentReducer, ids: Array, touched_ids: Array, *fields: Array
) -> Partial:
    return reducer.merge(fields, make_chunk_segments(False, ids, touched_ids, len(ids)))


def _finalize_chunk(reducer: SegmentReducer, fields: Partial) -> tuple[Array, ...]:
    return reducer.finalize(fields)


def _reduce_id_range(
    reducer: SegmentReducer, x: Array, ids: Array, first_row: Array, first_id: Array, count: Array
) -> Partial:
    """Whether each segment of a range has a row, followed by the reducer's fields."""
    segments = Segments.from_ids(ids - first_id.item(), count.item(), mode="drop")
    return segments.lengths > 0, *reducer.reduce_chunk(x, segments, first_row.item())


def _merge_id_range(
    reducer: SegmentReducer, masks: Sequence[Array], *fields: Sequence[Array]
) -> Partial:
    xp, count = get_array_module(masks[0]), len(masks[0])
    is_nonempty = xp.stack(masks)
    ids = xp.where(is_nonempty, xp.arange(count), count).ravel()
    segments = Segments.from_ids(ids, count, mode="drop")
    return is_nonempty.any(0), *reducer.merge(tuple(map(concat, fields)), segments)


def _finalize_id_range(reducer: SegmentReducer, merged: Partial) -> tuple[Array, ...]:
    mask, *fields = merged
    results = _finalize_chunk(reducer, tuple(fields))
    is_nonempty = move_to_device(mask, get_device_id(results[0]))
    is_nonempty = is_nonempty.reshape(len(mask), *[1] * (results[0].ndim - 1))
    pairs = zip(results, reducer.get_fills(), strict=True)
    return tuple(where(is_nonempty, result, fill) for result, fill in pairs)
