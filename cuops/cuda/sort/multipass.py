"""The workspace and the tiling that the multi-pass sorts share."""

from typing import NamedTuple

import cupy
import numpy as np

from cuops.core.dtypes import DType, get_unsigned_dtype
from cuops.core.integer_math import ceil_div, compute_log2
from cuops.cuda.compiler import format_template
from cuops.cuda.device_properties import WARP_SIZE, get_device_properties
from cuops.cuda.memory import Workspace, fill_zeros
from cuops.cuda.params import ArrayField, Struct, mirror_constant
from cuops.cuda.sort.layout import ROW_LAYOUT, SortProblem
from cuops.cuda.tuning import sort as tuning

# A 32-bit look-back word has 30 bits for a count, which includes the last tile's padding.
MAX_32_BIT_COUNT_LENGTH = (1 << 30) - (1 << 16)
MAX_32_BIT_INDEX_LENGTH = 1 << 32

_FILE = "sort/partition.cuh"
BINS = mirror_constant(_FILE, "BINS", 256)  # and the threads of a block
_COUNTERS_BYTES = mirror_constant(_FILE, "sizeof(SortCounters)", 120)
_ROW_EXTENT_BYTES = mirror_constant(_FILE, "sizeof(RowExtent)", 40)
_LOOK_BACK_WINDOW = mirror_constant(_FILE, "LOOK_BACK_WINDOW", 4)

PASS_BUFFER_PARAMS = Struct(
    _FILE, "PassBufferParams", values=ArrayField(np.int64, 2), indices=ArrayField(np.int64, 2)
)
TILED_ROWS_PARAMS = Struct(
    _FILE,
    "TiledRowsParams",
    count=np.int64,
    length=np.int64,
    tiles_per_row=np.int64,
    tile_size=np.int64,
    log2_interleaved_rows=np.int64,
    output_length=np.int64,
    is_preloaded=np.int64,
    descending=np.int64,
    is_in_place=np.int64,
    is_sample_sort=np.int64,
    list_index=np.int64,
    column_length=np.int64,
    input=ROW_LAYOUT,
    output=ROW_LAYOUT,
    summary_bytes=np.int64,
    summaries_offset=np.int64,
    look_back_offset=np.int64,
    list_offset=np.int64,
    tile_rows_offset=np.int64,
)


class PassConfig(NamedTuple):
    """The types and the tile size of `BlockPartition`."""

    dtype: DType
    index_bytes: int  # 0 for a keys-only sort
    count_bytes: int
    items: int  # per thread

    @classmethod
    def from_problem(cls, problem: SortProblem, extra_item_bytes: int = 0) -> "PassConfig":
        """Each item takes `extra_item_bytes` of shared memory beside its value and index."""
        index_bytes = 0
        if problem.with_indices:
            index_bytes = 4 if problem.length <= MAX_32_BIT_INDEX_LENGTH else 8
        count_bytes = 4 if problem.length <= MAX_32_BIT_COUNT_LENGTH else 8
        item_bytes = problem.dtype.itemsize + max(index_bytes, 4) + extra_item_bytes
        # Registers hold each item's value and its output index, which is a count.
        max_items = tuning.MAX_PASS_ITEMS_PER_THREAD * 8 // (4 + count_bytes)
        items = min(tuning.MAX_PASS_BYTES_PER_THREAD // item_bytes, max_items) // 4 * 4
        return cls(problem.dtype, index_bytes, count_bytes, items)

    @property
    def tile_size(self) -> int:
        return BINS * self.items

    @property
    def index_type(self) -> str:
        return f"u{8 * self.index_bytes}" if self.index_bytes else "NoIndex"

    @property
    def count_type(self) -> str:
        return f"u{8 * self.count_bytes}"

    @property
    def shared_bytes(self) -> int:
        item_bytes = self.items * (self.dtype.itemsize + self.index_bytes)
        size = 16 + BINS * (self.count_bytes + 4 * BINS // WARP_SIZE + item_bytes)
        types = get_unsigned_dtype(self.dtype), self.index_type, self.count_type
        name = format_template("BlockPartition", *types, self.items)
        return mirror_constant(_FILE, f"sizeof({name})", size)


class PassBuffers(NamedTuple):
    """Workspace offsets of a double buffer. Preloaded input is in the second of each pair."""

    values: list[int]
    indices: list[int]

    def pack(self) -> np.void:
        return PASS_BUFFER_PARAMS.pack(**self._asdict())


class TiledRows(NamedTuple):
    params: np.void  # a `TiledRowsParams`
    max_row_count: int
    max_tile_count: int

    def get_persistent_grid(self, blocks_per_multiprocessor: int) -> tuple[int]:
        resident_blocks = get_device_properties().multiprocessors * blocks_per_multiprocessor
        return (min(self.max_tile_count, resident_blocks),)


class SortWorkspace(Workspace):
    """A workspace that starts with `SortCounters`, and whose first arrays are zeroed.

    A kernel's `SortWorkspace` argument is the address of the allocation.
    """

    def __init__(self) -> None:
        super().__init__()
        self.reserve_zeroed(_COUNTERS_BYTES)

    def reserve_zeroed(self, nbytes: int) -> int:
        """Call this before `reserve`, because all earlier arrays are zeroed too."""
        offset = self.reserve(nbytes)
        self._zeroed_bytes = self.nbytes
        return offset

    def allocate(self) -> cupy.cuda.MemoryPointer:
        memory = super().allocate()
        fill_zeros(memory, self._zeroed_bytes)
        return memory

    def reserve_buffers(
        self, problem: SortProblem, config: PassConfig, pass_count: int
    ) -> PassBuffers:
        """Reserve the buffers for `pass_count` passes that write to them."""
        sizes = (
            problem.size if pass_count else 0,
            problem.size if pass_count > 1 or problem.is_preloaded else 0,
        )
        return PassBuffers(
            [self.reserve(size * problem.dtype.itemsize) for size in sizes],
            [self.reserve(size * config.index_bytes) for size in sizes],
        )

    def reserve_rows(
        self,
        problem: SortProblem,
        config: PassConfig,
        summary_bytes: int,
        list_index: int = 0,
        *,
        is_sample_sort: bool = False,
    ) -> TiledRows:
        """Reserve the summaries, look-back words and work list of the rows of `problem`."""
        count = problem.count
        tiles_per_row = ceil_div(problem.length, config.tile_size)
        is_listed = problem.is_listed
        tile_count = tiles_per_row + count if is_listed else tiles_per_row * count
        sector_rows = max(
            layout.count_sector_rows(problem.dtype.itemsize)
            for layout in (problem.input, problem.output)
        )
        look_back_bytes = (_LOOK_BACK_WINDOW + tile_count) * BINS * config.count_bytes
        # The kernels that enqueue rows or choose their splitters clear the summaries themselves.
        reserve_summaries = self.reserve if is_listed or is_sample_sort else self.reserve_zeroed
        params = TILED_ROWS_PARAMS.pack(
            count=0 if is_listed else count,
            length=problem.length,
            tiles_per_row=tiles_per_row,
            tile_size=config.tile_size,
            log2_interleaved_rows=0 if is_listed else compute_log2(min(sector_rows, count)),
            output_length=problem.output_length,
            is_preloaded=problem.is_preloaded,
            descending=problem.descending,
            is_in_place=problem.is_in_place,
            is_sample_sort=is_sample_sort,
            list_index=list_index,
            column_length=problem.column_length,
            input=problem.input.pack(),
            output=problem.output.pack(),
            summary_bytes=summary_bytes,
            summaries_offset=reserve_summaries(count * summary_bytes),
            look_back_offset=self.reserve(look_back_bytes if summary_bytes else 0),
            list_offset=self.reserve(count * _ROW_EXTENT_BYTES if is_listed else 0),
            tile_rows_offset=self.reserve(tile_count * 4 if is_listed else 0),
        )
        return TiledRows(params, count, tile_count)
