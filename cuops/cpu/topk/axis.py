"""Top-k along an axis: a cheap threshold leaves few candidates, and only those are sorted."""

import math

import numpy as np

from cuops.core.distinct_rows import plan_distinct_rows
from cuops.core.dtypes import int64, is_float
from cuops.core.primitive import register_planner
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Layout, Plan, replace_extent, split_shape
from cuops.cpu import tuning
from cuops.cpu.keys import find_max, is_half, make_comparable, to_keys
from cuops.cpu.reduce.planner import plan_arg_reduce
from cuops.cpu.reduce.tiled import gather_tile, reduce_modulo, select_by_bits
from cuops.cpu.sort.axis import can_sort_directly, gather_rows, plan_direct_sort
from cuops.cpu.sort.packed_keys import argsort_rows, argsort_segments
from cuops.cpu.threads import ignore_float_errors
from cuops.cpu.tiling import AxisTiling, is_small
from cuops.ops.topk.axis import TOPK

# Costs fitted on the processor that `cuops.cpu.tuning` names.
SEARCH_CALL_NS = 2500
SEARCH_ROW_NS = 10
SEARCH_BYTES_PER_NS = 40
MAX_SEARCH_STARTUP_ELEMENTS = 25  # a row's first elements cost 1 ns more each
SCALAR_SEARCH_ELEMENT_NS = 4  # in rows too short for NumPy's vector loop
MAX_SCALAR_SEARCH_ELEMENTS = 16
FILTER_ROW_NS = 300
FILTER_RESULT_NS = 25
FILTER_ELEMENT_NS = 0.3
FILTER_BYTES_PER_NS = 25
SORT_ROW_NS = 25
SORT_ELEMENT_NS = 3


@register_planner(TOPK, "cpu")
def plan_topk(x: Layout, k: int, axis: int, largest: bool) -> Plan:
    if not is_small(x) and (
        plan := plan_distinct_rows(x, axis, k, lambda rows: plan_topk(rows, k, axis, largest))
    ):
        return plan
    if k == 1 and (largest or not is_float(x.dtype)):  # argmin would select a NaN, which sorts last
        return plan_arg_reduce(x, largest, (axis,), True, True)
    if is_small(x) or _prefers_direct_sort(x, x.shape[axis], k):
        return plan_direct_sort(x, axis, k, descending=largest)
    # A row's splits are long enough that their top k are a small fraction of them.
    depth = max(4 * k * tuning.MIN_SPLIT_LENGTH, tuning.TARGET_ROW_WIDTH)
    is_streaming = (
        _should_filter(x.shape[axis], 4 * k) and x.strides[axis] == 1 and x.dtype.itemsize > 1
    )
    tiling = AxisTiling(
        x,
        (axis,),
        result_length=k,
        needs_rows=True,
        min_split_length=depth,
        is_streaming=is_streaming,
    )
    split_count = len(tiling.split_starts)

    def select_tile(tile: Array) -> tuple[Array, Array]:
        indices = _select_indices(tile[..., 0], k, largest=largest)
        return gather_rows(tile[..., 0], indices), indices

    if split_count == 1:
        return ignore_float_errors(
            lambda a: tuple(tiling.map_tiles(select_tile, a, x.dtype, int64))
        )
    candidate_layout = Layout.from_shape(replace_extent(x.shape, axis, split_count * k), x.dtype)
    merge_splits = plan_topk(candidate_layout, k, axis, largest)

    def run_topk(array: Array) -> tuple[Array, Array]:
        # Equal candidates are in index order, so the merge is stable.
        candidates, indices = tiling.map_tiles(select_tile, array, x.dtype, int64)
        values, selected = merge_splits(candidates)
        indices = gather_tile(*(a.reshape(split_shape(a.shape, axis)) for a in (indices, selected)))
        return values, indices.reshape(selected.shape) + tiling.split_starts[selected // k]

    return run_topk


def _prefers_direct_sort(x: Layout, length: int, k: int) -> bool:
    """Whether one sort of all elements is faster than tiling and selecting."""
    if not can_sort_directly(x, length):
        return False
    # Selecting has a fixed cost of 30 us, in which a quarter as many 32-bit keys are sorted.
    if x.size * max(x.dtype.itemsize, 2) <= tuning.MAX_UNTILED_SORT_ELEMENTS:
        return True
    return not (
        _should_filter(length, k)
        or _prefers_searches(x.size // length, length, k, x.dtype.itemsize)
    )


def _select_indices(rows: Array, k: int, *, largest: bool) -> Array:
    """The first `k` indices of each row's stable argsort."""
    row_count, length = rows.shape
    should_filter = _should_filter(length, k)
    indices = None
    if is_half(rows.dtype) and should_filter and rows.size > 4 * tuning.MAX_DIRECT_CAST_ELEMENTS:
        indices = select_by_bits(
            rows, largest, lambda bits: _select_indices(bits, k, largest=True), gather_rows
        )
    if indices is None and _prefers_searches(row_count, length, k, rows.itemsize):
        indices = _select_by_searches(rows, k, largest=largest)
    if indices is not None:
        return indices
    if not should_filter:
        return argsort_rows(rows, largest, k)
    (candidates,) = _flag_candidates(rows, k, largest=largest).ravel().nonzero()
    if row_count == 1 or len(candidates) == row_count * k:  # every row has equally many
        candidates = candidates.reshape(row_count, -1)
        return gather_rows(candidates, argsort_rows(rows.take(candidates), largest, k)) % length
    row_starts = np.arange(0, (row_count + 1) * length, length)
    offsets = candidates.searchsorted(row_starts)
    order = argsort_segments(rows.take(candidates), offsets, descending=largest)
    return candidates[order[offsets[:-1, None] + np.arange(k)]] - row_starts[:-1, None]


def _should_filter(length: int, k: int) -> bool:
    return length >= max(tuning.MIN_FILTER_LENGTH, 4 * k)


def _prefers_searches(row_count: int, length: int, k: int, itemsize: int) -> bool:
    """Whether `k` searches are estimated to be faster than a filter or a sort."""
    row_bytes = length * itemsize
    search_ns = (
        SEARCH_ROW_NS + min(length, MAX_SEARCH_STARTUP_ELEMENTS) + row_bytes / SEARCH_BYTES_PER_NS
    )
    if row_bytes < tuning.MIN_UNTRANSPOSED_ARG_BYTES:
        search_ns += SCALAR_SEARCH_ELEMENT_NS * min(length, MAX_SCALAR_SEARCH_ELEMENTS)
    other_ns: float = SORT_ROW_NS + SORT_ELEMENT_NS * length
    if _should_filter(length, k):
        scan_ns = FILTER_ELEMENT_NS * length + row_bytes / FILTER_BYTES_PER_NS
        other_ns = FILTER_ROW_NS + FILTER_RESULT_NS * k + scan_ns
    total_search_ns = k * (SEARCH_CALL_NS + row_count * search_ns)
    return total_search_ns < 3 * tuning.TILING_OVERHEAD_NS + row_count * other_ns


def _select_by_searches(rows: Array, k: int, *, largest: bool) -> Array | None:
    """Find each row's extremum and mask it, `k` times. None if that cannot give the order."""
    keys = make_comparable(rows)
    keys = keys.copy() if keys is rows and k > 1 else np.ascontiguousarray(keys)
    find_extrema = keys.argmax if largest else keys.argmin
    identity = Reduction.from_direction(largest).get_identity(keys.dtype)
    flat_keys = keys.ravel()
    row_starts = np.arange(0, keys.size, keys.shape[1])
    indices = np.empty((len(rows), k), int64)
    for rank in range(k):
        offsets = find_extrema(1)
        indices[:, rank] = offsets
        offsets += row_starts
        if rank == 0 and not largest and math.isnan(find_max(flat_keys[offsets])):
            return None  # argmin stops at a NaN, which sorts last
        if rank < k - 1:
            flat_keys[offsets] = identity
    # An extremum that equals the identity may be a masked element.
    return None if k > 1 and np.count_nonzero(flat_keys[offsets] == identity) else indices


def _flag_candidates(rows: Array, k: int, *, largest: bool) -> Array:
    """Flags for a superset of each row's top `k`.

    A row is striped into groups. At least `k` elements reach the k-th of the groups' extrema.
    """
    row_count, length = rows.shape
    combine = np.maximum if largest else np.minimum
    exceeds = np.greater if largest else np.less
    reaches = np.greater_equal if largest else np.less_equal
    min_groups = min(length // 8, tuning.TARGET_ROW_WIDTH)
    group_count = min(length, max(tuning.FILTER_GROUPS_PER_RESULT * k, min_groups))

    def reduce_groups() -> Array:
        if keys.size <= 16 * tuning.MAX_DIRECT_ELEMENTS:  # each element can be its own group
            return keys.copy()
        return reduce_modulo(combine, keys[..., None], group_count)[..., 0]

    keys = make_comparable(rows)
    extrema = reduce_groups()
    if extrema.dtype.kind == "f" and math.isnan(find_max(extrema)):
        keys = to_keys(rows)
        extrema = reduce_groups()
    if extrema.itemsize < 4:  # NumPy's vectorized partition needs 32 bits
        extrema = extrema.astype(np.int32)
    rank = extrema.shape[1] - k if largest else k - 1
    extrema.partition(rank)
    threshold = extrema[:, rank, None].astype(keys.dtype)
    flags = reaches(keys, threshold, order="C")
    if np.count_nonzero(flags) > row_count * 2 * k:  # many tie with the threshold
        _clear_excess_flags(flags, k)
        flags |= exceeds(keys, threshold)
    return flags


def _clear_excess_flags(flags: Array, k: int) -> None:
    """Clear the flags in each row after the window of columns that holds its first `k`."""
    start = 0
    missing_counts = np.full((len(flags), 1), k)
    while (needs_more := missing_counts > 0).any() and start < flags.shape[1]:
        window = flags[:, start : start + max(k, min(start, flags.shape[1] // 16))]
        window &= needs_more
        missing_counts -= window.sum(1, keepdims=True)
        start += window.shape[1]
    flags[:, start:] = False
