"""Top-k along an axis.

Short rows stay in registers (`short_rows.cu`). Any other row gets one block, which runs a
hierarchical selection (`long_rows.cu`), on a summary if rows are few or interleaved in memory
(`summaries.cu`). A k that no block can hold needs a sort (`radix_select.py`).
"""

import math

from cuops.core.distinct_rows import plan_distinct_rows
from cuops.core.integer_math import ceil_div, round_up_to_power_of_two
from cuops.core.primitive import register_planner
from cuops.core.spec import Layout, Plan, replace_extent, split_shape
from cuops.cuda import axes
from cuops.cuda.device_properties import WARP_SIZE, get_device_properties
from cuops.cuda.memory import Workspace, copy_contiguous
from cuops.cuda.sort.axis import plan_sort
from cuops.cuda.topk import kernels, summaries
from cuops.cuda.topk.params import Launch, TopkParams, count_saturating_threads, plan_launches
from cuops.cuda.topk.radix_select import plan_large_k
from cuops.cuda.tuning import topk as tuning
from cuops.ops.topk.axis import TOPK


@register_planner(TOPK, "cuda")
def plan_topk(x: Layout, k: int, axis: int, largest: bool) -> Plan:
    outer_size, length, inner_size = split_shape(x.shape, axis)
    if k == length:
        return plan_sort(x, axis, largest, with_values=True, with_indices=True)
    dtype = x.dtype
    shape = replace_extent(x.shape, axis, k)
    row_count = outer_size * inner_size
    row_axes = axes.sort_axes_by_stride(
        axes.broadcast_axes(replace_extent(shape, axis, 1), x, Layout.from_shape(shape, dtype))
    )
    params = TopkParams(
        row_count,
        k,
        largest,
        stride=x.strides[axis],
        length=length,
        output_stride=inner_size,
        indexer=row_axes,
    )
    block = kernels.choose_block_select(dtype, params, x.size, length)
    # Only these two cases may copy or sort all of `x`.
    if (block is None or len(row_axes) > axes.DEFAULT_RANK) and (
        plan := plan_distinct_rows(x, axis, k, lambda rows: plan_topk(rows, k, axis, largest))
    ):
        return plan
    if block is None:
        return plan_large_k(x, k, axis, largest=largest)
    if len(row_axes) > axes.DEFAULT_RANK:
        contiguous_plan = plan_topk(Layout.from_shape(x.shape, dtype), k, axis, largest)
        return lambda array: contiguous_plan(copy_contiguous(array))

    workspace = Workspace()
    if lane_count := _choose_lane_count(params):
        launches = [kernels.plan_short_rows(dtype, params, lane_count, row_count)]
    else:
        launches = _plan_summary(params, block, workspace)
        launches.append(kernels.plan_long_rows(params, block, row_count))
    return plan_launches(launches, shape, dtype, workspace)


def _is_interleaved(params: TopkParams) -> bool:
    """Whether the stride between rows is smaller than the stride within one."""
    return 0 < abs(params.indexer[0].strides[0]) < abs(params.stride)


def _should_summarize_columns(params: TopkParams) -> bool:
    min_length = tuning.MIN_COLUMN_CHUNKS_PER_RESULT * params.k * tuning.MIN_COLUMN_CHUNK_ITEMS
    return _is_interleaved(params) and params.length >= min_length


def _choose_lane_count(params: TopkParams) -> int | None:
    """The lanes that process one row in registers, or None if a block is faster."""
    length = params.length
    if params.k > kernels.MAX_THREAD_K:
        fits = length <= kernels.get_max_register_sort_length(params.k)
        return kernels.count_sorting_lanes(length) if fits else None
    # Few enough lanes to amortize their merges, and enough to fill sectors and the GPU.
    if _is_interleaved(params):
        coalescing_lanes = ceil_div(WARP_SIZE, params.indexer[0].extent) // 4
    else:
        coalescing_lanes = length // tuning.TARGET_ITEMS_PER_LANE
    saturating_lanes = count_saturating_threads() // params.row_count
    lane_count = round_up_to_power_of_two(
        min(max(coalescing_lanes, saturating_lanes), ceil_div(length, 8), WARP_SIZE)
    )
    # Without a summary, a block would load a whole sector for each item of a column.
    is_strided = _is_interleaved(params) and not _should_summarize_columns(params)
    is_short = length <= tuning.MAX_SHORT_ROW_LENGTH
    return (
        lane_count if is_short or (is_strided and lane_count <= tuning.MAX_COLUMN_LANES) else None
    )


def _plan_summary(
    params: TopkParams, block: kernels.BlockSelect, workspace: Workspace
) -> list[Launch]:
    """The summary launch, or no launch if each row's block should read the row itself."""
    item_count = params.row_count * params.length
    if _should_summarize_columns(params):
        # A block reads length / chunk_size summary entries, then k * chunk_size scattered items.
        balanced_size = math.isqrt(params.length // (64 * params.k))
        chunk_size = max(
            round_up_to_power_of_two(min(balanced_size, item_count // count_saturating_threads())),
            tuning.MIN_COLUMN_CHUNK_ITEMS,
        )
        return [summaries.plan_column_summary(block.dtype, params, chunk_size, workspace)]
    multiprocessors = get_device_properties().multiprocessors
    if params.row_count >= tuning.MIN_UNSUMMARIZED_ROWS_PER_MULTIPROCESSOR * multiprocessors:
        return []
    summaries.set_summary_sizes(params, block, item_count)
    if params.length < params.min_summarized_length:
        return []
    # Tiles start at a 16-byte boundary, up to 15 items before the row.
    params.tiles_per_row = ceil_div(params.length + 15, 1 << params.log2_tile_size)
    tile_count = params.row_count * params.tiles_per_row
    return [summaries.plan_row_summary(block.dtype, params, tile_count, workspace, is_listed=False)]
