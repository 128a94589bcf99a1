"""Rules for reductions and top-k: each chunk is reduced, and the results merge in a tree."""

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cuops.core import dtypes
from cuops.core.arrays import get_array_module
from cuops.core.dispatch import apply
from cuops.core.dtypes import DType
from cuops.core.primitive import Primitive
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Shape, Spec, replace_extent
from cuops.interop.dask.chunks import map_chunks, split_results, with_axes
from cuops.interop.dask.tree import Partial, map_with_origin, merge_partials
from cuops.ops.cast import astype
from cuops.ops.elementwise.arithmetic import add, divide, multiply
from cuops.ops.elementwise.min_max import maximum, minimum
from cuops.ops.gather import gather
from cuops.ops.reduce.arg_reduce import ARG_REDUCE, arg_reduce
from cuops.ops.reduce.values import sum as sum_axes
from cuops.ops.shape import concat, reshape
from cuops.ops.sort.axis import sort_axis
from cuops.ops.topk.axis import topk

type Axes = tuple[int, ...]

BINARY_OPS: dict[Reduction, Callable[[Array, Array], Array]] = {
    Reduction.SUM: add,
    Reduction.MEAN: add,
    Reduction.PROD: multiply,
    Reduction.AMIN: minimum,
    Reduction.AMAX: maximum,
}


def reduce_sum(
    primitive: Primitive,
    specs: Sequence[Spec],
    x: Array,
    reduction: Reduction,
    axes: Axes,
    keepdim: bool,
    dtype: DType,
) -> list[Array]:
    is_mean = reduction is Reduction.MEAN
    may_overflow = is_mean and dtypes.is_integer(x.dtype) and x.dtype.itemsize == 8
    is_float = dtypes.is_float(x.dtype) or may_overflow
    sum_dtype = dtypes.float64 if is_float else dtypes.get_sum_dtype(x.dtype)
    partials = map_chunks(partial(_sum_chunk, axes, sum_dtype), x.chunks, with_axes(x))
    merged = merge_partials(partial(merge_fields, [Reduction.SUM]), partials, axes)
    (result,) = _split_reduced(merged, [sum_dtype], specs[0].shape)
    if is_mean:
        result = divide(result, math.prod(x.shape[k] for k in axes))
    return [astype(result, dtype)]


def reduce_extremum(
    primitive: Primitive,
    specs: Sequence[Spec],
    x: Array,
    reduction: Reduction,
    axes: Axes,
    keepdim: bool,
    dtype: DType,
) -> list[Array]:
    reduce_chunk = partial(_reduce_chunk, primitive, (reduction, axes, True, dtype))
    partials = map_chunks(reduce_chunk, x.chunks, with_axes(x))
    merged = merge_partials(partial(merge_fields, [reduction]), partials, axes)
    return _split_reduced(merged, [dtype], specs[0].shape)


def reduce_min_and_max(
    primitive: Primitive, specs: Sequence[Spec], x: Array, axes: Axes, keepdim: bool
) -> list[Array]:
    partials = map_chunks(partial(_reduce_chunk, primitive, (axes, True)), x.chunks, with_axes(x))
    merged = merge_partials(partial(merge_fields, [Reduction.AMIN, Reduction.AMAX]), partials, axes)
    return _split_reduced(merged, [x.dtype, x.dtype], specs[0].shape)


def reduce_with_index(
    primitive: Primitive,
    specs: Sequence[Spec],
    x: Array,
    largest: bool,
    axes: Axes,
    keepdim: bool,
    with_values: bool,
) -> list[Array]:
    partials = map_with_origin(partial(_arg_reduce_chunk, largest, axes, x.shape), x)
    merged = merge_partials(partial(_merge_extrema, largest), partials, axes)
    values, indices = _split_reduced(merged, [x.dtype, dtypes.int64], specs[0].shape)
    return [values, indices] if with_values else [indices]


def reduce_topk(
    primitive: Primitive, specs: Sequence[Spec], x: Array, k: int, axis: int, largest: bool
) -> list[Array]:
    partials = map_with_origin(partial(_select_chunk_topk, k, axis, largest), x)
    merged = merge_partials(partial(_merge_topk, k, axis, largest), partials, (axis,))
    return split_results(merged, [x.dtype, dtypes.int64], replace_extent(x.chunks, axis, (k,)))


def merge_fields(reductions: Sequence[Reduction], *fields: Sequence[Array]) -> Partial:
    """Reduce the arrays of each field elementwise."""
    return tuple(
        functools.reduce(BINARY_OPS[reduction], arrays)
        for reduction, arrays in zip(reductions, fields, strict=True)
    )


def _split_reduced(merged: Array, result_dtypes: Sequence[DType], shape: Shape) -> list[Array]:
    return [reshape(result, shape) for result in split_results(merged, result_dtypes)]


def _reduce_chunk(primitive: Primitive, params: tuple[Any, ...], x: Array) -> Partial:
    return apply(primitive, (x,), params)


def _sum_chunk(axes: Axes, dtype: DType, x: Array) -> Partial:
    return (sum_axes(x, axes, dtype, keepdim=True),)


def _arg_reduce_chunk(
    largest: bool, axes: Axes, shape: Shape, origin: Sequence[int], x: Array
) -> Partial:
    values, local_indices = apply(ARG_REDUCE, (x,), (largest, axes, True, True))
    indices = get_array_module(values).zeros_like(local_indices)
    stride = 1
    for axis in reversed(axes):
        indices += (local_indices % x.shape[axis] + origin[axis]) * stride
        local_indices = local_indices // x.shape[axis]
        stride *= shape[axis]
    return values, indices


def _merge_extrema(largest: bool, values: Sequence[Array], indices: Sequence[Array]) -> Partial:
    stack = get_array_module(values[0]).stack
    # Adjacent chunks of a grid are not in the order of their flat indices.
    sorted_indices, order = sort_axis(stack(indices), 0)
    candidates = gather(stack(values), order, 0)
    extrema, selected = arg_reduce(candidates, 0, keepdim=True, largest=largest)
    return extrema[0, ...], gather(sorted_indices, selected, 0)[0, ...]


def _select_chunk_topk(
    k: int, axis: int, largest: bool, origin: Sequence[int], x: Array
) -> Partial:
    values, indices = topk(x, min(k, x.shape[axis]), axis, largest)
    return values, indices + origin[axis]


def _merge_topk(
    k: int, axis: int, largest: bool, values: Sequence[Array], indices: Sequence[Array]
) -> Partial:
    candidates = concat(values, axis)
    top_values, selected = topk(candidates, min(k, candidates.shape[axis]), axis, largest)
    return top_values, gather(concat(indices, axis), selected, axis)
