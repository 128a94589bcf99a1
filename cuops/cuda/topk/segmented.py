"""Top-k within segments, by the kernels of `topk`.

The first launch completes the short segments and enqueues the others as medium or long. Later
launches read those work lists on the device; one whose list must be empty is omitted.
"""

import functools

from cuops.core.integer_math import round_up_to_power_of_two
from cuops.core.primitive import register_planner
from cuops.core.reduction import Reduction
from cuops.core.spec import Layout, Plan
from cuops.cuda.device_properties import WARP_SIZE
from cuops.cuda.memory import Workspace
from cuops.cuda.topk import kernels, summaries
from cuops.cuda.topk.params import (
    COUNTERS_BYTES,
    LIST_ENTRY_BYTES,
    LONG_SEGMENTS,
    MEDIUM_SEGMENTS,
    Launch,
    TopkParams,
    plan_launches,
)
from cuops.cuda.topk.radix_select import plan_segment_large_k
from cuops.cuda.tuning import topk as tuning
from cuops.ops.topk.segmented import SEGMENT_TOPK, plan_topk_of_columns


@register_planner(SEGMENT_TOPK, "cuda")
def plan_segment_topk(
    x: Layout, offsets: Layout, order: Layout | None, k: int, largest: bool
) -> Plan:
    plan_flat = functools.partial(_plan_flat, k=k, largest=largest)
    return plan_topk_of_columns(x, offsets, order, plan_flat)


def _plan_flat(x: Layout, offsets: Layout, k: int, largest: bool) -> Plan:
    segment_count = offsets.size - 1
    padding = Reduction.from_direction(largest).get_identity(x.dtype)
    padding_bits = int.from_bytes(padding.tobytes(), "little", signed=True)
    params = TopkParams(segment_count, k, largest, padding_bits, x.strides[0])
    block = kernels.choose_block_select(x.dtype, params, x.size, x.size)
    if block is None:
        return plan_segment_large_k(x, segment_count, k, padding_bits, largest=largest)

    lane_count = _set_length_classes(params, x.size // segment_count)
    workspace = Workspace()
    list_launches = _plan_work_lists(params, block, x.size, workspace)
    launches = [kernels.plan_short_rows(x.dtype, params, lane_count, segment_count), *list_launches]
    return plan_launches(launches, (segment_count, k), x.dtype, workspace, COUNTERS_BYTES)


def _set_length_classes(params: TopkParams, mean_length: int) -> int:
    """Set the longest short and medium segments, and return the lanes per short segment."""
    if params.k <= kernels.MAX_THREAD_K:
        length = min(mean_length, tuning.MAX_SHORT_ROW_LENGTH)
        lanes = min(round_up_to_power_of_two(length // tuning.TARGET_ITEMS_PER_LANE), WARP_SIZE)
        params.max_short_length = lanes * tuning.MAX_SEGMENT_ITEMS_PER_LANE
        params.max_medium_length = max(tuning.MAX_SHORT_ROW_LENGTH, params.max_short_length)
    else:
        length = min(mean_length, kernels.get_max_register_sort_length(params.k))
        lanes = kernels.count_sorting_lanes(length)
        params.max_short_length = lanes * kernels.MAX_THREAD_K
        params.max_medium_length = max(lanes, tuning.DEFAULT_MEDIUM_LANES) * kernels.MAX_THREAD_K
    return lanes


def _plan_work_lists(
    params: TopkParams, block: kernels.BlockSelect, item_count: int, workspace: Workspace
) -> list[Launch]:
    """Reserve the work lists, and return the launches that process them."""

    def count_max_segments(min_length: int) -> int:
        return min(item_count // min_length, params.row_count)

    summaries.set_summary_sizes(params, block, item_count)
    params.min_summarized_length = max(params.min_summarized_length, params.max_medium_length + 1)
    has_medium = params.max_medium_length > params.max_short_length
    medium_count = count_max_segments(params.max_short_length + 1) if has_medium else 0
    long_count = count_max_segments(params.max_medium_length + 1)
    workspace.reserve(COUNTERS_BYTES)
    params.medium_list_offset = workspace.reserve(medium_count * LIST_ENTRY_BYTES)
    params.long_list_offset = workspace.reserve(long_count * LIST_ENTRY_BYTES)

    dtype = block.dtype
    launches = []
    if summarized_count := count_max_segments(params.min_summarized_length):
        tile_count = (item_count >> params.log2_tile_size) + 2 * summarized_count
        params.tile_rows_offset = workspace.reserve(tile_count * LIST_ENTRY_BYTES)
        launches.append(
            summaries.plan_row_summary(dtype, params, tile_count, workspace, is_listed=True)
        )
    if long_count:
        launches.append(kernels.plan_long_rows(params, block, long_count, LONG_SEGMENTS))
    if medium_count:
        lanes = tuning.DEFAULT_MEDIUM_LANES
        launches.append(
            kernels.plan_short_rows(dtype, params, lanes, medium_count, MEDIUM_SEGMENTS)
        )
    return launches
