"""Assigning the axis slices of strided arrays to threads: see `block/slice_tiling.cuh`.

A slice is the 1-D sequence of elements along the indexed axis. Strides are in bytes, and arrays
come in the order index, source, target, then any that a kernel adds.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cuops.core.dtypes import DType, bool_
from cuops.core.integer_math import ceil_div, round_up_to_power_of_two
from cuops.core.spec import Layout
from cuops.cuda.axes import (
    VECTOR_BYTES,
    Axis,
    choose_compiled_rank,
    count_elements,
    get_indexer_struct,
    merge_axes,
    pack_indexer,
    vectorize_axes,
)
from cuops.cuda.compiler import Kernel, load_kernel
from cuops.cuda.device_properties import WARP_SIZE, get_device_properties, make_grid
from cuops.cuda.params import (
    FAST_DIVISOR_32,
    ArrayField,
    Struct,
    mirror_constant,
    pack_fast_divisor,
)
from cuops.cuda.tuning import gather as gather_tuning
from cuops.cuda.tuning import scatter as scatter_tuning

type Strides = tuple[int, ...]
type TemplateArguments = Sequence[DType | int | str]
# Launches a kernel, given the arguments that change from call to call.
type Launcher = Callable[..., None]

_FILE = "block/slice_tiling.cuh"
_INDEX_ARRAY = mirror_constant(_FILE, "INDEX_ARRAY", 0)
_SOURCE_ARRAY = mirror_constant(_FILE, "SOURCE_ARRAY", 1)
_LOADS_PER_BATCH = mirror_constant(_FILE, "LOADS_PER_BATCH", 4)
_SHARED_TABLE_PARAMS = Struct(
    _FILE,
    "SharedTableParams",
    slot_count=np.uint32,
    entry_count=np.uint32,
    replica_count=np.uint32,
    slice_stride=np.uint32,
    entry_stride=np.uint32,
    replica_stride=np.uint32,
)


@functools.cache
def _get_tiling_struct(rank: int, array_count: int) -> Struct:
    return Struct(
        _FILE,
        f"SliceTilingParams<{rank}, {array_count}>",
        slice_indexer=get_indexer_struct(array_count, rank),
        axis_strides=ArrayField(np.int64, array_count),
        slice_count=np.uint64,
        blocks_per_chunk=np.uint64,
        chunk_indexer=get_indexer_struct(1, 2),
        chunk_size=np.uint32,
        last_chunk_index=np.uint32,
        last_chunk_size=np.uint32,
        slices_per_block=np.uint32,
        lane_count=np.uint32,
        has_adjacent_lanes=np.uint32,
        block_width=np.uint32,
        width_divisor=FAST_DIVISOR_32,
    )


class Slices(NamedTuple):
    """All the slices of several arrays along one axis."""

    other_axes: list[Axis]  # the axes that number the slices, innermost first
    length: int
    axis_strides: Strides
    interleaved_count: int  # how many slices have their elements interleaved in memory

    @property
    def slice_count(self) -> int:
        return count_elements(self.other_axes)

    def can_vectorize(self, width: int, *layouts: Layout) -> bool:
        """Whether each `width` slices share an index, and form aligned vectors in `layouts`.

        `layouts` are the arrays after the index.
        """
        (extent, strides), *outer_axes = self.other_axes
        if self.interleaved_count % width or extent % width or strides[_INDEX_ARRAY]:
            return False
        for array, layout in enumerate(layouts, _SOURCE_ARRAY):
            outer_strides = (axis.strides[array] for axis in outer_axes)
            alignment = math.gcd(layout.misalignment, self.axis_strides[array], *outer_strides)
            if strides[array] != layout.dtype.itemsize or alignment % (strides[array] * width):
                return False
        return True

    def vectorize(self, width: int) -> "Slices":
        """The same arrays, with each `width` adjacent slices counted as one."""
        return self._replace(
            other_axes=vectorize_axes(self.other_axes, width),
            interleaved_count=self.interleaved_count // width,
        )


class SharedTable(NamedTuple):
    params: np.void  # a `SharedTableParams`
    nbytes: int


NO_TABLE = SharedTable(np.void(_SHARED_TABLE_PARAMS.dtype.itemsize), 0)


class SliceTiling(NamedTuple):
    """A block takes one chunk of `slices_per_block` slices, with `lane_count` threads on each."""

    slices: Slices
    slices_per_block: int
    lane_count: int
    chunk_size: int

    @property
    def has_adjacent_lanes(self) -> bool:
        return self.slices.interleaved_count == 1

    @property
    def blocks_per_chunk(self) -> int:
        return ceil_div(self.slices.slice_count, self.slices_per_block)

    def plan_launch(
        self,
        file: str,
        name: str,
        template_arguments: TemplateArguments,
        *arguments: object,
        shared_bytes: int = 0,
    ) -> Launcher:
        """Bind a kernel that takes this tiling, then `arguments`. Its `RANK` is appended."""
        kernel, grid, block, params = self.prepare_launch(file, name, template_arguments)
        return bind_kernel(kernel, grid, block, (params, *arguments), shared_bytes)

    def prepare_launch(
        self, file: str, name: str, template_arguments: TemplateArguments
    ) -> tuple[Kernel, tuple[int], tuple[int], np.void]:
        """The kernel, grid, block and `SliceTilingParams`, for a launch without a wrapper call."""
        slices = self.slices
        # One axis is the common case, and saves each thread a few instructions.
        rank = 1 if len(slices.other_axes) == 1 else choose_compiled_rank(slices.other_axes)
        array_count = len(slices.axis_strides)
        chunk_count = ceil_div(slices.length, self.chunk_size)
        grid = make_grid(self.blocks_per_chunk * chunk_count)
        grid_axes = merge_axes([Axis(self.blocks_per_chunk, (0,)), Axis(chunk_count, (1,))])
        block_width = self.lane_count if self.has_adjacent_lanes else self.slices_per_block
        params = _get_tiling_struct(rank, array_count).pack(
            slice_indexer=pack_indexer(slices.other_axes, array_count, rank),
            axis_strides=slices.axis_strides,
            slice_count=slices.slice_count,
            chunk_indexer=pack_indexer(grid_axes, 1, 2),
            blocks_per_chunk=self.blocks_per_chunk,
            chunk_size=self.chunk_size,
            last_chunk_index=chunk_count - 1,
            last_chunk_size=slices.length - (chunk_count - 1) * self.chunk_size,
            slices_per_block=self.slices_per_block,
            lane_count=self.lane_count,
            has_adjacent_lanes=self.has_adjacent_lanes,
            block_width=block_width,
            width_divisor=pack_fast_divisor(block_width),
        )
        kernel = load_kernel(file, name, *template_arguments, rank)
        return kernel, grid, (self.slices_per_block * self.lane_count,), params

    def fit_table(
        self, entry_count: int, slot_bytes: int, replica_count: int = 1
    ) -> SharedTable | None:
        """A table with `entry_count` entries for each slice of a block, or None if too large."""
        slot_count = self.slices_per_block * entry_count * replica_count
        slot_count += slot_count % 2  # an array of 64-bit words may follow one of 32-bit words
        nbytes = VECTOR_BYTES * ceil_div(slot_count * slot_bytes, VECTOR_BYTES)
        if nbytes > scatter_tuning.MAX_TABLE_BYTES:
            return None
        replica_stride = 1 if self.has_adjacent_lanes else self.slices_per_block
        params = _SHARED_TABLE_PARAMS.pack(
            slot_count=slot_count,
            entry_count=entry_count,
            replica_count=replica_count,
            slice_stride=entry_count * replica_count if self.has_adjacent_lanes else 1,
            entry_stride=replica_stride * replica_count,
            replica_stride=replica_stride,
        )
        return SharedTable(params, nbytes)


def bind_kernel(
    kernel: Kernel,
    grid: tuple[int],
    block: tuple[int],
    arguments: tuple[object, ...],
    shared_bytes: int = 0,
) -> Launcher:
    return lambda *call_arguments: kernel(grid, block, arguments + call_arguments, shared_bytes)


def get_byte_strides(layout: Layout) -> Strides:
    """The strides in bytes, with 0 for an axis of extent 1 so that it broadcasts."""
    axes = zip(layout.shape, layout.strides, strict=True)
    return tuple(stride * layout.dtype.itemsize if extent > 1 else 0 for extent, stride in axes)


def count_stored_elements(layout: Layout) -> int:
    """The size of an array with its broadcast axes collapsed."""
    return math.prod(n for n, stride in zip(layout.shape, layout.strides, strict=True) if stride)


def get_flat_strides(shape: tuple[int, ...]) -> Strides:
    """The strides in elements of a C-ordered array, with 0 for an axis of extent 1."""
    return get_byte_strides(Layout.from_shape(shape, bool_))


def make_axes(shape: Sequence[int], arrays: Sequence[Strides]) -> list[Axis]:
    """The axes of `shape`, outermost first, with each array's stride."""
    return [Axis(extent, tuple(strides)) for extent, *strides in zip(shape, *arrays, strict=True)]


def find_slices(layout: Layout, axis: int, arrays: Sequence[Strides]) -> Slices:
    """The slices of `arrays` along `axis`, numbered in the memory order of `layout`."""
    order = sorted(range(layout.ndim), key=lambda k: (abs(layout.strides[k]), -k))
    axes = make_axes(layout.shape, arrays)
    other_axes = merge_axes(axes[k]._replace(extent=1) if k == axis else axes[k] for k in order)
    interleaved_count = math.prod(layout.shape[k] for k in order[: order.index(axis)])
    return Slices(other_axes, *axes[axis], interleaved_count)


def tile_whole_slices(slices: Slices, max_lanes: int, max_interleaved: int) -> SliceTiling:
    """Blocks of up to `max_interleaved` interleaved slices, or of more if they have few lanes."""
    thread_count = scatter_tuning.MAX_BLOCK_THREADS
    group_size = slices.interleaved_count
    if group_size > max_interleaved:
        # Equal groups leave few threads idle, and multiples of 8 access whole sectors.
        group_size = 8 * ceil_div(group_size, 8 * ceil_div(group_size, max_interleaved))
    lane_count = min(thread_count // group_size, max_lanes)
    if slices.interleaved_count == 1:
        lane_count = min(round_up_to_power_of_two(lane_count), thread_count)
    slice_count = min(thread_count // lane_count // group_size * group_size, slices.slice_count)
    return SliceTiling(slices, slice_count, lane_count, slices.length)


def tile_for_streaming(slices: Slices) -> SliceTiling:
    """Many short chunks, so that the last wave of blocks is a small fraction of the work."""
    lane_count = _choose_lane_count(slices, slices.length)
    tiling = tile_whole_slices(slices, lane_count, scatter_tuning.MAX_BLOCK_THREADS)
    wave_size = _count_resident_threads() * _LOADS_PER_BATCH * gather_tuning.TARGET_WAVE_COUNT
    batch_count = min(
        slices.slice_count * slices.length // wave_size + 1, gather_tuning.MAX_BATCHES_PER_THREAD
    )
    return tiling._replace(chunk_size=tiling.lane_count * _LOADS_PER_BATCH * batch_count)


def tile_with_tables(
    slices: Slices, items_per_slice: int, entry_count: int, slot_bytes: int
) -> tuple[SliceTiling, SharedTable] | None:
    """Blocks of whole slices with a table of `entry_count` entries each, or None if none fit."""
    lane_count = _choose_lane_count(slices, items_per_slice)
    # More lanes mean fewer slices in a block, and so a smaller table.
    shifts = range(scatter_tuning.MAX_BLOCK_THREADS.bit_length())
    for max_interleaved, shift in itertools.product((WARP_SIZE, 8), shifts):
        tiling = tile_whole_slices(slices, lane_count << shift, max_interleaved)
        if table := tiling.fit_table(entry_count, slot_bytes):
            return tiling, table
    return None


def _choose_lane_count(slices: Slices, items_per_slice: int) -> int:
    """Few enough lanes to amortize each thread's setup, but enough to fill the GPU."""
    items_per_thread = min(
        round_up_to_power_of_two(slices.slice_count * items_per_slice // _count_resident_threads()),
        gather_tuning.MAX_ITEMS_PER_THREAD,
    )
    lane_count = ceil_div(
        items_per_slice, max(items_per_thread, gather_tuning.MIN_ITEMS_PER_THREAD)
    )
    if slices.interleaved_count == 1:
        return max(lane_count, min(items_per_slice, gather_tuning.MIN_LANES_PER_SLICE))
    return lane_count


def _count_resident_threads() -> int:
    block_count = get_device_properties().multiprocessors * scatter_tuning.TARGET_BLOCKS_PER_SM
    return block_count * scatter_tuning.MAX_BLOCK_THREADS
