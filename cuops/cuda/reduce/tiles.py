"""Dividing an array into the shared-memory tiles of `reduce/tiles.cuh`."""

import math
from typing import NamedTuple

from numpy import int64, void

from cuops.core.integer_math import ceil_div, compute_log2
from cuops.cuda.axes import VECTOR_BYTES
from cuops.cuda.device_properties import WARP_SIZE, make_grid
from cuops.cuda.params import FAST_DIVISOR_32, Struct, pack_fast_divisor
from cuops.cuda.reduce.launch_config import (
    REDUCE_FILE,
    TILE_BYTES,
    TILE_THREADS,
    LaunchConfig,
    choose_outer_per_tile,
)
from cuops.cuda.tuning import reduce as tuning

_BANK_CYCLE_BYTES = 128  # addresses this far apart are in the same shared-memory bank

TILE_SHAPE = Struct(
    REDUCE_FILE,
    "TileShape",
    outer_size=int64,
    outer_stride=int64,
    reduced_size=int64,
    inner_size=int64,
    outer_per_tile=int64,
    log2_lanes_per_output=int64,
    inner_divisor=FAST_DIVISOR_32,
)


class TileShape(NamedTuple):
    """An array as (outer, reduced, inner), contiguous in the last two axes."""

    outer_size: int
    outer_stride: int
    reduced_size: int
    inner_size: int
    itemsize: int

    @property
    def outer_bytes(self) -> int:
        return self.outer_stride * self.itemsize

    @property
    def fits_tile(self) -> bool:
        return self.outer_bytes <= min(tuning.MAX_TILED_MATRIX_BYTES, TILE_BYTES)

    def configure_launch(self) -> tuple[LaunchConfig, void]:
        """The launch, and the packed `TILE_SHAPE`."""
        outer_per_tile = choose_outer_per_tile(self.outer_size, self.outer_bytes)
        # With this many lanes, at most four of a warp's outer indices start in the same bank.
        min_outer_lanes = math.gcd(self.outer_bytes, _BANK_CYCLE_BYTES) // VECTOR_BYTES
        lane_count = max(TILE_THREADS // outer_per_tile, min_outer_lanes) // self.inner_size
        lane_count = max(min(lane_count, self.reduced_size // 4, WARP_SIZE), 1)
        packed_shape = TILE_SHAPE.pack(
            outer_size=self.outer_size,
            outer_stride=self.outer_stride,
            reduced_size=self.reduced_size,
            inner_size=self.inner_size,
            outer_per_tile=outer_per_tile,
            log2_lanes_per_output=compute_log2(lane_count),
            inner_divisor=pack_fast_divisor(self.inner_size),
        )
        grid = make_grid(ceil_div(self.outer_size, outer_per_tile))
        return LaunchConfig(grid, (TILE_THREADS,)), packed_shape
