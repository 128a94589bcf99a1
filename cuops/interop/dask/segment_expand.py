"""`segment_expand` where the values or the ids are lazy."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from cuops.core.spec import Array
from cuops.interop.dask.chunks import (
    Sizes,
    get_boundaries,
    make_chunk_vector,
    map_chunks,
    rechunk_rows,
    split_extent,
    with_axes,
)
from cuops.interop.dask.rows import take_rows
from cuops.interop.dask.segment_groups import (
    ChunkGroups,
    choose_chunk_rows,
    group_rows,
    make_chunk_segments,
)
from cuops.interop.dask.tree import MAX_FAN_IN, Partial, merge_partials
from cuops.ops.elementwise.arithmetic import where
from cuops.ops.fill import broadcast_scalar
from cuops.ops.gather import take_slices
from cuops.ops.segment.descriptor import Segments
from cuops.ops.segment.reduce import segment_expand


def expand_by_segments(values: Array, segments: Segments) -> Array:
    """Expand lazy `values` by concrete `segments`."""
    sizes = split_extent(segments.num_rows, choose_chunk_rows(segments.num_rows, values))
    return expand_groups(values, group_rows(segments, sizes), sizes)


def expand_groups(
    values: Array, groups: ChunkGroups, sizes: Sizes, fill: np.generic | None = None
) -> Array:
    """Chunks of `sizes` rows, each of which reads only the values of the segments it touches.

    A dropped row gets `fill`, by default 0.
    """
    # A single chunk of `values` is passed whole to every task, which gathers from it. Several are
    # gathered in the graph, so that no task depends on all of them.
    is_gathered = values.numblocks[0] > 1 and len(groups.touched_ids) > 0
    if is_gathered:
        values = take_rows(values, groups.touched_ids, groups.touched_counts)
    elif values.numblocks[0] > 1:
        values = values[:1]  # no value is read, but `map_chunks` needs a single chunk
    return map_chunks(
        partial(_expand_chunk, groups.has_offsets, is_gathered, fill),
        (sizes, *values.chunks[1:]),
        with_axes(values),
        with_axes(make_chunk_vector(sizes)),
        *groups.get_operands(),
    )


def expand_by_lazy_ids(values: Array, ids: Array) -> Array:
    """Any row may need any value, so there is one task per chunk of ids and chunk of values.

    The chunks of values lie along an extra last axis of the partial results, which is merged away.
    """
    max_rows = choose_chunk_rows(len(ids), values, max(ids.chunks[0]))
    sizes = tuple(part for size in ids.chunks[0] for part in split_extent(size, max_rows))
    column_axes = range(1, values.ndim)
    partials = map_chunks(
        _expand_id_range,
        (sizes, *values.chunks[1:], values.chunks[0]),
        (values, (values.ndim, *column_axes)),
        with_axes(rechunk_rows(ids, sizes)),
        (make_chunk_vector(get_boundaries(values.chunks[0])[:-1]), (values.ndim,)),
    )
    merged = merge_partials(_merge_expanded, partials, (values.ndim,), MAX_FAN_IN)
    return map_chunks(_get_values, (sizes, *values.chunks[1:]), (merged, (0, *column_axes, -1)))


def _expand_chunk(
    has_offsets: bool,
    is_gathered: bool,
    fill: np.generic | None,
    values: Array,
    row_count: Array,
    description: Array,
    touched_ids: Array,
) -> Array:
    """One chunk of the result. With `is_gathered`, `values` has one row per touched id."""
    if not is_gathered:
        values = take_slices(values, touched_ids, 0, check=False)
    segments = make_chunk_segments(has_offsets, description, touched_ids, row_count.item())
    expanded = segment_expand(values, segments)
    return expanded if fill is None else where(_make_kept_mask(values, segments), expanded, fill)


def _expand_id_range(values: Array, ids: Array, first_id: Array) -> Partial:
    """The rows whose ids are in one chunk of `values`, from `first_id`, and their mask."""
    segments = Segments.from_ids(ids - first_id.item(), len(values), mode="drop")
    return segment_expand(values, segments), _make_kept_mask(values, segments)


def _make_kept_mask(values: Array, segments: Segments) -> Array:
    """A mask of the rows that belong to a segment, which broadcasts against the expanded rows."""
    shape = (len(values), *[1] * (values.ndim - 1))
    return segment_expand(broadcast_scalar(np.True_, shape, values), segments)


def _merge_expanded(values: Sequence[Array], masks: Sequence[Array]) -> Partial:
    """The masks are disjoint. Selecting, unlike adding, keeps the bits of -0.0 and NaN."""
    merged, is_kept = values[0], masks[0]
    for other, mask in zip(values[1:], masks[1:], strict=True):
        merged = where(mask, other, merged)
        is_kept = is_kept | mask
    return merged, is_kept


def _get_values(fields: Partial) -> Array:
    return fields[0]
