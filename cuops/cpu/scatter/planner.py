"""The choice of a scatter algorithm, and the algorithms that are built on other kernels."""

import math
from typing import Any

import numpy as np

from cuops.core.dtypes import (
    DType,
    bool_,
    float32,
    get_sum_dtype,
    get_unsigned_dtype,
    int64,
    is_complex,
    is_float,
    widen_dtype,
)
from cuops.core.integer_math import round_up_to_power_of_two
from cuops.core.primitive import register_planner
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Layout, Plan
from cuops.cpu import tuning
from cuops.cpu.gather import flatten_indices, is_index_select, make_full_tile, resolve_indices
from cuops.cpu.keys import find_max, view_bits, widen_half
from cuops.cpu.reduce.tiled import UFUNCS, get_accumulator_dtype
from cuops.cpu.scatter.direct import (
    ScatterProblem,
    divide_by_counts,
    plan_direct,
    plan_in_place,
    plan_small,
)
from cuops.cpu.segment.batches import Batch, process_batches
from cuops.cpu.segment.reduce import reshape_per_row
from cuops.cpu.sort.packed_keys import argsort_rows
from cuops.cpu.tiling import copy_as_dtype, is_small, split_range
from cuops.ops.scatter.in_place import SCATTER_IN_PLACE, plan_compacted_scatter
from cuops.ops.scatter.primitives import DETERMINISTIC_SCATTER, SCATTER, plan_complex_scatter


@register_planner(SCATTER, "cpu")
@register_planner(DETERMINISTIC_SCATTER, "cpu")
def plan_scatter(
    x: Layout,
    index: Layout,
    src: Layout,
    axis: int,
    reduction: Reduction,
    include_self: bool,
    check: bool,
) -> Plan:
    if is_complex(x.dtype):
        return plan_complex_scatter(SCATTER, (axis, reduction, include_self, check))
    return _choose_plan(ScatterProblem(x, index, axis, Reduction(reduction), include_self, check))


@register_planner(SCATTER_IN_PLACE, "cpu")
def plan_scatter_in_place(x: Layout, index: Layout, src: Layout, *params: Any) -> Plan:
    problem = ScatterProblem(x, index, *params[:-1])
    compacted_plan = plan_compacted_scatter(np, x, index, *params)
    dtype = _choose_accumulator_dtype(x.dtype, problem.reduction, index.shape[problem.axis])
    is_direct = dtype == x.dtype != bool_ and problem.reduction is not Reduction.MEAN
    if is_direct and (x.ndim == 1 or is_small(index)):
        return plan_in_place(problem, compacted_plan)
    return compacted_plan


def _choose_plan(problem: ScatterProblem) -> Plan:
    x, index, axis, reduction, *_ = problem
    if x.dtype == bool_:
        return _plan_bool(problem)
    dtype = _choose_accumulator_dtype(x.dtype, reduction, index.shape[axis])
    is_in_place = dtype == x.dtype and reduction is not Reduction.MEAN
    if is_in_place and is_small(index):
        return plan_small(problem)
    # Widening every target wastes time and memory if few of them have items.
    sparse_ratio = tuning.MIN_SPARSE_TARGET_RATIO if x.dtype.itemsize >= 4 else 2
    is_sparse = not is_in_place and x.size > max(tuning.TILE_ELEMENTS, sparse_ratio * index.size)
    # Sorting by row would materialize an index that is broadcast along `axis`.
    is_vector_stored = index.strides[axis] != 0 or index.shape[axis] == 1
    has_rows = (
        is_vector_stored and math.prod(x.shape[:axis]) == 1 and is_index_select(x, index, axis)
    )
    row_size = x.size // x.shape[axis]
    has_wide_rows = has_rows and row_size * min(x.dtype.itemsize, 4) >= 4 * tuning.MIN_BATCHED_WIDTH
    if is_sparse or (has_wide_rows and index.size >= tuning.MIN_SORTED_SCATTER_ELEMENTS):
        plan = _plan_sorted(problem, has_rows=has_rows)
    elif has_rows and x.ndim == 2 and row_size > 1 and index.shape[0] >= tuning.MIN_COLUMNWISE_ROWS:
        plan = _plan_columnwise(problem)
    else:
        plan = plan_direct(problem, dtype)
    # In a long vector, finding that no target needs float64 costs less than widening them all.
    is_long_vector = x.ndim == 1 and x.size > max(
        tuning.TILE_ELEMENTS, index.size // tuning.MIN_SPARSE_TARGET_RATIO
    )
    if not is_long_vector or is_in_place or x.dtype != float32 or reduction is not Reduction.SUM:
        return plan
    float32_plan = plan_direct(problem, float32)
    return lambda *arrays: (plan if _may_exceed_sum_depth(arrays[1]) else float32_plan)(*arrays)


def _choose_accumulator_dtype(dtype: DType, reduction: Reduction, length: int) -> DType:
    """The dtype in which `ufunc.at` can combine up to `length` items."""
    if not is_float(dtype):
        return get_sum_dtype(dtype) if reduction is Reduction.MEAN else dtype
    if reduction.is_extremum or (reduction.is_linear and length <= tuning.MAX_SUM_DEPTH):
        return widen_dtype(dtype)
    return get_accumulator_dtype(dtype)


def _may_exceed_sum_depth(indices: Array) -> bool:
    """Whether a target may have too many items for a float32 sum. Targets share counters."""
    counts = np.zeros(round_up_to_power_of_two(len(indices) * 4 // tuning.MAX_SUM_DEPTH), int64)
    for chunk in split_range(len(indices), tuning.TILE_ELEMENTS):
        np.add.at(counts, indices[chunk].astype(int64, copy=False) & len(counts) - 1, 1)
    return find_max(counts) > tuning.MAX_SUM_DEPTH


def _plan_bool(problem: ScatterProblem) -> Plan:
    """A maximum or minimum of bytes, since `ufunc.at` has no fast loop for bool.

    Both treat any nonzero byte as true. A mean rounds down, so like a product it is a minimum.
    """
    reduction = Reduction.from_direction(problem.reduction in (Reduction.SUM, Reduction.AMAX))
    x = problem.x._replace(dtype=get_unsigned_dtype(bool_))
    plan = _choose_plan(problem._replace(x=x, reduction=reduction))
    return lambda old_values, indices, items: (
        plan(view_bits(old_values), indices, view_bits(items))[0].view(bool_),
    )


def _plan_columnwise(problem: ScatterProblem) -> Plan:
    """Narrow rows, one column at a time, which avoids computing each element's flat target."""
    x, index = (Layout(a.shape[:1], a.dtype, a.strides[:1]) for a in problem[:2])
    scatter_column = _choose_plan(problem._replace(x=x, indices=index))

    def run_columnwise(old_values: Array, indices: Array, items: Array) -> tuple[Array]:
        result = np.empty(old_values.shape, x.dtype)
        for k in range(result.shape[1]):
            (result[:, k],) = scatter_column(old_values[:, k], indices[:, 0], items[:, k])
        return (result,)

    return run_columnwise


def _plan_sorted(problem: ScatterProblem, *, has_rows: bool) -> Plan:
    """A sort by target, then a segmented reduction: of rows if `has_rows`, or else of elements."""
    x, index, axis, reduction, include_self, check = problem
    index_key = tuple(0 if has_rows and k != axis else slice(None) for k in range(x.ndim))
    is_mean = reduction is Reduction.MEAN
    dtype = get_sum_dtype(x.dtype) if is_mean else x.dtype

    def run_sorted(old_values: Array, indices: Array, items: Array) -> tuple[Array]:
        result = copy_as_dtype(old_values, x.dtype)
        targets, is_valid = resolve_indices(indices[index_key], x.shape[axis], check=check)
        if has_rows:
            rows = result[(0,) * axis]
            items = items[(0,) * axis]
        else:
            rows = result.ravel()
            items = items.reshape(-1)
            targets = flatten_indices(x.shape, make_full_tile(index.shape), axis, targets).ravel()
        valid_count = None
        if is_valid is not None:
            valid_count = int(np.count_nonzero(is_valid))
            if not valid_count:
                return (result,)
            targets = np.where(is_valid.ravel(), targets, len(rows))  # dropped items sort last
        (order,) = argsort_rows(targets[None], descending=False, k=valid_count)
        targets = targets[order]
        offsets = np.flatnonzero(np.concatenate([[True], targets[1:] != targets[:-1], [True]]))

        def reduce_batch(batch: Batch, items: Array) -> None:
            batch_targets = targets[offsets[batch.segments]]
            totals = batch.reduce_items(reduction, batch.read_rows(items), dtype)
            if include_self:
                old_rows = rows.take(batch_targets, 0)
                totals = UFUNCS[reduction](widen_half(totals), widen_half(old_rows))
            if is_mean:
                counts = batch.lengths + 1 if include_self else batch.lengths
                divide_by_counts(totals, reshape_per_row(counts, totals))
            rows[batch_targets] = totals

        process_batches(reduce_batch, items, offsets, order)
        return (result,)

    return run_sorted
