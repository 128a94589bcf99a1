"""Sorting in shared memory."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cuops.core.dtypes import DType
from cuops.core.integer_math import ceil_div, compute_log2, round_up_to_power_of_two
from cuops.cuda.compiler import format_template, load_kernel
from cuops.cuda.device_properties import get_device_properties, make_grid
from cuops.cuda.params import FAST_DIVISOR_32, Struct, mirror_constant, pack_fast_divisor
from cuops.cuda.sort.layout import ROW_LAYOUT, RowLayout, SortProblem
from cuops.cuda.tuning import sort as tuning

# Takes the arguments that change from call to call.
type Launcher = Callable[..., None]

_FILE = "sort/short_rows.cu"
_THREAD_SLOTS = mirror_constant(_FILE, "THREAD_SLOTS", 32)
_LOG2_STRIDED_WIDTH = mirror_constant(_FILE, "LOG2_STRIDED_WIDTH", 2)
_STORE_WIDTH = mirror_constant(_FILE, "STORE_WIDTH", 2)
_RESERVED_SHARED_BYTES = 2560  # static shared memory, and the driver's reserve for each block
_REGISTERS_PER_MULTIPROCESSOR = 65536
_MAX_FAST_DIVISOR = 1 << 15  # for dividends below 2^16

_ROW_ACCESS_PARAMS = Struct(
    _FILE,
    "RowAccessParams",
    layout=ROW_LAYOUT,
    length=np.int64,
    width=np.int64,
    log2_interleaved_rows=np.int64,
    period=np.int64,
    clamped_period=np.int64,
    length_divisor=FAST_DIVISOR_32,
    period_divisor=FAST_DIVISOR_32,
)
_SHORT_ROWS_PARAMS = Struct(
    _FILE,
    "ShortRowsParams",
    count=np.int64,
    length=np.int64,
    log2_padded_length=np.int64,
    try_bucket_sort=np.int64,
    descending=np.int64,
    input=_ROW_ACCESS_PARAMS,
    output=_ROW_ACCESS_PARAMS,
)


class BlockSort(NamedTuple):
    """The template arguments of `BlockSort` in `block/stable_sort.cuh`."""

    dtype: DType
    threads: int

    @property
    def slots(self) -> int:
        return self.threads * _THREAD_SLOTS

    @property
    def shared_bytes(self) -> int:
        # Each thread has 16 bytes of padding in each of two tiles, and a 4-byte tie mask.
        size = self.slots * (self.dtype.itemsize + 4) + self.threads * 36
        return mirror_constant(_FILE, f"sizeof({format_template('BlockSort', *self)})", size)

    def fits_device(self) -> bool:
        available_bytes = get_device_properties().shared_bytes_per_block
        return self.shared_bytes + _RESERVED_SHARED_BYTES <= available_bytes

    def count_resident_blocks(self) -> int:
        """How many blocks a multiprocessor has shared memory and registers for."""
        registers = 128 if self.dtype.itemsize == 8 else 96  # fewer would spill
        available_bytes = get_device_properties().shared_bytes_per_multiprocessor
        by_memory = available_bytes // (self.shared_bytes + _RESERVED_SHARED_BYTES)
        return max(min(by_memory, _REGISTERS_PER_MULTIPROCESSOR // (registers * self.threads)), 1)

    def plan_launch(self, file: str, name: str, block_count: int, *constants: object) -> Launcher:
        """Load the kernel `name<T, THREADS, BLOCKS>`, whose last arguments are `constants`."""
        shared_bytes = self.shared_bytes
        resident_blocks = self.count_resident_blocks()
        kernel = load_kernel(file, name, *self, resident_blocks, shared_bytes=shared_bytes)
        grid = make_grid(block_count)
        block = (self.threads,)
        return lambda *arguments: kernel(grid, block, arguments + constants, shared_bytes)


def choose_block_sort(problem: SortProblem) -> BlockSort | None:
    """The block sort for the rows of `problem`, or None if they are too long."""
    itemsize = problem.dtype.itemsize
    if problem.length > (
        tuning.MAX_SHARED_SORT_LENGTH if itemsize > 2 else tuning.MAX_NARROW_SHARED_SORT_LENGTH
    ):
        return None
    padded_length = round_up_to_power_of_two(problem.length)
    row_count = min(
        problem.output.count_sector_rows(itemsize), round_up_to_power_of_two(problem.count)
    )
    preferred = max(padded_length, min(padded_length * row_count, tuning.MAX_LEADING_AXIS_SLOTS))
    for slots in round_up_to_power_of_two(preferred), padded_length:
        sorter = BlockSort(problem.dtype, max(slots // _THREAD_SLOTS, tuning.MIN_TILE_THREADS))
        if sorter.fits_device():
            return sorter
    return None


def plan_short_rows(problem: SortProblem, sorter: BlockSort, input_misalignment: int) -> Launcher:
    """The launcher takes `x`, `values` and `indices`; either result may be None."""
    itemsize = problem.dtype.itemsize
    log2_padded_length = (problem.length - 1).bit_length()
    contiguous_layouts = RowLayout(1, problem.length), RowLayout(1, problem.output_length)
    if (problem.input, problem.output) != contiguous_layouts:
        log2_padded_length = max(log2_padded_length, _LOG2_STRIDED_WIDTH)
    rows_per_tile = sorter.slots >> log2_padded_length

    def pack_access(layout: RowLayout, length: int, width: int, misalignment: int) -> np.void:
        if layout != RowLayout(1, length):
            width = 0
        elif length % width or misalignment % (width * itemsize):
            width = 1
        interleaved_rows = min(layout.count_sector_rows(itemsize), rows_per_tile)
        clamped_period = min(layout.period, _MAX_FAST_DIVISOR)
        return _ROW_ACCESS_PARAMS.pack(
            layout=layout.pack(),
            length=length,
            width=width,
            log2_interleaved_rows=compute_log2(interleaved_rows),
            period=layout.period,
            clamped_period=clamped_period,
            length_divisor=pack_fast_divisor(length),
            period_divisor=pack_fast_divisor(clamped_period),
        )

    load_width = mirror_constant(
        _FILE, format_template("LOAD_WIDTH", problem.dtype), 2 if itemsize == 8 else 4
    )
    params = _SHORT_ROWS_PARAMS.pack(
        count=problem.count,
        length=problem.length,
        log2_padded_length=log2_padded_length,
        try_bucket_sort=problem.length > tuning.MAX_BITONIC_SORT_LENGTH,
        descending=problem.descending,
        input=pack_access(problem.input, problem.length, load_width, input_misalignment),
        output=pack_access(problem.output, problem.output_length, _STORE_WIDTH, 0),
    )
    block_count = ceil_div(problem.count, rows_per_tile)
    return sorter.plan_launch(_FILE, "sort_short_rows", block_count, params)
