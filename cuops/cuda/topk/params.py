"""The arguments and the launch sequence that the top-k kernels share."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import cupy
import numpy as np

from cuops.core.dtypes import DType, int64
from cuops.core.integer_math import ceil_div
from cuops.core.spec import Array, Plan
from cuops.cuda.axes import Axis, get_indexer_struct, pack_indexer
from cuops.cuda.compiler import Kernel
from cuops.cuda.device_properties import get_device_properties
from cuops.cuda.memory import Workspace, fill_zeros
from cuops.cuda.params import Struct, mirror_constant
from cuops.cuda.tuning import topk as tuning

_FILE = "topk/params.cuh"
ALL_ROWS = mirror_constant(_FILE, "ALL_ROWS", 0)
MEDIUM_SEGMENTS = mirror_constant(_FILE, "MEDIUM_SEGMENTS", 1)
LONG_SEGMENTS = mirror_constant(_FILE, "LONG_SEGMENTS", 2)
COUNTERS_BYTES = mirror_constant(_FILE, "sizeof(WorkCounters)", 24)
LIST_ENTRY_BYTES = mirror_constant(_FILE, "sizeof(ListEntry)", 16)
_UNBOUNDED_LENGTH = 2**62
_MAX_GRID_BLOCKS = 2**30  # every kernel has a grid-stride loop


@dataclasses.dataclass
class TopkParams:
    """`TopkParams` in `topk/params.cuh`, which describes the fields."""

    row_count: int
    k: int
    largest: int
    padding_bits: int = 0
    stride: int = 1
    length: int = 0
    output_stride: int = 1
    log2_lanes: int = 0
    max_short_length: int = _UNBOUNDED_LENGTH
    max_medium_length: int = _UNBOUNDED_LENGTH
    min_summarized_length: int = _UNBOUNDED_LENGTH
    log2_chunk_size: int = 0
    log2_tile_size: int = 0
    tiles_per_row: int = 0
    medium_list_offset: int = 0
    long_list_offset: int = 0
    tile_rows_offset: int = 0
    chunk_extrema_offset: int = 0
    tile_extrema_offset: int = -1
    indexer: Sequence[Axis] = ()

    def pack(self, **changes: int) -> np.void:
        return _STRUCT.pack(**vars(self) | changes | {"indexer": pack_indexer(self.indexer, 2)})


_STRUCT = Struct(
    _FILE,
    "TopkParams",
    **{
        field.name: np.int64 if field.type is int else get_indexer_struct(2)
        for field in dataclasses.fields(TopkParams)
    },
)


class Launch(NamedTuple):
    """The kernel takes `(x, offsets, workspace, values, indices, *constants)`."""

    kernel: Kernel
    grid: tuple[int]
    block: tuple[int]
    constants: tuple[np.void | int, ...]
    shared_bytes: int = 0


def count_saturating_threads() -> int:
    """The number of threads that saturates the GPU."""
    multiprocessors = get_device_properties().multiprocessors
    return max(multiprocessors * tuning.TARGET_THREADS_PER_MULTIPROCESSOR, 1)


def make_launch(
    kernel: Kernel,
    block_count: int,
    threads: int,
    *constants: np.void | int,
    is_listed: bool = False,
    shared_bytes: int = 0,
) -> Launch:
    """If `is_listed`, `block_count` is only an upper bound, and most blocks might find no work."""
    max_blocks = _MAX_GRID_BLOCKS
    if is_listed:
        max_blocks = tuning.MAX_WORK_LIST_WAVES * ceil_div(count_saturating_threads(), threads)
    return Launch(kernel, (min(block_count, max_blocks),), (threads,), constants, shared_bytes)


def plan_launches(
    launches: Sequence[Launch],
    shape: tuple[int, ...],
    dtype: DType,
    workspace: Workspace,
    zeroed_bytes: int = 0,
) -> Plan:
    """Run `launches` on one pair of results, and a workspace whose first bytes are zeroed."""
    ndarray = cupy.ndarray

    def run_single_launch(x: Array, offsets: Array = None) -> tuple[Array, Array]:
        values = ndarray(shape, dtype)
        indices = ndarray(shape, int64)
        kernel(grid, block, (x, offsets, None, values, indices, params, row_set), shared_bytes)
        return values, indices

    def run_launches(x: Array, offsets: Array = None) -> tuple[Array, Array]:
        results = ndarray(shape, dtype), ndarray(shape, int64)
        memory = workspace.allocate()
        if zeroed_bytes:
            fill_zeros(memory, zeroed_bytes)
        for kernel, grid, block, constants, shared_bytes in launches:
            kernel(grid, block, (x, offsets, memory.ptr, *results, *constants), shared_bytes)
        return results

    if len(launches) > 1:
        return run_launches
    kernel, grid, block, (params, row_set), shared_bytes = launches[0]
    return run_single_launch
