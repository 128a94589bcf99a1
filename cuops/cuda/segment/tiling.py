"""Choosing the `TilePolicy` of the segment kernels from the layouts of their inputs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from cuops.core.dtypes import int64, is_complex
from cuops.core.integer_math import round_down_to_power_of_two, round_up_to_power_of_two
from cuops.core.spec import Layout
from cuops.cuda.axes import VECTOR_BYTES, Axis, count_elements, merge_axes
from cuops.cuda.device_properties import WARP_SIZE, get_device_properties
from cuops.cuda.params import mirror_constant
from cuops.cuda.tuning import segment as tuning

HEADER = "segment/merge_path.cuh"
PARTITION_THREADS = mirror_constant(HEADER, "PARTITION_THREADS", 128)
_MAX_VECTOR_STATE_BYTES = 32  # a lane keeps several vectors of states in registers
_MAX_CONTIGUOUS_ROWS_PER_LANE = 32  # a lane's end flags are the bits of one word
_MAX_STRIDED_ROWS_PER_LANE = 16  # each row is a separate load
_MAX_SMALL_FRAGMENT_BYTES = 64
_MIN_RESIDENT_BLOCKS = 3  # in a multiprocessor's shared memory


class Matrix(NamedTuple):
    """An input viewed as rows of real columns. A complex element is two columns."""

    itemsize: int
    misalignment: int
    row_stride: int
    column_axes: list[Axis]
    column_count: int

    @classmethod
    def from_layout(cls, x: Layout) -> "Matrix":
        parts = 2 if is_complex(x.dtype) else 1
        axes = [Axis(x.shape[k], (parts * x.strides[k],)) for k in range(x.ndim - 1, 0, -1)]
        axes = merge_axes([Axis(parts, (1,)), *axes])
        itemsize = x.dtype.itemsize // parts
        return cls(itemsize, x.misalignment, parts * x.strides[0], axes, count_elements(axes))

    def is_aligned(self, item_count: int, axes: Sequence[Axis], row_stride: int = 0) -> bool:
        """Whether vector loads of `item_count` items stay aligned along `axes` and `row_stride`."""
        strides = (row_stride, *(axis.strides[0] for axis in axes))
        alignment = math.gcd(self.misalignment, self.itemsize * math.gcd(*strides))
        return alignment % math.gcd(item_count * self.itemsize, VECTOR_BYTES) == 0

    def is_vectorizable(self, width: int) -> bool:
        inner, *outer = self.column_axes
        return inner.strides == (1,) and self.is_aligned(width, outer, self.row_stride)

    def is_contiguous(self, width: int, rows_per_lane: int) -> bool:
        """Whether the rows of each vector of `width` columns are adjacent and aligned."""
        axes = self.column_axes if self.column_count > width else []
        return self.row_stride == width and self.is_aligned(width * rows_per_lane, axes)


class Problem(NamedTuple):
    op: str  # the C++ operator
    state_bytes: int  # of its reducer
    row_count: int
    segment_count: int
    is_indirect: bool  # whether rows are gathered through `order`
    inputs: Sequence[Matrix]  # the per-row inputs, then the per-segment ones
    row_input_count: int = 1
    is_map: bool = False  # whether there is a result per row, instead of one per segment
    header: str = "segment/operators.cuh"  # the file that declares `op`
    correction: float = 0.0  # of a variance
    max_width: int = VECTOR_BYTES  # the most columns in a lane's vector


class TilePolicy(NamedTuple):
    width: int
    rows_per_lane: int
    lanes_per_group: int
    access: str  # a C++ `RowAccess`
    min_blocks: int


def choose_tile_policy(problem: Problem) -> TilePolicy:
    first = problem.inputs[0]
    # Reading column by column suits a transposed input, but would not coalesce a map's stores.
    is_transposed = abs(first.row_stride) == 1 and not (problem.is_indirect or problem.is_map)
    if is_transposed and problem.row_count >= tuning.MIN_COLUMNWISE_ROWS:
        width = lanes_per_group = 1
    else:
        width = _choose_vector_width(problem)
        lanes_per_group = min(round_up_to_power_of_two(first.column_count // width), WARP_SIZE)

    row_bytes = width * first.itemsize * max(problem.row_input_count, 1)
    row_state_bytes = width * problem.state_bytes
    # A quarter of the shared memory is left to the L1 cache, which holds the loads in flight.
    shared_bytes = get_device_properties().shared_bytes_per_multiprocessor * 3 // 4
    resident_rows = shared_bytes // PARTITION_THREADS // row_state_bytes
    max_bytes = (
        tuning.MAX_MAP_BYTES_PER_LANE if problem.is_map else tuning.MAX_REDUCE_BYTES_PER_LANE
    )
    max_rows = min(
        max_bytes // (max(row_bytes, int64.itemsize) if problem.is_indirect else row_bytes),
        tuning.MAX_STATE_BYTES_PER_LANE // row_state_bytes,
        resident_rows // _MIN_RESIDENT_BLOCKS,
        _MAX_CONTIGUOUS_ROWS_PER_LANE,
    )
    rows_per_lane = round_down_to_power_of_two(max(max_rows, 2))

    access = "INDIRECT" if problem.is_indirect else "STRIDED"
    row_limit = _MAX_STRIDED_ROWS_PER_LANE
    row_inputs = problem.inputs[: problem.row_input_count]
    is_contiguous = all(x.is_contiguous(width, rows_per_lane) for x in row_inputs)
    if is_contiguous and lanes_per_group == 1 and not problem.is_indirect:
        access = "CONTIGUOUS"
        row_limit = _MAX_CONTIGUOUS_ROWS_PER_LANE
    rows_per_lane = min(rows_per_lane, row_limit)

    # Each condition that holds needs about the registers of one resident block.
    has_large_fragment = rows_per_lane * row_bytes > _MAX_SMALL_FRAGMENT_BYTES
    has_large_states = row_state_bytes > VECTOR_BYTES
    register_costs = [
        has_large_fragment or has_large_states or problem.state_bytes >= VECTOR_BYTES,
        has_large_fragment or rows_per_lane == row_limit,
        has_large_states and first.itemsize == 8,
        problem.is_map,
    ]
    block_count = tuning.TARGET_BLOCKS_PER_MULTIPROCESSOR - register_costs.count(True)
    min_blocks = max(min(block_count, resident_rows // rows_per_lane), 1)
    return TilePolicy(width, rows_per_lane, lanes_per_group, access, min_blocks)


def _choose_vector_width(problem: Problem) -> int:
    first = problem.inputs[0]
    for width in (3,) if first.column_count == 3 else (16, 8, 4, 2):
        if (
            width <= problem.max_width
            and width * problem.state_bytes <= _MAX_VECTOR_STATE_BYTES
            and (width == 3 or width * first.itemsize <= VECTOR_BYTES)
            and all(x.column_axes[0].extent % width == 0 for x in problem.inputs)
            and all(x.is_vectorizable(width) for x in problem.inputs[: problem.row_input_count])
        ):
            return width
    return 1
