"""Choosing the kernel of `reduce/reduce.cu` for a layout, and packing its params."""

import functools

from numpy import int64

from cuops.core.integer_math import ceil_div, compute_log2
from cuops.cuda.axes import (
    DEFAULT_RANK,
    VECTOR_BYTES,
    Axis,
    choose_compiled_rank,
    count_elements,
    get_indexer_struct,
    is_inner_axis,
    merge_axes,
    pack_indexer,
    vectorize_axes,
)
from cuops.cuda.device_properties import WARP_SIZE, make_grid
from cuops.cuda.params import ArrayField, Struct
from cuops.cuda.reduce.high_rank import plan_high_rank_reduce
from cuops.cuda.reduce.launch_config import (
    MAX_BLOCK_THREADS,
    REDUCE_FILE,
    LaunchConfig,
    can_tile_rows,
    configure_columns,
    configure_rows,
    count_target_threads,
)
from cuops.cuda.reduce.partials import NO_DEFERRED_AXIS, DeferredAxis, plan_launch
from cuops.cuda.reduce.problem import Launch, ReduceProblem, get_axes_struct
from cuops.cuda.reduce.tiles import TILE_SHAPE, TileShape
from cuops.cuda.tuning import reduce as tuning

_MAX_COLUMN_WIDTH = 8  # each output's state takes up to four registers
_SECTOR_BYTES = 32

_ROW_PARAMS = Struct(
    REDUCE_FILE,
    "RowParams",
    axes=get_axes_struct(),
    run_count=int64,
    run_length=int64,
    index_stride=int64,
    runs=get_indexer_struct(2),
    runs_per_split=int64,
    splits_per_run=int64,
    split_size=int64,
    log2_group_size=int64,
    log2_threads_per_run=int64,
)
_COLUMN_PARAMS = Struct(
    REDUCE_FILE, "ColumnParams", axes=get_axes_struct(), split_size=int64, result_stride=int64
)
_TILE_PARAMS = Struct(
    REDUCE_FILE,
    "TileParams",
    shape=TILE_SHAPE,
    input_offset=int64,
    item_offset=int64,
    item_stride=int64,
)


@functools.cache
def _get_strided_output_struct(width: int) -> Struct:
    offsets = ArrayField(int64, width)
    return Struct(
        REDUCE_FILE,
        f"StridedOutputParams<{width}>",
        axes=get_axes_struct(),
        item_offsets=offsets,
        result_offsets=offsets,
    )


def plan_kernels(problem: ReduceProblem) -> Launch:
    if choose_compiled_rank(problem.kept, problem.reduced, problem.reduced_by_index) > DEFAULT_RANK:
        return plan_high_rank_reduce(problem)
    run_length, (item_stride, _) = problem.reduced[0]
    tile_shape = _find_tile_shape(problem)
    if _prefers_strided_outputs(problem) and not (tile_shape and item_stride == 1):
        return _plan_strided_output_reduce(problem)
    if tile_shape:
        return _plan_tiled_reduce(problem, tile_shape, item_stride)
    if item_stride == 1 and run_length * problem.itemsize >= tuning.MIN_RUN_BYTES:
        return _plan_row_reduce(problem)
    return _plan_column_reduce(problem)


def _prefers_strided_outputs(problem: ReduceProblem) -> bool:
    """Whether there are many short, adjacent outputs that `reduce_columns` cannot vectorize."""
    extent, (stride, _) = problem.kept[0]
    width = _get_max_column_width(problem)
    return (
        problem.reduced_size <= tuning.MAX_STRIDED_OUTPUT_ITEMS
        and extent >= tuning.MIN_STRIDED_OUTPUT_EXTENT
        and 0 < abs(stride) * problem.itemsize <= VECTOR_BYTES
        and 2 * _choose_column_width(problem, problem.kept, problem.reduced) < width
        and 2 * problem.output_count >= width * count_target_threads()
    )


def _plan_strided_output_reduce(problem: ReduceProblem) -> Launch:
    kept = list(problem.kept)
    width = _get_max_column_width(problem)
    # The longest axis is divided into `width` equal chunks, of which the last may overlap.
    extent, strides = longest_axis = max(kept)
    chunk_size = ceil_div(extent, width)
    kept[kept.index(longest_axis)] = Axis(chunk_size, strides)
    chunk_starts = [min(k * chunk_size, extent - chunk_size) for k in range(width)]
    params = _get_strided_output_struct(width).pack(
        axes=problem.pack_axes(merge_axes(kept), problem.reduced_by_index),
        item_offsets=[start * strides[0] for start in chunk_starts],
        result_offsets=[start * strides[1] for start in chunk_starts],
    )
    grid = make_grid(ceil_div(count_elements(kept), MAX_BLOCK_THREADS))
    is_linear = len(problem.reduced_by_index) == 1
    kernel = problem.load_kernel("reduce_strided_outputs", width, is_linear)
    return plan_launch(problem, kernel, LaunchConfig(grid, (MAX_BLOCK_THREADS,)), params)


def _find_tile_shape(problem: ReduceProblem) -> TileShape | None:
    """The shape of x as (outer, reduced, inner), or None if `reduce_tiles` does not suit it."""
    item_stride = problem.reduced[0].strides[0]
    inner_size = abs(item_stride)
    if len(problem.reduced_by_index) > 1 or inner_size < 1 or problem.output_count % inner_size:
        return None
    outer_size = problem.output_count // inner_size
    matrix_size = problem.reduced_size * inner_size
    outer_stride = problem.kept[-1].strides[0] if outer_size > 1 else matrix_size
    tiled_axes = [Axis(inner_size, (1, 1)), Axis(outer_size, (outer_stride, inner_size))]
    padding_bytes = (outer_stride - matrix_size) * problem.itemsize
    if merge_axes(tiled_axes) != problem.kept or not 0 <= padding_bytes < _SECTOR_BYTES:
        return None

    shape = TileShape(outer_size, outer_stride, problem.reduced_size, inner_size, problem.itemsize)
    has_rows = item_stride == 1
    row_length = matrix_size if has_rows else inner_size
    fits_tile = can_tile_rows(shape.outer_bytes) if has_rows else shape.fits_tile
    is_vectorizable = (
        problem.choose_width(problem.full_width, (), row_length, outer_stride) == problem.full_width
        and row_length * problem.itemsize >= tuning.MIN_RUN_BYTES
    )
    return shape if fits_tile and not is_vectorizable else None


def _plan_tiled_reduce(problem: ReduceProblem, shape: TileShape, item_stride: int) -> Launch:
    config, packed_shape = shape.configure_launch()
    item_offset = max(-item_stride, 0) * (shape.reduced_size - 1)
    params = _TILE_PARAMS.pack(
        shape=packed_shape,
        input_offset=problem.input_offset - item_offset,
        item_offset=item_offset,
        item_stride=item_stride,
    )
    kernel = problem.load_kernel("reduce_tiles", item_stride == 1)
    return plan_launch(problem, kernel, config, params)


def _plan_row_reduce(problem: ReduceProblem) -> Launch:
    (run_length, (_, index_stride)), *run_axes = problem.reduced
    run_count = count_elements(run_axes)
    config = configure_rows(problem.output_count, run_count, run_length, problem.full_width)
    params = _ROW_PARAMS.pack(
        axes=problem.pack_axes(problem.kept, problem.reduced_by_index),
        run_count=run_count,
        run_length=run_length,
        index_stride=index_stride,
        runs=pack_indexer(run_axes, 2),
        runs_per_split=config.runs_per_split,
        splits_per_run=config.splits_per_run,
        split_size=config.launch.split_size,
        log2_group_size=compute_log2(config.group_size),
        log2_threads_per_run=compute_log2(config.threads_per_run),
    )
    lane_count = min(config.threads_per_run, WARP_SIZE)
    kernel = problem.load_kernel("reduce_rows", lane_count, run_count > 1)
    return plan_launch(problem, kernel, config.launch, params)


def _plan_column_reduce(problem: ReduceProblem) -> Launch:
    kept, reduced, deferred = _choose_column_axes(problem)
    extent, (_, result_stride) = kept[0]
    width = _choose_column_width(problem, kept, reduced)
    column_axes = vectorize_axes(kept, width)
    length = count_elements(reduced)
    config, batch_size = configure_columns(
        count_elements(column_axes),
        extent // width if is_inner_axis(kept[0], reduced[0]) else 1,
        length,
        width * problem.itemsize,
        length // problem.min_split_size,
    )
    params = _COLUMN_PARAMS.pack(
        axes=problem.pack_axes(column_axes, reduced),
        split_size=config.split_size,
        result_stride=result_stride,
    )
    kernel = problem.load_kernel("reduce_columns", width, batch_size, len(reduced) == 1)
    return plan_launch(problem, kernel, config, params, deferred)


def _get_max_column_width(problem: ReduceProblem) -> int:
    return min(problem.full_width, _MAX_COLUMN_WIDTH)


def _choose_column_width(problem: ReduceProblem, kept: list[Axis], reduced: list[Axis]) -> int:
    max_width = _get_max_column_width(problem) if kept[0].strides[0] == 1 else 1
    return problem.choose_width(max_width, kept[1:] + reduced, kept[0].extent)


def _choose_column_axes(problem: ReduceProblem) -> tuple[list[Axis], list[Axis], DeferredAxis]:
    """The kept and reduced axes of `reduce_columns`, and the axis left to `reduce_partials`."""
    kept = problem.kept
    reduced = problem.reduced_by_index
    inner_size, strides = kept[0]
    length, (row_stride, _) = reduced[0]
    is_large = problem.x.size * problem.itemsize >= tuning.MIN_DEFERRED_AXIS_BYTES
    if is_large and len(reduced) == 1 and strides[0] == 1 and row_stride == inner_size:
        # Several misaligned rows are read as one wider row of whole vectors.
        max_width = problem.choose_width(_get_max_column_width(problem), kept[1:])
        row_count = max_width // _choose_column_width(problem, kept, reduced)
        if row_count > 1 and length // row_count >= problem.min_split_size:
            return (
                [Axis(row_count * inner_size, strides), *kept[1:]],
                [Axis(length // row_count, (row_count * inner_size, 0))],
                DeferredAxis(row_count, inner_size, row_count, 1, length % row_count),
            )
    if is_large and len(reduced) == 2 and reduced != problem.reduced:
        # Index order is the transpose of memory order, and would load each sector many times.
        inner, outer = problem.reduced
        if (
            outer.extent >= problem.min_split_size
            and inner.extent <= tuning.MAX_DEFERRED_AXIS_EXTENT
        ):
            deferred = DeferredAxis(inner.extent, 1, outer.strides[1], inner.strides[1])
            return [inner], [outer], deferred
    return kept, reduced, NO_DEFERRED_AXIS
