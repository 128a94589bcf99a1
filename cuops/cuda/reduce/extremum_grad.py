"""The gradient of `amin`, `amax` and `aminmax`; see `reduce/extremum_grad.cu`."""

import functools

import cupy
from numpy import int64, void

from cuops.core.primitive import register_planner
from cuops.core.spec import Array, Layout, Plan
from cuops.cuda.axes import (
    VECTOR_BYTES,
    Axis,
    broadcast_axes,
    choose_compiled_rank,
    choose_vector_width,
    count_elements,
    get_indexer_struct,
    is_inner_axis,
    merge_axes,
    pack_indexer,
    sort_axes_by_stride,
    vectorize_axes,
)
from cuops.cuda.compiler import Kernel, load_kernel
from cuops.cuda.memory import Workspace, fill_zeros
from cuops.cuda.params import ArrayField, Struct, mirror_constant
from cuops.cuda.reduce.launch_config import LaunchConfig, configure_columns
from cuops.cuda.reduce.tiles import TILE_SHAPE, TileShape
from cuops.cuda.tuning import reduce as tuning
from cuops.ops.reduce.values import EXTREMUM_GRAD

_FILE = "reduce/extremum_grad.cu"
_COUNT = mirror_constant(_FILE, "COUNT", 1)
_WRITE = mirror_constant(_FILE, "WRITE", 2)
_COUNT_BYTES = 8  # a u64
_SECTOR_ITEMS = 8  # of float32

_OPERAND_STRIDES = ArrayField(int64, 4)
_TILED_PARAMS = Struct(_FILE, "TiledGradParams", shape=TILE_SHAPE, operand_strides=_OPERAND_STRIDES)


@functools.cache
def _get_params_struct(rank: int) -> Struct:
    return Struct(
        _FILE,
        f"GradParams<{rank}>",
        column_count=int64,
        reduced_size=int64,
        split_size=int64,
        kept=get_indexer_struct(6, rank),
        reduced_in_x=get_indexer_struct(1, rank),
        reduced_in_result=get_indexer_struct(1, rank),
        operand_strides=_OPERAND_STRIDES,
    )


@register_planner(EXTREMUM_GRAD, "cuda")
def plan_extremum_grad(
    x: Layout,
    extremum: Layout,
    grad: Layout,
    second_extremum: Layout | None,
    second_grad: Layout | None,
    axes: tuple[int, ...],
) -> Plan:
    extremum_count = 1 if second_extremum is None else 2
    result = Layout.from_shape(x.shape, x.dtype)
    all_axes = broadcast_axes(x.shape, x, result, extremum, grad, second_extremum, second_grad)
    kept = [axis for k, axis in enumerate(all_axes) if k not in axes]
    kept = sort_axes_by_stride(kept or [Axis(1, (0,) * 6)])
    reduced = sort_axes_by_stride(all_axes[k] for k in axes)
    if tile_shape := _find_tile_shape(x, kept, reduced):
        config, packed_shape = tile_shape.configure_launch()
        kernel = load_kernel(_FILE, "compute_extremum_grad_tiled", x.dtype, extremum_count)
        params = _TILED_PARAMS.pack(shape=packed_shape, operand_strides=kept[0].strides[2:])
        return _plan_single_launch(x, kernel, config, params)
    return _plan_column_grad(x, extremum_count, kept, reduced)


def _find_tile_shape(x: Layout, kept: list[Axis], reduced: list[Axis]) -> TileShape | None:
    """The shape of a contiguous x whose inner axis is too short or misaligned for vector loads."""
    if not x.is_contiguous or len(reduced) > 1 or len(kept) > 2:
        return None
    length, (inner_size, *_) = reduced[0]
    # Each extremum and gradient must have one stride between consecutive outputs.
    if length == 1 or len(merge_axes(Axis(n, strides[2:]) for n, strides in kept)) > 1:
        return None
    matrix_size = length * inner_size
    shape = TileShape(x.size // matrix_size, matrix_size, length, inner_size, x.dtype.itemsize)
    itemsize = x.dtype.itemsize
    row_length = inner_size if inner_size > 1 else length
    width = choose_vector_width(VECTOR_BYTES // itemsize, x.misalignment // itemsize, row_length)
    if width * itemsize == VECTOR_BYTES and row_length * itemsize >= tuning.MIN_RUN_BYTES:
        return None
    # On longer axes, even narrow vectors take fewer instructions than a tile.
    is_short = shape.outer_bytes <= tuning.MAX_TILED_ROW_BYTES
    return shape if shape.fits_tile and (is_short or width == 1) else None


def _plan_column_grad(
    x: Layout, extremum_count: int, kept: list[Axis], reduced: list[Axis]
) -> Plan:
    itemsize = x.dtype.itemsize
    # Vectors lie along the axis, if any, on which both x and the result are contiguous.
    kept_width = _choose_width(x, kept, reduced)
    reduced_width = _choose_width(x, reduced, kept)
    width = kept_width * reduced_width
    column_axes = vectorize_axes(kept, kept_width)
    vector_axes = vectorize_axes(reduced, reduced_width)
    column_count = count_elements(column_axes)
    length = count_elements(vector_axes)

    adjacent_count = kept[0].extent // kept_width
    is_inner = [is_inner_axis(kept[0], reduced[0], array) for array in (0, 1)]
    if not all(is_inner):
        # If x and the result disagree, a block covers whole sectors along both axes.
        adjacent_count = min(adjacent_count, _SECTOR_ITEMS) if any(is_inner) else 1
    bytes_per_output = extremum_count * _COUNT_BYTES
    min_split_size = tuning.MIN_INPUT_TO_STATE_RATIO * bytes_per_output // itemsize
    max_splits = count_elements(reduced) // min_split_size
    config, batch_size = configure_columns(
        column_count, adjacent_count, length, width * itemsize, max_splits
    )

    rank = choose_compiled_rank(column_axes, vector_axes)
    arguments = (extremum_count, width, kept_width, batch_size, len(vector_axes) == 1, rank)
    kernel = load_kernel(_FILE, "compute_extremum_grad", x.dtype, *arguments)
    result_axes = [Axis(extent, strides[1:]) for extent, strides in vector_axes]
    params = _get_params_struct(rank).pack(
        column_count=column_count,
        reduced_size=length,
        split_size=config.split_size,
        kept=pack_indexer(column_axes, 6, rank),
        reduced_in_x=pack_indexer(vector_axes, 1, rank),
        reduced_in_result=pack_indexer(result_axes, 1, rank),
        operand_strides=kept[0].strides[2:],
    )
    if config.split_count == 1:
        return _plan_single_launch(x, kernel, config, None, None, _COUNT | _WRITE, params)

    grid, block, _ = config
    counts_bytes = count_elements(kept) * bytes_per_output
    workspace = Workspace()
    workspace.reserve(counts_bytes)
    flags_offset = workspace.reserve(column_count * config.split_count * block[1])

    def run_plan(*arrays: Array) -> tuple[Array]:
        result = cupy.ndarray(x.shape, x.dtype)
        memory = workspace.allocate()
        fill_zeros(memory, counts_bytes)
        for stage in (_COUNT, _WRITE):
            kernel(
                grid, block, (*arrays, result, memory.ptr, memory.ptr + flags_offset, stage, params)
            )
        return (result,)

    return run_plan


def _plan_single_launch(
    x: Layout, kernel: Kernel, config: LaunchConfig, *arguments: void | int | None
) -> Plan:
    grid, block, _ = config
    shape, dtype, *_ = x

    def run_plan(*arrays: Array) -> tuple[Array]:
        result = cupy.ndarray(shape, dtype)
        kernel(grid, block, (*arrays, result, *arguments))
        return (result,)

    return run_plan


def _choose_width(x: Layout, axes: list[Axis], other_axes: list[Axis]) -> int:
    """The widest vector along `axes[0]` that is aligned in both x and the result."""
    if axes[0].strides[:2] != (1, 1):
        return 1
    strides = (stride for axis in axes[1:] + other_axes for stride in axis.strides[:2])
    offset = x.misalignment // x.dtype.itemsize
    return choose_vector_width(VECTOR_BYTES // x.dtype.itemsize, offset, axes[0].extent, *strides)
