"""Which segments each chunk of rows touches, worked out on the host while the graph is built."""

import itertools
import math
from typing import NamedTuple

import dask.array as da
import numpy as np

from cuops.core.arrays import CPU
from cuops.core.devices import move_to_device
from cuops.core.integer_math import ceil_div
from cuops.core.spec import Array
from cuops.interop.dask.chunks import Sizes, get_boundaries
from cuops.ops.segment.descriptor import Segments, wait_for_description

# Chunks of a result grow past those of the input only to limit their number to this...
MAX_SMALL_CHUNKS = 256
# ...and only up to this size.
MAX_SMALL_CHUNK_ELEMENTS = 2**20


class ChunkGroups(NamedTuple):
    """The grouping of each chunk's rows, over only the segments that the chunk touches."""

    touched_ids: Array  # chunk after chunk, and ascending within each
    touched_counts: Sizes
    descriptions: Array  # a Dask vector; a chunk is the rows' ids, or offsets from the first row
    has_offsets: bool

    def get_operands(self) -> list[tuple[Array, tuple[int]]]:
        """The operands of `map_chunks` whose chunks `make_chunk_segments` takes."""
        touched_ids = da.from_array(self.touched_ids, (self.touched_counts,))
        return [(self.descriptions, (0,)), (touched_ids, (0,))]


def choose_chunk_rows(row_count: int, x: Array, min_elements: int = 0) -> int:
    """The rows per chunk for a result of `row_count` rows like those of `x`."""
    row_size = max(math.prod(map(max, x.chunks[1:])), 1)
    small_rows = min(ceil_div(row_count, MAX_SMALL_CHUNKS), MAX_SMALL_CHUNK_ELEMENTS // row_size)
    return max(*x.chunks[0], min_elements // row_size, small_rows, 1)


def group_rows(segments: Segments, sizes: Sizes) -> ChunkGroups:
    """Group chunks of `sizes` rows by concrete `segments`."""
    wait_for_description(segments, None)
    if segments._ids is None:
        return _group_by_offsets(move_to_device(segments._offsets, CPU), sizes)
    return group_by_ids(move_to_device(segments._ids, CPU), segments.num_segments, sizes)


def group_by_ids(ids: Array, num_segments: int, sizes: Sizes) -> ChunkGroups:
    """A dropped row has the id `num_segments`."""
    ranges = itertools.pairwise(get_boundaries(sizes))
    distinct_ids = [np.unique(ids[start:stop]) for start, stop in ranges]
    touched = [chunk_ids[chunk_ids < num_segments] for chunk_ids in distinct_ids]
    descriptions = da.from_array(ids, (sizes,))
    return ChunkGroups(np.concatenate(touched), tuple(map(len, touched)), descriptions, False)


def make_chunk_segments(
    has_offsets: bool, description: Array, touched_ids: Array, row_count: int
) -> Segments:
    """The segments of one chunk: segment `k` is the one with the id `touched_ids[k]`."""
    if has_offsets:
        return Segments.from_offsets(description, mode="drop", num_rows=row_count)
    count = len(touched_ids)
    if count and touched_ids[-1] - touched_ids[0] == count - 1:
        return Segments.from_ids(description - touched_ids[0], count, mode="drop")
    return Segments.from_ids(np.searchsorted(touched_ids, description), count, mode="drop")


def _group_by_offsets(offsets: Array, sizes: Sizes) -> ChunkGroups:
    nonempty_ids = np.flatnonzero(offsets[1:] > offsets[:-1])
    limits = np.append(offsets[nonempty_ids], offsets[-1])
    boundaries = get_boundaries(sizes)
    firsts = np.searchsorted(limits[1:], boundaries[:-1], "right").tolist()
    stops = np.searchsorted(limits[:-1], boundaries[1:], "left").tolist()
    touched, chunk_offsets = [], []
    for first, stop, first_row, size in zip(firsts, stops, boundaries, sizes, strict=False):
        touched.append(nonempty_ids[first:stop])
        chunk_offsets.append((limits[first : stop + 1] - first_row).clip(0, size))
    descriptions = da.from_array(np.concatenate(chunk_offsets), (tuple(map(len, chunk_offsets)),))
    return ChunkGroups(np.concatenate(touched), tuple(map(len, touched)), descriptions, True)
