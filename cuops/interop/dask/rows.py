"""Selecting and reordering rows across chunks, by indices that are known on the host.

Dask's own indexing with an integer array fails under query planning. These functions cut the rows
into ascending runs, because a run needs only a slice and a rechunk.
"""

import itertools
from collections.abc import Sequence

import dask.array as da
import numpy as np

from cuops.core.spec import Array
from cuops.interop.dask.chunks import (
    Sizes,
    get_boundaries,
    get_sizes,
    map_chunks,
    rechunk_rows,
    with_axes,
)
from cuops.interop.dask.tree import MAX_FAN_IN
from cuops.ops.gather import take_slices
from cuops.ops.shape import broadcast_to, concat

# A row that is taken more often is broadcast, so that no chunk grows by more than this factor.
MAX_ROW_COPIES = 2


def take_rows(x: Array, indices: Array, sizes: Sizes) -> Array:
    """`x[indices]`, in chunks of `sizes` rows."""
    runs = [indices[run].tobytes() for run in _find_runs(indices)]  # periodic ids repeat a run
    taken = {run: _take_ascending_rows(x, np.frombuffer(run, indices.dtype)) for run in set(runs)}
    return rechunk_rows(da.concatenate([taken[run] for run in runs]), sizes)


def merge_runs(arrays: Sequence[Array], ids: Array, max_rows: int) -> tuple[list[Array], Array]:
    """One pass of a merge sort of the rows by `ids`, none of which equals the one before.

    Returns the arrays and the ids with adjacent runs interleaved, so that each chunk holds one
    range of ids of all those runs. Rows with equal ids keep their order.
    """
    merged_arrays: list[list[Array]] = [[] for _ in arrays]
    merged_ids = []
    for runs in itertools.batched(_find_runs(ids), MAX_FAN_IN):
        run_ids = ids[runs[0].start : runs[-1].stop]
        first_ids = np.unique(np.sort(run_ids)[::max_rows])
        chunk_indices = np.searchsorted(first_ids, run_ids, "right")
        merged_ids.append(run_ids[np.argsort(chunk_indices, stable=True)])
        run_sizes = [_count_per_range(ids[run], first_ids) for run in runs]
        sizes = tuple(map(sum, zip(*run_sizes, strict=True)))
        for x, parts in zip(arrays, merged_arrays, strict=True):
            rechunked_runs = map(rechunk_rows, [x[run] for run in runs], run_sizes)
            parts.append(
                map_chunks(_join_rows, (sizes, *x.chunks[1:]), *map(with_axes, rechunked_runs))
            )
    return [da.concatenate(parts) for parts in merged_arrays], np.concatenate(merged_ids)


def _find_runs(values: Array) -> list[slice]:
    """The longest ranges in which `values` never decreases."""
    starts = np.flatnonzero(values[1:] < values[:-1]) + 1
    return list(itertools.starmap(slice, itertools.pairwise([0, *starts.tolist(), len(values)])))


def _count_per_range(ascending: Array, range_starts: Sequence[int] | Array) -> Sizes:
    return tuple(np.diff(np.searchsorted(ascending, range_starts), append=len(ascending)).tolist())


def _take_ascending_rows(x: Array, indices: Array) -> Array:
    x = x[int(indices[0]) : int(indices[-1]) + 1]
    indices = indices - indices[0]
    is_frequent = indices[MAX_ROW_COPIES:] == indices[:-MAX_ROW_COPIES]
    frequent_rows = np.unique(indices[MAX_ROW_COPIES:][is_frequent])
    boundaries = [*get_boundaries(x.chunks[0]), *frequent_rows, *(frequent_rows + 1)]
    x = rechunk_rows(x, get_sizes(boundaries))
    first_rows = get_boundaries(x.chunks[0])[:-1]
    sizes = _count_per_range(indices, first_rows)
    local_indices = da.from_array(indices - np.repeat(first_rows, sizes), (sizes,))
    chunks = (sizes, *x.chunks[1:])
    return map_chunks(_take_chunk_rows, chunks, with_axes(x), with_axes(local_indices))


def _take_chunk_rows(x: Array, indices: Array) -> Array:
    if len(x) == 1:
        return broadcast_to(x, (len(indices), *x.shape[1:]))
    return take_slices(x, indices, 0, check=False)


def _join_rows(*chunks: Array) -> Array:
    return concat(chunks)
