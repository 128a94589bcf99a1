"""Planners for sums, means and extrema over any axes, with their indices and their gradient.

Each reduction tries three plans in order: one for a broadcast operand, a direct NumPy call, and
tiles. If the tiling splits the reduced axes, a second pass reduces the partial result of
each split.
"""

import functools
import math

import numpy as np

from cuops.core.arrays import collapse_broadcast
from cuops.core.dtypes import DType, bool_, int64, widen_dtype
from cuops.core.primitive import register_planner
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Layout, Plan, get_reduced_shape, split_shape
from cuops.cpu import tuning
from cuops.cpu.keys import apply_mask, find_ties, is_half, widen_half
from cuops.cpu.reduce.direct import plan_direct_arg_reduce, plan_direct_extrema, plan_direct_sum
from cuops.cpu.reduce.tiled import (
    UFUNCS,
    arg_reduce_tile,
    find_extrema,
    gather_tile,
    get_accumulator_dtype,
    sum_tile,
)
from cuops.cpu.threads import ignore_float_errors
from cuops.cpu.tiling import AxisTiling, fill_by_tiles, map_by_tiles
from cuops.ops.reduce.arg_reduce import ARG_REDUCE
from cuops.ops.reduce.values import AMINMAX, EXTREMUM_GRAD, REDUCE_EXTREMUM, REDUCE_SUM


@register_planner(REDUCE_SUM, "cpu")
@register_planner(REDUCE_EXTREMUM, "cpu")
def plan_reduce(
    x: Layout, reduction: Reduction, axes: tuple[int, ...], keepdim: bool, dtype: DType
) -> Plan:
    if Reduction(reduction).is_extremum:
        return _plan_extrema(x, axes, keepdim, UFUNCS[reduction])
    divisor = math.prod(x.shape[k] for k in axes) if reduction == Reduction.MEAN else 1
    wide_dtype = get_accumulator_dtype(dtype)
    shape = get_reduced_shape(x.shape, axes, keepdim)
    if collapsed := _collapse_layout(x):
        reduce_collapsed = plan_reduce(collapsed, reduction, axes, keepdim, wide_dtype)
        repeat_count = math.prod(x.shape[k] for k in axes if not x.strides[k])

        def compute_sums(a: Array) -> tuple[Array]:
            (sums,) = reduce_collapsed(a)
            if reduction == Reduction.SUM:
                # By components, since a complex product would turn an infinity into NaN.
                sums.reshape(-1).view(sums.real.dtype)[...] *= repeat_count
            return (sums,)

        return _plan_broadcast(compute_sums, shape, dtype)
    if plan := plan_direct_sum(x, axes, keepdim, dtype, divisor):
        return plan
    tiling = AxisTiling(
        x,
        axes,
        is_ordered=False,
        min_row_length=tuning.MIN_UNTRANSPOSED_SUM_LENGTH,
        min_inner_size=tuning.MIN_UNTRANSPOSED_SUM_LENGTH,
        is_streaming=not is_half(x.dtype),
        allows_strides=not is_half(x.dtype),
    )

    def finalize_sums(sums: Array) -> Array:
        return sums if divisor == 1 else sums / divisor

    @ignore_float_errors
    def run_plan(a: Array) -> tuple[Array]:
        if len(tiling.split_starts) == 1:
            (result,) = tiling.map_tiles(
                lambda tile: [finalize_sums(sum_tile(tile, dtype))], a, dtype
            )
        else:
            (partials,) = tiling.map_tiles(lambda tile: [sum_tile(tile, dtype)], a, wide_dtype)
            sums = sum_tile(_view_as_tile(partials, axes), wide_dtype)
            result = finalize_sums(sums).astype(dtype, copy=False)
        return (result.reshape(shape),)

    return run_plan


@register_planner(AMINMAX, "cpu")
def plan_aminmax(x: Layout, axes: tuple[int, ...], keepdim: bool) -> Plan:
    return _plan_extrema(x, axes, keepdim, np.minimum, np.maximum)


def _plan_extrema(x: Layout, axes: tuple[int, ...], keepdim: bool, *ufuncs: np.ufunc) -> Plan:
    shape = get_reduced_shape(x.shape, axes, keepdim)
    dtypes = [x.dtype] * len(ufuncs)
    if collapsed := _collapse_layout(x):
        return _plan_broadcast(_plan_extrema(collapsed, axes, keepdim, *ufuncs), shape, *dtypes)
    if plan := plan_direct_extrema(x, axes, keepdim, *ufuncs):
        return plan
    tiling = AxisTiling(x, axes, is_ordered=False, is_streaming=True)

    @ignore_float_errors
    def run_plan(a: Array) -> tuple[Array, ...]:
        results = tiling.map_tiles(lambda tile: find_extrema(tile, *ufuncs), a, *dtypes)
        if len(tiling.split_starts) > 1:
            results = [
                find_extrema(_view_as_tile(partials, axes), ufunc)[0]
                for partials, ufunc in zip(results, ufuncs, strict=True)
            ]
        return tuple([result.reshape(shape) for result in results])

    return run_plan


@register_planner(ARG_REDUCE, "cpu")
def plan_arg_reduce(
    x: Layout, largest: bool, axes: tuple[int, ...], keepdim: bool, with_values: bool
) -> Plan:
    shape = get_reduced_shape(x.shape, axes, keepdim)
    if collapsed := _collapse_layout(x):
        reduce_collapsed = plan_arg_reduce(collapsed, largest, axes, keepdim, with_values)

        def find_collapsed_indices(a: Array) -> tuple[Array, ...]:
            *values, index = reduce_collapsed(a)
            if len(axes) > 1:  # all axes, so the index is flat, and must count the repeats too
                index = np.ravel_multi_index(np.unravel_index(index, a.shape), x.shape)
            return (*values, index)

        return _plan_broadcast(
            find_collapsed_indices, shape, *([x.dtype] if with_values else []), int64
        )
    if plan := plan_direct_arg_reduce(x, largest, axes, keepdim, with_values):
        return plan
    has_long_columns = len(axes) == 1 and x.shape[axes[0]] >= 2 * tuning.TARGET_COLUMN_CHUNKS
    tiling = AxisTiling(
        x,
        axes,
        min_row_length=tuning.MIN_UNTRANSPOSED_ARG_BYTES // x.dtype.itemsize,
        is_streaming=x.strides[axes[-1]] == 1 or has_long_columns,
    )
    is_split = len(tiling.split_starts) > 1
    needs_values = with_values or is_split  # the second pass compares the values of the splits
    dtypes = (x.dtype, int64) if needs_values else (int64,)

    def reduce_tile(tile: Array) -> tuple[Array, ...]:
        index = arg_reduce_tile(tile, largest)
        return (gather_tile(tile, index), index) if needs_values else (index,)

    @ignore_float_errors
    def run_plan(a: Array) -> tuple[Array, ...]:
        results = tiling.map_tiles(reduce_tile, a, *dtypes)
        if is_split:
            values, index = (_view_as_tile(partials, axes) for partials in results)
            values, split_index = reduce_tile(values)
            index = gather_tile(index, split_index) + tiling.split_starts[split_index]
            results = [values, index] if with_values else [index]
        return tuple([result.reshape(shape) for result in results])

    return run_plan


@register_planner(EXTREMUM_GRAD, "cpu")
def plan_extremum_grad(
    x: Layout,
    extremum: Layout,
    grad: Layout,
    second_extremum: Layout | None,
    second_grad: Layout | None,
    axes: tuple[int, ...],
) -> Plan:
    """The second extremum and its gradient are present for `aminmax`, which has two results."""

    # Planned on first use, so that an oversized result fails in its allocation and not in tiling.
    @functools.cache
    def plan_tie_count() -> Plan:
        dtype = np.min_scalar_type(math.prod(x.shape[k] for k in axes))
        return plan_reduce(Layout.from_shape(x.shape, bool_), Reduction.SUM, axes, True, dtype)

    def divide_among_ties(a: Array, extremum: Array, grad: Array) -> tuple[Array, Array]:
        """The gradient of each tied element, and the mask of those elements."""
        is_tied = map_by_tiles(find_ties, x.shape, bool_, a, extremum)
        (counts,) = plan_tie_count()(is_tied)
        return fill_by_tiles(divide_by_counts, np.empty(grad.shape, x.dtype), grad, counts), is_tied

    def store_grad(out: Array, tie_grad: Array, is_tied: Array) -> None:
        apply_mask(tie_grad, is_tied, out)

    def add_grad(out: Array, tie_grad: Array, is_tied: Array) -> None:
        if is_half(x.dtype):  # half additions are slow, so untied elements are skipped
            np.add(out, tie_grad, out=out, where=is_tied)
        else:
            out += apply_mask(tie_grad, is_tied)

    def run_plan(a: Array, extremum: Array, grad: Array, *second_pair: Array) -> tuple[Array]:
        out = np.empty(x.shape, x.dtype)
        fill_by_tiles(store_grad, out, *divide_among_ties(a, extremum, grad))
        if second_extremum is not None:
            fill_by_tiles(add_grad, out, *divide_among_ties(a, *second_pair))
        return (out,)

    return run_plan


def divide_by_counts(out: Array, grad: Array, counts: Array) -> None:
    np.divide(widen_half(grad), counts, out=out, dtype=widen_dtype(out.dtype), casting="unsafe")


def _view_as_tile(partials: Array, axes: tuple[int, ...]) -> Array:
    """The per-split results of `AxisTiling.map_tiles`, reshaped to (outer, splits, inner)."""
    return partials.reshape(split_shape(partials.shape, axes[0]))


def _collapse_layout(x: Layout) -> Layout | None:
    """A large `x` with each broadcast axis collapsed to one element, or None if it has none.

    Tiling the broadcast shape instead would take time and memory in proportion to its size.
    """
    shape = tuple(n if stride else 1 for n, stride in zip(x.shape, x.strides, strict=True))
    return x._replace(shape=shape) if shape != x.shape and x.size > tuning.TILE_ELEMENTS else None


def _plan_broadcast(plan: Plan, shape: tuple[int, ...], *dtypes: DType) -> Plan:
    """Run `plan` on the collapsed operand, and expand its results to `shape` and `dtypes`."""

    @ignore_float_errors
    def run_plan(x: Array) -> tuple[Array, ...]:
        return tuple(
            np.broadcast_to(result, shape).astype(dtype, "C")
            for result, dtype in zip(plan(collapse_broadcast(x)), dtypes, strict=True)
        )

    return run_plan
