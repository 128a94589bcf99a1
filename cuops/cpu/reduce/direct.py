"""Reductions for which one NumPy call is faster than tiling.

NumPy's implementations of a reduction differ in the axis of their inner loop and in the cost of
starting that loop. Each planner takes the one with the least estimated overhead, or returns None
if tiling has less.
"""

import math
import string
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cuops.core.dtypes import DType, is_complex, is_inexact, widen_dtype
from cuops.core.spec import Array, Layout, Plan, get_reduced_shape
from cuops.cpu import tuning
from cuops.cpu.keys import is_half, widen_half
from cuops.cpu.reduce.tiled import find_narrow_sum_dtype, get_accumulator_dtype
from cuops.cpu.threads import ignore_float_errors
from cuops.cpu.tiling import is_small

type _Implementation = tuple[float, Callable[..., Array]]  # the overhead in ns, and the call
_WHOLE_AXIS = np.zeros(1, np.intp)  # the `reduceat` indices that make one segment
_MIN_PAIRWISE_LENGTH = 8192  # `reduce` sums at least this much of a row pairwise


class _InnerLoop(NamedTuple):
    """The inner loop of a call that iterates in memory order, as `reduce` and `einsum` do."""

    start_count: int
    is_strided: bool
    is_axis_slice: bool  # whether it covers exactly the items of one output
    covers_inner_axes: bool = True  # false if a gap ends it, so that a tile would be a copy


def plan_direct_sum(
    x: Layout, axes: tuple[int, ...], keepdim: bool, dtype: DType, divisor: int
) -> Plan | None:
    has_half = is_half(x.dtype)
    max_size = tuning.TILE_ELEMENTS if has_half else tuning.MAX_UNTILED_BYTES // x.dtype.itemsize
    if x.size > max_size or x.ndim > 32 or not (compute_sums := _choose_sum(x, axes, dtype)):
        return None
    shape = get_reduced_shape(x.shape, axes, keepdim)

    @ignore_float_errors
    def run_plan(a: Array) -> tuple[Array]:
        sums = compute_sums(widen_half(a) if has_half else a)
        return (np.asarray(sums if divisor == 1 else sums / divisor, dtype, "C").reshape(shape),)

    return run_plan


def _choose_sum(x: Layout, axes: tuple[int, ...], dtype: DType) -> Callable[..., Array] | None:
    loop = _find_inner_loop(x, axes)
    length = math.prod(x.shape[k] for k in axes)
    wide_dtype = get_accumulator_dtype(dtype)
    # Single precision suffices for pairwise sums and for a bounded number of sequential additions.
    narrow_dtype = wide_dtype if is_small(x) else widen_dtype(dtype)
    if (integer_dtype := find_narrow_sum_dtype(x.dtype, length)) is not None:
        narrow_dtype = wide_dtype = integer_dtype

    def estimate_cast_ns(sum_dtype: DType) -> float:
        return 0 if sum_dtype == widen_dtype(x.dtype) else tuning.SCALAR_NS

    max_length = tuning.MAX_SUM_DEPTH * (_MIN_PAIRWISE_LENGTH if loop.is_axis_slice else 1)
    reduce_dtype = narrow_dtype if length <= max_length else wide_dtype
    element_ns = estimate_cast_ns(reduce_dtype) * (2 if loop.is_strided else 1)
    if loop.is_strided or (loop.is_axis_slice and is_inexact(dtype)):
        element_ns += tuning.SCALAR_NS  # neither strided nor pairwise sums are vectorized
    overhead_ns = loop.start_count * tuning.LOOP_NS + x.size * element_ns
    candidates = [(overhead_ns, lambda a: np.add.reduce(a, axes, reduce_dtype))]

    if not is_complex(dtype):
        is_row = loop.is_axis_slice and not loop.is_strided
        max_length = tuning.MAX_EINSUM_LENGTH if is_row else tuning.MAX_SUM_DEPTH
        einsum_dtype = narrow_dtype if length <= max_length else wide_dtype
        letters = string.ascii_letters[: x.ndim]
        subscripts = f"{letters}->{''.join(c for k, c in enumerate(letters) if k not in axes)}"
        element_ns = estimate_cast_ns(einsum_dtype)
        if loop.is_strided:
            element_ns += tuning.STRIDED_EINSUM_NS
        overhead_ns = (
            tuning.EINSUM_CALL_NS + loop.start_count * tuning.EINSUM_LOOP_NS + x.size * element_ns
        )
        candidates.append(
            (overhead_ns, lambda a: np.einsum(subscripts, a, dtype=einsum_dtype, casting="unsafe"))
        )

    cast_ns = estimate_cast_ns(narrow_dtype)
    if _can_use_reduceat(x, axes, loop):
        overhead_ns = x.size // length * tuning.LOOP_NS + x.size * (
            cast_ns + tuning.REDUCEAT_SUM_NS
        )
        candidates.append(
            (overhead_ns, lambda a: np.add.reduceat(a, _WHOLE_AXIS, axes[0], narrow_dtype))
        )
    return _choose_fastest(x, candidates, cast_ns + (tuning.TILE_COPY_NS if loop.is_strided else 0))


def plan_direct_extrema(
    x: Layout, axes: tuple[int, ...], keepdim: bool, *ufuncs: np.ufunc
) -> Plan | None:
    dtype = x.dtype
    has_half = is_half(dtype)
    max_size = tuning.MAX_UNTILED_BYTES // dtype.itemsize
    if x.size > (tuning.MAX_DIRECT_CAST_ELEMENTS if has_half else max_size):
        return None
    shape = get_reduced_shape(x.shape, axes, keepdim)
    loop = _find_inner_loop(x, axes)

    overhead_ns = tuning.EXTREMUM_CALL_NS + loop.start_count * tuning.EXTREMUM_LOOP_NS
    if loop.is_strided:
        overhead_ns += x.size * (
            tuning.STRIDED_ROW_NS if loop.is_axis_slice else tuning.STRIDED_COLUMN_NS
        )
    reduce_axes = ufuncs[0].reduce
    candidates: list[_Implementation] = [(overhead_ns, lambda a: [reduce_axes(a, axes, out=...)])]
    has_both = len(ufuncs) == 2
    if has_both:  # overheads are per extremum, and `minmax` finds two in one pass
        candidates = [(overhead_ns / 2, lambda a: np.minmax(a, axes))]
    if _can_use_reduceat(x, axes, loop) and not (has_both and loop.is_axis_slice):
        overhead_ns = math.prod(shape) * tuning.LOOP_NS
        if loop.is_strided or not loop.is_axis_slice:
            overhead_ns += x.size * tuning.STRIDED_REDUCEAT_NS
        candidates.append(
            (overhead_ns, lambda a: [ufunc.reduceat(a, _WHOLE_AXIS, axes[0]) for ufunc in ufuncs])
        )
    copies_tiles = (
        has_half
        or loop.is_strided
        or x.size < loop.start_count * tuning.MIN_UNTRANSPOSED_LENGTH
        or not loop.covers_inner_axes
    )
    copy_ns = tuning.TILE_COPY_NS / len(ufuncs) if copies_tiles else 0
    if not (find_extrema := _choose_fastest(x, candidates, copy_ns)):
        return None

    def run_plan(a: Array) -> tuple[Array, ...]:
        results = find_extrema(widen_half(a) if has_half else a)
        return tuple([np.asarray(result, dtype, "C").reshape(shape) for result in results])

    return ignore_float_errors(run_plan) if has_half else run_plan


def plan_direct_arg_reduce(
    x: Layout, largest: bool, axes: tuple[int, ...], keepdim: bool, with_values: bool
) -> Plan | None:
    """`argmax` or `argmin` of contiguous rows, after a transposing copy if necessary."""
    shape = get_reduced_shape(x.shape, axes, keepdim)
    has_half = is_half(x.dtype)
    has_rows = x.is_contiguous and axes[0] == x.ndim - len(axes)
    if has_half:
        max_size = 2 * tuning.MAX_DIRECT_CAST_ELEMENTS
    elif has_rows:
        max_size = tuning.MAX_UNTILED_BYTES // x.dtype.itemsize
    else:
        max_size = tuning.TILE_ELEMENTS // 2
    if x.size > max_size or math.prod(shape) > 2 * tuning.MAX_DIRECT_ELEMENTS:
        return None
    order = (*(k for k in range(x.ndim) if k not in axes), *axes)
    find_index = np.ndarray.argmax if largest else np.ndarray.argmin
    length = x.size // math.prod(shape)
    row_starts = np.arange(0, x.size, length).reshape(shape)
    rows_shape = (*shape, length)

    def run_plan(a: Array) -> tuple[Array, ...]:
        a = (a if has_rows else np.ascontiguousarray(a.transpose(order))).reshape(rows_shape)
        index = np.asarray(find_index(widen_half(a) if has_half else a, -1))
        if not with_values:
            return (index,)
        return np.asarray(a.take(row_starts + index if shape else index)), index

    return ignore_float_errors(run_plan) if has_half else run_plan


def _can_use_reduceat(x: Layout, axes: tuple[int, ...], loop: _InnerLoop) -> bool:
    """`reduceat` reads one axis slice at a time, so interleaved slices must fit in the cache."""
    return len(axes) == 1 and (loop.is_axis_slice or x.size <= tuning.TILE_ELEMENTS)


def _choose_fastest(
    x: Layout, candidates: list[_Implementation], tiled_element_ns: float
) -> Callable[..., Array] | None:
    """None if tiling, which adds `tiled_element_ns` per element, beats every candidate."""
    overhead_ns, function = min(candidates, key=lambda candidate: candidate[0])
    tiled_element_ns += tuning.EXTREMUM_LOOP_NS / tuning.TARGET_ROW_WIDTH
    tiled_ns = tuning.TILING_OVERHEAD_NS + x.size * tiled_element_ns
    return function if is_small(x) or overhead_ns <= tiled_ns else None


def _find_inner_loop(x: Layout, axes: tuple[int, ...]) -> _InnerLoop:
    strides = sorted((abs(x.strides[k]), k) for k in range(x.ndim) if x.shape[k] > 1)
    if len({0, *(stride for stride, _ in strides)}) <= len(strides) or not strides:
        # With a zero or repeated stride, NumPy's order is unspecified.
        return _InnerLoop(x.size, is_strided=True, is_axis_slice=False)
    inner_axis = strides[0][1]
    length = 1
    has_gap = False
    for _, k in strides:
        if (k in axes) != (inner_axis in axes):
            break
        if has_gap := x.strides[k] != x.strides[inner_axis] * length:
            break
        length *= x.shape[k]
    is_axis_slice = inner_axis in axes and length == math.prod(x.shape[k] for k in axes)
    return _InnerLoop(x.size // length, x.strides[inner_axis] != 1, is_axis_slice, not has_gap)
