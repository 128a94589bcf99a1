"""Partitioning the merge path: the host side of `segment/merge_path.cuh`."""

import functools
from typing import NamedTuple

import numpy as np

from cuops.core.dtypes import DType, int32, int64
from cuops.core.integer_math import ceil_div, compute_log2
from cuops.cuda.axes import choose_compiled_rank, get_indexer_struct, pack_indexer
from cuops.cuda.compiler import format_template
from cuops.cuda.device_properties import WARP_SIZE, get_device_properties, make_grid
from cuops.cuda.memory import Workspace
from cuops.cuda.params import ArrayField, Struct, mirror_constant
from cuops.cuda.segment.tiling import (
    HEADER,
    PARTITION_THREADS,
    Problem,
    TilePolicy,
    choose_tile_policy,
)
from cuops.cuda.tuning import segment as tuning

FIXUP_THREADS = mirror_constant("segment/carry_fixup.cuh", "FIXUP_THREADS", 256)
# The margin covers the rows of a tile past the end of the array.
MIN_64_BIT_INDEX = 2**31 - 2**12
_MAX_INPUTS = mirror_constant(HEADER, "MAX_INPUTS", 3)
_WARPS_PER_BLOCK = PARTITION_THREADS // WARP_SIZE
_MERGE_PATH = Struct(
    HEADER,
    "MergePath",
    row_count=np.int64,
    segment_count=np.int64,
    segment_cost=np.int64,
    partition_count=np.int64,
    partition_size=np.int64,
    vectors_per_row=np.int64,
    log2_lanes_per_group=np.int64,
    column_tile_count=np.int64,
)


class LaunchConfig(NamedTuple):
    policy: str  # the C++ `TilePolicy`
    params: np.void  # the C++ `SegmentParams`
    workspace: Workspace
    grid: tuple[int]
    fixup_grid: tuple[int] | None  # None for one partition, which has no carries


def choose_index_dtype(max_index: int) -> DType:
    return int64 if max_index >= MIN_64_BIT_INDEX else int32


def plan_partitions(problem: Problem) -> LaunchConfig:
    state_size = f"sizeof({problem.op}::Reducer::State)"
    mirror_constant(problem.header, state_size, problem.state_bytes)
    policy = choose_tile_policy(problem)
    column_count = problem.inputs[0].column_count
    vectors_per_row = column_count // policy.width
    column_tile_count = ceil_div(vectors_per_row, policy.lanes_per_group)
    path_length = problem.row_count + tuning.SEGMENT_COST_ROWS * problem.segment_count
    partition_size = _choose_partition_size(problem, policy, path_length, column_tile_count)
    partition_count = ceil_div(path_length, partition_size)
    path = _MERGE_PATH.pack(
        row_count=problem.row_count,
        segment_count=problem.segment_count,
        segment_cost=tuning.SEGMENT_COST_ROWS,
        partition_count=partition_count,
        partition_size=partition_size,
        vectors_per_row=vectors_per_row,
        log2_lanes_per_group=compute_log2(policy.lanes_per_group),
        column_tile_count=column_tile_count,
    )
    warp_count = partition_count * column_tile_count
    max_index = max(
        problem.row_count,
        problem.segment_count,
        column_count * int64.itemsize,
        warp_count,
        *(abs(x.row_stride) * x.itemsize for x in problem.inputs),
    )
    rank = choose_compiled_rank(*(x.column_axes for x in problem.inputs))
    policy_type = format_template(
        "TilePolicy",
        choose_index_dtype(max_index),
        policy.width,
        policy.rows_per_lane,
        policy.lanes_per_group == 1,
        policy.access,
        policy.min_blocks,
        rank,
    )

    carry_count = partition_count * vectors_per_row if partition_count > 1 else 0
    carry_bytes = carry_count * policy.width * problem.state_bytes
    workspace = Workspace()
    workspace.reserve((partition_count + 1) * int64.itemsize)  # `first_segments`
    layout_struct, params_struct = _get_structs(rank)
    layouts = [
        layout_struct.pack(row_stride=x.row_stride, columns=pack_indexer(x.column_axes, 1, rank))
        for x in problem.inputs
    ]
    params = params_struct.pack(
        path=path,
        head_partials_offset=workspace.reserve(carry_bytes),
        carry_outs_offset=workspace.reserve(carry_bytes),
        correction=problem.correction,
        inputs=(layouts * _MAX_INPUTS)[:_MAX_INPUTS],  # kernels ignore the surplus
    )
    grid = make_grid(ceil_div(warp_count, _WARPS_PER_BLOCK))
    fixup_grid = make_grid(ceil_div(carry_count, FIXUP_THREADS)) if carry_count else None
    return LaunchConfig(policy_type, params, workspace, grid, fixup_grid)


def _choose_partition_size(
    problem: Problem, policy: TilePolicy, path_length: int, column_tile_count: int
) -> int:
    is_small = max(problem.row_count, problem.segment_count) <= tuning.MAX_UNPARTITIONED_ROWS
    if is_small and not problem.is_map:
        return path_length
    resident_warps = get_device_properties().multiprocessors * policy.min_blocks * _WARPS_PER_BLOCK
    target_count = max(resident_warps * tuning.TARGET_WAVES // column_tile_count, 1)
    tile_rows = WARP_SIZE // policy.lanes_per_group * policy.rows_per_lane
    min_size = tuning.MIN_PARTITION_TILES * tile_rows
    if policy.access == "CONTIGUOUS":  # alignment moves the first tile back by up to this much
        min_size -= policy.rows_per_lane
    if problem.row_input_count:
        first = problem.inputs[0]
        # Empty segments lengthen the path, but in a map their only traffic is their offsets.
        offset_rows = problem.segment_count * int64.itemsize // first.column_count // first.itemsize
        traffic_rows = problem.row_count + offset_rows if problem.is_map else path_length
        min_rows = tuning.MIN_READ_BYTES_PER_CARRY_BYTE * problem.state_bytes // first.itemsize
        min_size = max(min_size, ceil_div(min_rows * path_length, traffic_rows))
    max_size = tuning.MAX_PARTITION_TILES * tile_rows
    return max(min(ceil_div(path_length, target_count), max_size), min_size)


@functools.cache
def _get_structs(rank: int) -> tuple[Struct, Struct]:
    layout = Struct(
        HEADER, f"MatrixLayout<{rank}>", row_stride=np.int64, columns=get_indexer_struct(1, rank)
    )
    return layout, Struct(
        HEADER,
        f"SegmentParams<{rank}>",
        path=_MERGE_PATH,
        head_partials_offset=np.int64,
        carry_outs_offset=np.int64,
        correction=np.float64,
        inputs=ArrayField(layout, _MAX_INPUTS),
    )
