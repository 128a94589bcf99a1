"""Stable argsorts built on NumPy's fast, unstable integer sort.

Each element becomes one word: its segment, its key and its index, from the most significant bit.
Words are distinct, so any sort puts them in the stable order. Low key bits that do not fit are
dropped, and the runs that then tie are sorted again, as segments, by those bits.
"""

import itertools
import math

import numpy as np

from cuops.core.dtypes import DType, float64, int32, int64, is_float
from cuops.core.spec import Array
from cuops.cpu import tuning
from cuops.cpu.keys import find_max, find_min, make_comparable, to_keys, view_bits
from cuops.cpu.segment.batches import partition_segments
from cuops.cpu.threads import get_thread_count, map_parallel
from cuops.cpu.tiling import fill_by_tiles, map_by_tiles, split_range

_MAX_INSERTION_SORT_LENGTH = 16  # NumPy's stable sort merges only longer rows


def sort_in_place(rows: Array) -> None:
    """An unstable sort of each row. Long rows are partitioned among threads."""
    if rows.shape[1] <= tuning.TILE_ELEMENTS or (thread_count := get_thread_count()) == 1:
        rows.sort()
        return

    def split_at_median(part: Array) -> list[Array]:
        part.partition(len(part) // 2)
        return np.split(part, [len(part) // 2])

    parts = list(rows)
    # With more than two threads, `map_parallel` needs several parts for each.
    min_part_count = 2 if thread_count == 2 else thread_count * tuning.MIN_TILES_PER_THREAD
    while len(parts) < min_part_count and len(parts[0]) > tuning.TILE_ELEMENTS:
        parts = list(itertools.chain(*map_parallel(split_at_median, parts)))
    map_parallel(np.ndarray.sort, parts)


def prefers_direct(size: int, length: int, dtype: DType) -> bool:
    """Whether NumPy's stable sort of `size` elements, in rows of `length`, beats packed words."""
    if dtype.itemsize == 1 and length >= tuning.MIN_COUNTING_SORT_LENGTH:  # a counting sort
        return size <= tuning.TILE_ELEMENTS
    max_work = tuning.MAX_MERGE_SORT_WORK * (2 if dtype == float64 else 1)
    if can_pack_untiled(size, dtype) and length > _MAX_INSERTION_SORT_LENGTH:
        max_work //= 3
    return size * length.bit_length() <= max_work


def can_pack_untiled(size: int, dtype: DType) -> bool:
    return dtype.itemsize <= 4 and size <= tuning.MAX_UNTILED_SORT_ELEMENTS


def argsort_direct(x: Array, axis: int, k: int | None, *, descending: bool) -> Array:
    """The stable argsort, or its first `k` indices, by NumPy's own stable sort."""
    x = make_comparable(x)
    if x.itemsize <= 2 and x.shape[axis] <= _MAX_INSERTION_SORT_LENGTH:
        x = x.astype(int32)  # a counting sort would clear its histogram for each row
    elif descending and x.dtype.kind == "f" and x.size and math.isnan(find_max(x)):
        x = to_keys(x)  # NumPy puts NaN last in both directions
    order = x.argsort(axis, stable=True, descending=descending)
    return np.ascontiguousarray(order) if k is None else _slice_head(order, axis, k).copy()


def argsort_untiled(x: Array, axis: int, k: int | None, *, descending: bool) -> Array:
    """Like `argsort_direct`, by words that hold a whole key of at most 32 bits and an index."""
    length = x.shape[axis]
    index_bits = (length - 1).bit_length()
    word_dtype = int32 if 8 * x.itemsize + index_bits < 32 else int64
    scale = (-1 if descending else 1) << index_bits
    words = np.multiply(to_keys(x), scale, dtype=word_dtype, order="C")
    words += np.arange(length, dtype=word_dtype).reshape(-1, *(1,) * (x.ndim - 1 - axis))
    words.sort(axis)
    return np.bitwise_and(_slice_head(words, axis, k), (1 << index_bits) - 1, dtype=int64)


def _slice_head(x: Array, axis: int, k: int | None) -> Array:
    return x[(*(slice(None),) * axis, slice(k))]


def argsort_rows(
    rows: Array, descending: bool, k: int | None = None, buffer: Array = None
) -> Array:
    """The stable argsort of each row, or its first `k` indices; possibly stored in `buffer`."""
    if prefers_direct(rows.size, rows.shape[1], rows.dtype) or _is_nearly_sorted(rows):
        return argsort_direct(rows, 1, k, descending=descending)
    if can_pack_untiled(rows.size, rows.dtype):
        return argsort_untiled(rows, 1, k, descending=descending)
    return _PackedSort(rows, descending=descending).compute_order(k, buffer)


def argsort_segments(x: Array, offsets: Array, *, descending: bool) -> Array:
    """The indices that stably sort each segment of a 1-D `x`."""
    if len(x) <= tuning.MAX_DIRECT_ELEMENTS:
        keys = ~to_keys(x) if descending else make_comparable(x)
        return np.lexsort((keys, offsets.searchsorted(np.arange(len(x)), "right")))

    def sort_batch(batch: tuple[int, int]) -> None:
        bounds = offsets[batch[0] : batch[1] + 1]
        start = bounds.item(0)
        row = x[None, start : bounds.item(-1)]
        out = result[None, start : bounds.item(-1)]
        if len(bounds) == 2:
            order = argsort_rows(row, descending, buffer=out)
        else:
            order = _PackedSort(row, bounds, descending=descending).compute_order(None, out)
        np.add(order, start, out=out)

    result = np.empty(len(x), int64)
    map_parallel(sort_batch, partition_segments(offsets, tuning.SORT_BATCH_ROWS))
    return result


class _PackedSort:
    """The word format and the phases of one argsort: of `rows`, or of the segments of one row."""

    def __init__(self, rows: Array, offsets: Array = (0, 0), *, descending: bool) -> None:
        low, high = _find_key_range(rows)
        self.rows = rows
        self.offsets = offsets
        self.descending = descending
        self.origin = high if descending else low
        self.index_bits = (rows.shape[1] - 1).bit_length()
        segment_bits = (len(offsets) - 2).bit_length()
        total_bits = segment_bits + (high - low).bit_length() + self.index_bits
        self.word_bits = 32 if total_bits <= 32 else 64
        self.word_type = np.uint32 if total_bits <= 32 else np.uint64
        self.dropped_bits = max(0, total_bits - 64)
        self.segment_shift = min(total_bits, 64) - segment_bits
        # With this bit set, a word is a normal float64, which sorts 1/6 faster than an integer.
        self.float_bit = 1 << 61 if 32 < total_bits <= 61 else 0

    def compute_order(self, k: int | None, buffer: Array = None) -> Array:
        """The argsort, or its first `k` indices. It may be stored in the int64 array `buffer`."""
        shape = self.rows.shape
        is_wide = self.word_bits == 64
        words = (
            view_bits(buffer) if is_wide and buffer is not None else np.empty(shape, self.word_type)
        )
        self._pack_words(words)
        sort_in_place(words.view(float64) if self.float_bit else words)
        mask = (1 << self.index_bits) - 1
        if self.dropped_bits:
            is_tied = np.zeros(shape, bool)  # with the previous word
            pairs = words[:, 1:], words[:, :-1]
            fill_by_tiles(
                lambda out, a, b: np.less_equal(a ^ b, mask, out=out), is_tied[:, 1:], *pairs
            )
        elif k is not None:
            return np.bitwise_and(words[:, :k], mask, dtype=int64, casting="unsafe")
        order = words.view(int64) if is_wide else buffer
        order = np.empty(shape, int64) if order is None else order
        fill_by_tiles(
            lambda out, tile: np.bitwise_and(tile, mask, out=out), view_bits(order), words
        )
        if self.dropped_bits and find_max(is_tied):
            self._resolve_ties(order, is_tied)
        return order if k is None else order[:, :k].copy()

    def _to_word(self, value: int) -> Array:
        return self.word_type(value % (1 << self.word_bits))

    def _normalize_keys(self, values: Array) -> Array:
        """Each key's distance from the first key in the order."""
        keys = to_keys(values).astype(self.word_type)
        origin = self._to_word(self.origin)
        return origin - keys if self.descending else keys - origin

    def _pack_words(self, words: Array) -> None:
        word_type = self.word_type
        # Words wrap around, so a negative scale gives the descending order.
        scale = (-1 if self.descending else 1) << self.index_bits

        def pack_tile(columns: slice) -> None:
            values = self.rows[:, columns]
            out = words[:, columns]
            indices = np.arange(columns.start, columns.stop, dtype=word_type)
            if self.dropped_bits:
                keys = self._normalize_keys(values) >> self.dropped_bits
                np.left_shift(keys, self.index_bits, out=out)
            else:  # the origin is subtracted with the indices, which saves a pass
                factor = self._to_word(scale)
                np.multiply(to_keys(values), factor, out=out, dtype=word_type, casting="unsafe")
                indices += self._to_word(self.float_bit - scale * self.origin)
            out += indices

        map_parallel(pack_tile, split_range(words.shape[1], tuning.TILE_ELEMENTS))
        if len(self.offsets) > 2:
            segments = np.arange(len(self.offsets) - 1, dtype=word_type) << self.segment_shift
            words |= segments.repeat(np.diff(self.offsets))

    def _resolve_ties(self, order: Array, is_tied: Array) -> None:
        """Reorder each run of tied words by the key bits that were dropped."""
        values = self.rows.reshape(-1)
        mask = (1 << self.dropped_bits) - 1
        is_in_run = is_tied.copy()
        is_in_run.ravel()[:-1] |= is_tied.ravel()[1:]
        is_head = ~is_tied[is_in_run]
        indices = order[is_in_run]
        if len(order) > 1:
            indices += np.flatnonzero(is_in_run) // order.shape[1] * order.shape[1]
        low_bits = map_by_tiles(
            lambda tile: self._normalize_keys(values[tile]) & mask,
            indices.shape,
            np.min_scalar_type(mask),
            indices,
        )
        del indices
        if (~is_head[1:] & (low_bits[1:] < low_bits[:-1])).any():
            offsets = np.flatnonzero(np.append(is_head, True))
            run_order = argsort_segments(low_bits, offsets, descending=False)
            del low_bits, offsets
            unsorted = order[is_in_run]
            fill_by_tiles(lambda out, tile: unsorted.take(tile, out=out), run_order, run_order)
            order[is_in_run] = run_order


def _find_key_range(rows: Array) -> tuple[int, int]:
    if rows.itemsize == 8 or not is_float(rows.dtype):  # narrower floats always fit in a word
        low = find_min(rows)
        high = find_max(rows)
        if not is_float(rows.dtype):
            return int(low), int(high)
        if not math.isnan(low):
            return tuple(to_keys(np.array([low, high])).tolist())
    limit = 1 << 8 * rows.itemsize - 1
    return -limit, limit - 1


def _is_nearly_sorted(rows: Array) -> bool:
    """Whether a sample of adjacent pairs is monotonic, so that a merge sort has little to do."""
    length = rows.shape[1]
    if length < tuning.MIN_PRESORTED_CHECK_LENGTH:
        return False
    pairs = np.arange(0, length - 1, max(2, length // 32))[:, None] + (0, 1)
    sample = to_keys(rows[:, pairs.ravel()])
    descent_count = int(np.count_nonzero(sample[:, 1:] < sample[:, :-1]))
    return min(descent_count, sample[:, 1:].size - descent_count) <= len(rows)
