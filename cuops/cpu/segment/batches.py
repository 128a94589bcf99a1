"""Batches of whole segments, in the two forms that NumPy reduces fast."""

import bisect
import functools
import itertools
from collections.abc import Callable

import numpy as np

from cuops.core.arrays import collapse_broadcast, get_layout
from cuops.core.dtypes import DType, is_inexact, widen_dtype
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Layout
from cuops.cpu import tuning
from cuops.cpu.keys import find_ties, from_keys, is_half, make_comparable, widen_half
from cuops.cpu.reduce import tiled
from cuops.cpu.reduce.planner import plan_arg_reduce, plan_reduce
from cuops.cpu.reduce.tiled import UFUNCS
from cuops.cpu.threads import map_parallel
from cuops.cpu.tiling import make_gatherable

type RowIndex = Array | slice | tuple[slice, None]


class Batch:
    """Nonempty segments and their rows. `read` returns the items that the reductions take."""

    segments: RowIndex  # into an array with one row per segment
    rows: RowIndex  # into x
    lengths: Array

    def read_rows(self, x: Array) -> Array:
        return take_rows(x, self.rows)

    def get_row_indices(self) -> Array:
        """The row of x of each item."""
        rows = self.rows
        if isinstance(rows, tuple):
            return np.arange(rows[0].start, rows[0].stop)[:, None]
        return np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows

    def write_rows(self, out: Array, items: Array) -> None:
        out[self.rows] = items

    def read_segments(self, values: Array) -> Array:
        """This batch's rows of `values`, which has one row per segment."""
        return take_rows(values, self.segments)

    def expand_values(self, values: Array) -> Array:
        """`values`, with one row per segment of the batch, made broadcastable to the items."""
        raise NotImplementedError

    def reduce_items(self, reduction: Reduction, items: Array, dtype: DType) -> Array:
        """One row per segment, which the caller rounds to `dtype`. A mean is returned as a sum.

        A sum or product may overwrite the padding of `items`.
        """
        raise NotImplementedError

    def find_extrema(self, items: Array, *, largest: bool) -> tuple[Array, Array]:
        """Each segment's first extremum, and its row index in x."""
        raise NotImplementedError


class ConsecutiveBatch(Batch):
    """The segments `first:last`, for `ufunc.reduceat`. Items have the shape (rows, ...)."""

    def __init__(self, offsets: Array, order: Array | None, first: int, last: int) -> None:
        starts = offsets[first:last]
        self.segments = slice(first, last)
        self.lengths = offsets[first + 1 : last + 1] - starts
        if np.count_nonzero(self.lengths) < last - first:
            (nonempty,) = self.lengths.nonzero()
            self.segments = nonempty + first
            self.lengths = self.lengths[nonempty]
            starts = starts[nonempty]
        rows = slice(offsets.item(first), offsets.item(last))
        self.rows = rows if order is None else order[rows]
        self._starts = starts - rows.start if rows.start else starts

    def expand_values(self, values: Array) -> Array:
        return values.repeat(self.lengths, 0)

    def reduce_items(self, reduction: Reduction, items: Array, dtype: DType) -> Array:
        return reduce_consecutive(reduction, items, self._starts, dtype)

    def find_extrema(self, items: Array, *, largest: bool) -> tuple[Array, Array]:
        keys = make_comparable(items, largest)
        extrema = self.reduce_items(Reduction.from_direction(largest), keys, keys.dtype)
        is_tied = find_ties(keys, self.expand_values(extrema))
        (indices,) = is_tied.reshape(len(items), -1).T.ravel().nonzero()  # column-major
        width = items.size // len(items)
        column_starts = np.arange(0, items.size, len(items))[:, None]
        if len(indices) > extrema.size:  # keep the first tie of each segment
            indices = indices[indices.searchsorted(column_starts + self._starts)]
        if width == 1:
            indices = indices.reshape(extrema.shape)
            values = items.take(indices)
        else:
            indices = (indices.reshape(width, -1) - column_starts).T.reshape(extrema.shape)
            values = items.take(indices * width + np.arange(width).reshape(extrema.shape[1:]))
        rows = self.rows
        return values, indices + rows.start if isinstance(rows, slice) else rows[indices]


class PaddedBatch(Batch):
    """Segments of similar length, for the dense kernels. Items are (length, segments, ...).

    A shorter segment is padded in front with copies of its first row. That changes no extremum,
    and the row's own result overwrites whatever is written for the padding.
    """

    rows: Array | tuple[slice, None]

    def __init__(
        self, offsets: Array, order: Array | None, segments: Array, lengths: Array
    ) -> None:
        """`lengths` is in ascending order."""
        self.segments = segments
        self.lengths = lengths
        self._padding = None
        max_length = lengths.item(-1)
        if len(segments) == 1:
            start = offsets.item(segments[0])
            rows = (slice(start, start + max_length), None)
            self.rows = rows if order is None else order[rows]
            return
        indices = np.arange(-max_length, 0)[:, None] + lengths
        if lengths.item(0) < max_length:
            (self._padding,) = (indices.ravel() < 0).nonzero()
            indices.put(self._padding, 0)
        indices += offsets[segments]
        self.rows = indices if order is None else order.take(indices)

    def expand_values(self, values: Array) -> Array:
        return values[None]

    def fill_padding(self, items: Array, value: int) -> Array:
        """`items`, or a copy, with its padding overwritten."""
        if self._padding is not None:
            items = items if items.flags.carray else items.copy()
            items.reshape(len(items) * len(self.lengths), -1)[self._padding] = value
        return items

    def reduce_items(self, reduction: Reduction, items: Array, dtype: DType) -> Array:
        is_product = reduction == Reduction.PROD
        if not reduction.is_extremum:
            items = self.fill_padding(items, is_product)
        if is_product:
            return np.multiply.reduce(items, 0, tiled.get_accumulator_dtype(dtype))
        if items.size > tuning.BATCH_ELEMENTS:
            if reduction.is_linear:
                reduction = Reduction.SUM
                dtype = widen_dtype(dtype)
            return plan_reduce(get_layout(items), reduction, (0,), False, dtype)(items)[0]
        tile = _make_tile(items)
        if reduction.is_extremum:
            return tiled.find_extrema(tile, UFUNCS[reduction])[0].reshape(items.shape[1:])
        return tiled.sum_tile(tile, dtype).reshape(items.shape[1:])

    def find_extrema(self, items: Array, *, largest: bool) -> tuple[Array, Array]:
        if items.size > tuning.BATCH_ELEMENTS:
            values, indices = plan_arg_reduce(get_layout(items), largest, (0,), False, True)(items)
        else:
            tile = _make_tile(items)
            indices = tiled.arg_reduce_tile(tile, largest)
            values = tiled.gather_tile(tile, indices)
        segment_count = len(self.lengths)
        indices = indices.reshape(segment_count, -1)
        if isinstance(self.rows, tuple):
            rows = indices + self.rows[0].start
        else:
            rows = self.rows.take(indices * segment_count + np.arange(segment_count)[:, None])
        return values.reshape(items.shape[1:]), rows.reshape(items.shape[1:])


def reduce_consecutive(reduction: Reduction, items: Array, starts: Array, dtype: DType) -> Array:
    """`Batch.reduce` by `ufunc.reduceat`, which takes one column at a time and sums pairwise."""
    if reduction.is_extremum:
        keys = make_comparable(items, reduction == Reduction.AMAX)
        extrema = UFUNCS[reduction].reduceat(keys, starts)
        return from_keys(extrema, dtype) if is_half(items.dtype) else extrema
    items = widen_half(items)
    if reduction == Reduction.PROD:
        return np.multiply.reduceat(items, starts, 0, tiled.get_accumulator_dtype(dtype))
    dtype = widen_dtype(dtype)
    has_column_pairs = items.ndim > 1 and items.shape[-1] % 2 == 0 and items.flags.c_contiguous
    if has_column_pairs and items.dtype == dtype and dtype.kind == "f":
        # A complex view sums two columns at a time.
        return np.add.reduceat(items.view(dtype.char.upper()), starts).view(dtype)
    return np.add.reduceat(items, starts, 0, dtype)


def process_batches(
    process_batch: Callable[[Batch, Array], object],
    x: Array,
    offsets: Array,
    order: Array | None,
    *,
    is_streaming: bool = False,
    is_compute_bound: bool = False,
) -> None:
    """Call `process_batch(batch, x)` on batches that cover every nonempty segment.

    It may receive a contiguous copy of `x`. With `is_streaming` it makes no temporary as large as
    its items, so batches can be larger. Small padded batches run on several threads only with
    `is_compute_bound`, because short NumPy calls contend for the GIL.
    """
    width = x.size // len(x)
    is_serial = False
    is_streaming = is_streaming and order is None
    # `reduceat` reads contiguous columns at full speed, unless the segments are very short.
    is_columnwise = is_streaming and x.strides[0] == x.itemsize and len(x) >= 8 * len(offsets)
    if not is_columnwise and prefers_padded_batches(x, len(offsets) - 1):
        x = make_gatherable(x)
        factories = _plan_padded_batches(offsets, order, width)
        is_serial = not is_compute_bound and x.size < len(factories) * tuning.BATCH_ELEMENTS // 2
    else:
        max_rows = max(1, get_batch_size(x.dtype, is_streaming=is_streaming) // width)
        factories = [
            functools.partial(PaddedBatch, offsets, order, np.array([first]), np.array([length]))
            if last - first == 1 and (length := offsets.item(last) - offsets.item(first)) > max_rows
            else functools.partial(ConsecutiveBatch, offsets, order, first, last)
            for first, last in partition_segments(offsets, max_rows)
        ]
    map_parallel(lambda make_batch: process_batch(make_batch(), x), factories, is_serial)


def split_batch(batch: Batch, offsets: Array, order: Array | None, max_rows: int) -> list[Batch]:
    """`batch`, or if it is one segment of more than `max_rows` rows, a batch for each part."""
    if not isinstance(batch, PaddedBatch) or len(batch.lengths) > 1 or batch.lengths[0] <= max_rows:
        return [batch]
    start = offsets[batch.segments].item()
    end = start + batch.lengths.item()
    bounds = np.append(np.arange(start, end, max_rows), end)
    lengths = np.diff(bounds)
    return [
        PaddedBatch(bounds, order, np.array([k]), lengths[k : k + 1]) for k in range(len(lengths))
    ]


def get_batch_size(dtype: DType, *, is_streaming: bool) -> int:
    """The target element count of a `ConsecutiveBatch`."""
    if is_streaming:
        return tuning.STREAMING_TILE_BYTES // 2 // dtype.itemsize
    return tuning.TILE_ELEMENTS


def prefers_padded_batches(x: Array | Layout, segment_count: int) -> bool:
    """Whether padding beats `reduceat`, which is several times faster on integers than floats."""
    row_count = x.shape[0]
    width = x.size // row_count
    saving = row_count * (width - tuning.ROW_COST) + tuning.RESULT_COST * width * segment_count
    min_saving = tuning.MIN_BATCHED_ELEMENTS * (1 if is_inexact(x.dtype) else 3)
    return width >= tuning.MIN_BATCHED_WIDTH and saving >= min_saving


def partition_segments(offsets: Array, target_rows: int) -> list[tuple[int, int]]:
    """Ranges of segments with 1 to `2 * target_rows` rows in total, or of one longer segment."""
    segment_count = len(offsets) - 1
    row_count = offsets.item(-1)
    if max(row_count, segment_count) <= target_rows:
        return [(0, segment_count)] if row_count else []
    bounds = {*range(0, segment_count, tuning.TILE_ELEMENTS // 4), segment_count}
    if row_count > target_rows * segment_count:  # a broadcast x may have any number of rows
        bounds.update(range(segment_count))
    elif row_count > target_rows:
        ends = offsets.searchsorted(np.arange(target_rows, row_count, target_rows))
        is_long = offsets[ends] - offsets[ends - 1] > target_rows
        bounds.update(ends.tolist(), (ends[is_long] - 1).tolist())
    pairs = itertools.pairwise(sorted(bounds))
    return [(first, last) for first, last in pairs if offsets[first] < offsets[last]]


def _plan_padded_batches(
    offsets: Array, order: Array | None, width: int
) -> list[Callable[[], Batch]]:
    """Batches of up to `BATCH_ELEMENTS` elements with little padding, or of one long segment."""
    lengths = offsets[1:] - offsets[:-1]
    # NumPy uses a radix sort for narrow integers.
    segments = lengths.astype(np.min_scalar_type(lengths.max())).argsort(kind="stable")
    lengths = lengths[segments]
    get_length = lengths.item
    get_prefix_sum = lengths.cumsum().item

    def exceeds_limits(end: int) -> bool:
        """For a batch of the sorted segments from `first` to `end` inclusive."""
        padded_rows = get_length(end) * (end - first + 1)
        padding = padded_rows - (get_prefix_sum(end) - get_prefix_sum(first) + get_length(first))
        needs_no_gather = order is None and get_length(end) * width >= tuning.MAX_PADDING_ELEMENTS
        return (
            needs_no_gather
            or padded_rows * width > tuning.BATCH_ELEMENTS
            or padding * width > tuning.MAX_PADDING_ELEMENTS
        )

    factories: list[Callable[[], Batch]] = []
    first = int(lengths.searchsorted(1))
    while first < len(lengths):
        last = bisect.bisect(range(len(lengths)), False, first + 1, key=exceeds_limits)
        factories.append(
            functools.partial(
                PaddedBatch, offsets, order, segments[first:last], lengths[first:last]
            )
        )
        first = last
    return factories[::-1]  # longest first, so that the threads finish together


def _make_tile(items: Array) -> Array:
    return np.ascontiguousarray(items.reshape(1, len(items), -1))


def take_rows(x: Array, index: RowIndex) -> Array:
    if not isinstance(index, np.ndarray):
        return x[index]
    if x.flags.c_contiguous and x.flags.aligned:  # `take` would copy all of any other x
        return x.take(index, 0, mode="wrap")
    if 0 not in x.strides:
        return x[index]
    distinct = collapse_broadcast(x)
    rows = distinct[index] if x.strides[0] else distinct[0]
    return np.broadcast_to(rows, (*index.shape, *x.shape[1:]))
