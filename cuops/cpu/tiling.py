"""Dividing arrays into tiles that fit the cache. No tiling depends on the thread count."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cuops.core.dtypes import DType
from cuops.core.integer_math import ceil_div
from cuops.core.spec import Array, Layout, get_reduced_shape, replace_extent
from cuops.cpu import tuning
from cuops.cpu.threads import ignore_float_errors, map_parallel

type TileIndex = tuple[slice, ...]  # the index of a tile in its array
type _Task = tuple[
    TileIndex, tuple[int, ...], TileIndex
]  # a tile's index and shape, and its results' index


def is_small(x: Layout) -> bool:
    """Whether to pass `x` directly to NumPy, whose sorts and `ufunc.at` allow 32 dimensions."""
    return x.size <= tuning.MAX_DIRECT_ELEMENTS and x.ndim <= 32


def split_range(extent: int, max_length: int) -> list[slice]:
    """The fewest slices of at most `max_length` that cover `extent`, with lengths within 1."""
    if 0 < extent <= max_length:
        return [slice(0, extent)]
    count = ceil_div(extent, max_length)
    bounds = (ceil_div(extent * k, count) for k in range(count + 1))
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


def list_tiles(shape: Sequence[int], size: int) -> list[TileIndex]:
    """The indices of consecutive tiles of at most `size` elements, in C order."""
    slices = []
    for extent in reversed(shape):
        slices.append(split_range(extent, max(size, 1)))
        size //= extent
    return list(itertools.product(*reversed(slices)))


def _slice_operand(x: Array, index: TileIndex) -> Array:
    """The view of `x` that broadcasts against the tile at `index` of a larger array."""
    pairs = zip(x.shape, index[len(index) - x.ndim :], strict=True)
    return x[(*(part if extent > 1 else slice(None) for extent, part in pairs), ...)]


@ignore_float_errors
def fill_by_tiles(fill_tile: Callable[..., object], out: Array, *operands: Array) -> Array:
    """Call `fill_tile(out, *operands)` a tile at a time. The operands broadcast to `out`."""
    if out.size <= tuning.TILE_ELEMENTS:
        fill_tile(out, *operands)
    else:
        map_parallel(
            lambda index: fill_tile(out[index], *(_slice_operand(x, index) for x in operands)),
            list_tiles(out.shape, tuning.TILE_ELEMENTS),
        )
    return out


def map_by_tiles(
    function: Callable[..., Array], shape: tuple[int, ...], dtype: DType, *operands: Array
) -> Array:
    """An elementwise `function(*operands)`, cast to `dtype`, with only small temporaries."""

    def fill_tile(out: Array, *views: Array) -> None:
        out[...] = function(*views)

    return fill_by_tiles(fill_tile, np.empty(shape, dtype), *operands)


def copy_as_dtype(x: Array, dtype: DType) -> Array:
    """A C-contiguous copy of `x` as `dtype`."""
    if x.nbytes <= tuning.STREAMING_TILE_BYTES // 2:
        return x.astype(dtype, order="C")
    return map_by_tiles(np.asarray, x.shape, dtype, x)


def make_gatherable(x: Array) -> Array:
    """`x`, or a contiguous copy, on which `take` is faster than indexing the view."""
    return x if x.flags.c_contiguous or 0 in x.strides else copy_as_dtype(x, x.dtype)


def compute_slice_starts(outer: int, length: int, inner: int) -> Array:
    """The flat index of each axis slice's first element, with the shape (outer, 1, inner)."""
    starts = np.arange(0, outer * length * inner, length * inner).reshape(-1, 1, 1)
    return starts + np.arange(inner) if inner > 1 else starts


class AxisTiling:
    """Maps a kernel along `axes` of an array of any layout, on 3-D (outer, length, inner) tiles.

    NumPy is fast only when its inner loop is long and has unit stride, so a tile is copied if its
    last axis (axis 1 if inner is 1) does not.

    Args:
        result_length: The length of the kernel's results along axis 1.
        needs_rows: Whether the kernel needs an inner size of 1.
        is_ordered: Whether axis 1 must enumerate `axes` in C order.
        min_split_length: Only axis slices longer than this are divided into splits.
        min_row_length: Shorter rows are transposed into columns.
        min_inner_size: Tiles with fewer columns are rearranged.
        is_streaming: Whether the kernel has no tile-sized temporary, so that tiles can be larger.
        allows_strides: Whether the kernel is as fast on a long strided row as on a copy.

    Attributes:
        split_starts: The index within an axis slice at which each split starts.
    """

    def __init__(
        self,
        x: Layout,
        axes: tuple[int, ...],
        *,
        result_length: int = 1,
        needs_rows: bool = False,
        is_ordered: bool = True,
        min_split_length: int = 0,
        min_row_length: int = 0,
        min_inner_size: int = 0,
        is_streaming: bool = False,
        allows_strides: bool = False,
    ) -> None:
        self._x = x
        self._axes = axes
        self._length = math.prod(x.shape[k] for k in axes)
        # Broadcast and unit axes count as outermost.
        self._strides = [
            abs(stride) if stride and extent > 1 else math.inf
            for extent, stride in zip(x.shape, x.strides, strict=True)
        ]
        self._memory_order = sorted(range(x.ndim), key=self._strides.__getitem__, reverse=True)
        self._reduced = axes if is_ordered else [k for k in self._memory_order if k in axes]
        self._outer = [k for k in self._memory_order if k not in axes]
        self._inner: list[int] = []
        if not needs_rows and self._choose_inner_axes(min_row_length, min_inner_size):
            is_streaming = False
        if not self._choose_tile_view(is_ordered=is_ordered, allows_strides=allows_strides):
            is_streaming = False
        self._create_tasks(
            self._divide_axes(min_split_length, is_streaming=is_streaming), result_length
        )

    def _choose_inner_axes(self, min_row_length: int, min_inner_size: int) -> bool:
        """Move kept axes from `_outer` to `_inner`. Return whether tiles are then transposed."""
        shape = self._x.shape
        strides = self._strides
        inner = [k for k in self._outer if strides[k] < min(strides[a] for a in self._axes)]
        outer = self._outer[: len(self._outer) - len(inner)]
        inner_size = math.prod(shape[k] for k in inner)
        if len(inner) > 1:
            run_length = shape[inner[-1]]
            is_merged = strides[inner[-2]] == strides[inner[-1]] * run_length
            if run_length < 8 < self._length and not is_merged:
                return True  # copying such short runs is slower than transposing into rows
        if inner_size < (min_inner_size or tuning.MIN_UNTRANSPOSED_LENGTH):
            min_length = min_row_length if inner_size == 1 else 0
            if self._length < (min_length or tuning.MIN_UNTRANSPOSED_LENGTH):
                self._outer = []
                self._inner = inner + outer
                return bool(outer)
            if inner_size > 1 and self._length * inner_size < tuning.TARGET_ROW_WIDTH:
                return True
        self._outer = outer
        self._inner = inner
        return False

    def _choose_tile_view(self, *, is_ordered: bool, allows_strides: bool) -> bool:
        """Choose how a tile is read from the array. Return whether that can avoid a copy."""
        strides = self._x.strides
        axis, *other_axes = self._axes
        # If the order is free, a reversed axis is read forwards.
        signs = [
            -1 if k in self._axes and stride < 0 and not is_ordered else 1
            for k, stride in enumerate(strides)
        ]
        self._flips = tuple(slice(None, None, sign) for sign in signs) if -1 in signs else ()
        keeps_strides = (
            allows_strides
            and not (self._inner or other_axes)
            and self._strides[axis] == min(self._strides)
            and self._length >= tuning.TARGET_ROW_WIDTH
            and abs(strides[axis]) > 1
        )
        self._load_tile: Any = np.ndarray.reshape if keeps_strides else _load_tile
        return keeps_strides or 1 in map(operator.mul, signs, strides)

    def _divide_axes(self, min_length: int, *, is_streaming: bool) -> dict[int, list[slice]]:
        """Each axis's slices, from the smallest stride up, leaving room for `min_length`."""
        tile_bytes = tuning.STREAMING_TILE_BYTES if is_streaming else 4 * tuning.TILE_ELEMENTS
        tile_size = tile_bytes // self._x.dtype.itemsize
        if is_streaming and self._x.size * self._x.dtype.itemsize <= tuning.MAX_UNTILED_BYTES:
            tile_size = self._x.size
        min_length = min(self._length, min_length or tuning.MIN_SPLIT_LENGTH)
        tile_size = max(tile_size, min_length)
        max_kept_size = tile_size // min_length
        reduced_axes = reversed(self._reduced)
        slices = {}
        for axis in reversed(self._memory_order):
            if axis in self._axes:
                axis = next(reduced_axes)
                slices[axis] = split_range(self._x.shape[axis], tile_size)
            else:
                slices[axis] = split_range(self._x.shape[axis], min(tile_size, max_kept_size))
                max_kept_size //= slices[axis][0].stop
            tile_size //= slices[axis][0].stop
        return slices

    def _create_tasks(self, slices: dict[int, list[slice]], result_length: int) -> None:
        outer_indices, splits, inner_indices = (
            list(itertools.product(*(slices[axis] for axis in group)))
            for group in (self._outer, self._reduced, self._inner)
        )
        self.split_starts = np.array([0, *itertools.accumulate(map(_count_elements, splits[:-1]))])
        self._order = (*self._outer, *self._reduced, *self._inner)
        self._inverse_order = sorted(range(self._x.ndim), key=self._order.__getitem__)
        axis = self._axes[0]
        self._result_shape = replace_extent(
            get_reduced_shape(self._x.shape, self._axes, True), axis, len(splits) * result_length
        )
        self._transposed_shape = tuple(self._result_shape[k] for k in self._order)
        self._tasks: list[_Task] = []
        for outer, (n, split), inner in itertools.product(
            outer_indices, enumerate(splits), inner_indices
        ):
            result_slice = slice(n * result_length, (n + 1) * result_length)
            target = (result_slice if k == axis else slice(1) for k in self._reduced)
            shape = tuple(map(_count_elements, (outer, split, inner)))
            self._tasks.append(((*outer, *split, *inner), shape, (*outer, *target, *inner)))

    def map_tiles(
        self, kernel: Callable[[Array], Sequence[Array]], x: Array, *dtypes: DType
    ) -> list[Array]:
        """The kernel's results with `axes` kept, the splits concatenated along `axes[0]`."""
        x = x[self._flips].transpose(self._order)
        if len(self._tasks) == 1:
            shape = self._transposed_shape
            return [
                np.asarray(result.reshape(shape).transpose(self._inverse_order), dtypes[k], "C")
                for k, result in enumerate(kernel(self._load_tile(x, self._tasks[0][1])))
            ]
        outputs = [np.empty(self._result_shape, dtype) for dtype in dtypes]
        transposed = [out.transpose(self._order) for out in outputs]

        def run_task(task: _Task) -> None:
            source, shape, target = task
            results = kernel(self._load_tile(x[source], shape))
            for out, result in zip(transposed, results, strict=True):
                view = out[target]
                view[...] = result.reshape(view.shape)

        map_parallel(run_task, self._tasks)
        return outputs


def _count_elements(index: TileIndex) -> int:
    return math.prod(part.stop - part.start for part in index)


def _load_tile(view: Array, shape: tuple[int, ...]) -> Array:
    """`view` with the 3-D `shape`, copied unless it is aligned and its inner loop is contiguous."""
    tile = view.reshape(shape)
    if tile.strides[2 if shape[2] > 1 else 1] == tile.itemsize and tile.flags.aligned:
        return tile
    # A transposition reads each cache line many times, so it proceeds in cache-sized chunks.
    if tile.strides[1] == tile.itemsize and shape[1] < shape[2]:
        out = np.empty(shape, tile.dtype)
        for chunk in split_range(
            shape[2], max(1, tuning.TILE_ELEMENTS // tile.itemsize // shape[1])
        ):
            out[..., chunk] = tile[..., chunk]
        return out
    if not tile.flags.forc and tile.strides[0] == tile.itemsize:
        tile = tile.copy("K")
    return tile.copy()
