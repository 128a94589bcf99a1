"""The implementations of the public functions. TorchDynamo treats each as one call."""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cuops.core import dtypes
from cuops.core.dispatch import apply, is_torch_tensor, validate_operand
from cuops.core.dtypes import DType, get_dtype, int64
from cuops.core.spec import Array, replace_extent
from cuops.interop.dynamo_hooks import add_dynamo_hooks
from cuops.ops.arguments import as_axis, as_extent
from cuops.ops.cast import astype, materialize_array
from cuops.ops.elementwise.arithmetic import (
    FLOOR_DIVIDE,
    add,
    compare,
    divide,
    divide_by_count,
    divide_toward_zero,
    exp,
    log,
    multiply,
    sqrt,
    subtract,
    where,
)
from cuops.ops.elementwise.min_max import maximum, minimum
from cuops.ops.fill import broadcast_scalar, make_extent_array
from cuops.ops.outputs import store_output
from cuops.ops.reduce.values import amax
from cuops.ops.segment.reduce import (
    segment_expand,
    segment_max_with_index,
    segment_min_with_index,
    segment_reduce,
)
from cuops.ops.segment.softmax import segment_log_softmax, segment_logsumexp, segment_softmax
from cuops.ops.shape import reshape, slice_axis
from cuops.torch_scatter.capture import is_capturing
from cuops.torch_scatter.grouping import (
    Grouping,
    group_by_index,
    group_by_indptr,
    validate_description,
)

# torch_scatter adds this to the divisor of a variance.
_VARIANCE_EPSILON = 1e-6


def compute_dim_size(index: Array) -> Array:
    """The largest index plus 1, as a 0-d array."""
    index = validate_description(index, "index")
    if is_capturing(index):
        raise RuntimeError("a stream capture cannot read the size from index; pass dim_size or out")
    if 0 in index.shape:
        return make_extent_array(0, int64, index)
    return add(maximum(astype(amax(index), int64), -1), 1)


def compute_item_count(indptr: Array) -> Array:
    """The last element of `indptr`, as a 0-d array."""
    indptr = validate_description(indptr, "indptr")
    if is_capturing(indptr):
        raise RuntimeError("a stream capture cannot read the size from indptr; pass out")
    if 0 in indptr.shape:
        return make_extent_array(0, int64, indptr)
    last = slice_axis(reshape(indptr, (-1,)), 0, -1, None)
    return maximum(astype(reshape(last, ()), int64), 0)


def reduce_by_index(
    src: Array, index: Array, dim: int | None, out: Array, dim_size: Any, reduce: str
) -> Any:
    """A `scatter_*` reduction or, if `dim` is None, a `segment_*_coo` one."""
    rows, grouping = _group_items(src, index, dim, out, dim_size)
    if reduce in ("min", "max"):
        values, indices = _find_extrema(rows, grouping, reduce)
        initial = _get_finite_limit(get_dtype(rows), reduce == "min") if out is None else out
        is_updated = compare("less" if reduce == "min" else "greater", values, initial)
        return _select_extrema(is_updated, values, indices, grouping, out, out)
    if reduce == "mean":
        result = _compute_mean(rows, grouping, out, rounds_down=dim is not None)
    else:
        result = _reduce_rows(rows, grouping, "prod" if reduce == "mul" else "sum")
        if out is not None:
            result = multiply(_copy_array(out), result) if reduce == "mul" else add(out, result)
    return store_output(astype(result, get_dtype(rows)), out)


def reduce_by_indptr(src: Array, indptr: Array, out: Array, reduce: str) -> Any:
    """A `segment_*_csr` reduction, which overwrites `out`."""
    src, indptr = validate_operand(src, "src"), validate_description(indptr, "indptr")
    axis = _get_last_axis(indptr, "indptr", src)
    grouping = group_by_indptr(indptr, src.shape)
    _validate_output(out, src, axis, grouping.group_count)
    rows = grouping.flatten_items(src)
    if reduce in ("min", "max"):
        values, indices = _find_extrema(rows, grouping, reduce)
        is_updated = compare("greater_equal", indices, 0)
        return _select_extrema(is_updated, values, indices, grouping, None, out)
    if reduce == "mean":
        result = _compute_mean(rows, grouping, None, rounds_down=False)
    else:
        result = _reduce_rows(rows, grouping, "sum")
    return store_output(astype(result, get_dtype(rows)), out)


def gather_by_index(src: Array, index: Array, out: Array) -> Array:
    src, index = validate_operand(src, "src"), validate_description(index, "index")
    axis = _get_last_axis(index, "index", src)
    _validate_output(out, src, axis, index.shape[axis])
    item_shape = replace_extent(src.shape, axis, index.shape[axis])
    grouping = group_by_index(index, item_shape, axis, src.shape[axis])
    return store_output(_expand_groups(src, grouping), out)


def gather_by_indptr(src: Array, indptr: Array, out: Array, item_count: Any) -> Array:
    src, indptr = validate_operand(src, "src"), validate_description(indptr, "indptr")
    axis = _get_last_axis(indptr, "indptr", src)
    item_count = _validate_output(out, src, axis, item_count)
    grouping = group_by_indptr(indptr, replace_extent(src.shape, axis, item_count))
    if src.shape[axis] != grouping.group_count:
        raise ValueError(
            f"src has size {src.shape[axis]} along dim={axis}, but indptr describes "
            f"{grouping.group_count} groups"
        )
    result = _expand_groups(src, grouping)
    if out is not None and grouping.is_padded:
        is_covered = _expand_groups(broadcast_scalar(np.True_, src.shape, src), grouping)
        result = where(is_covered, result, out)
    return store_output(result, out)


def compute_std(
    src: Array, index: Array, dim: int, out: Array, dim_size: Any, unbiased: bool
) -> Array:
    src = validate_operand(src, "src")
    if not dtypes.is_inexact(get_dtype(src)):
        src = divide(src, 1)  # the default float dtype of its library
    rows, grouping = _group_items(src, index, dim, out, dim_size)
    dtype = get_dtype(rows)
    wide_dtype = dtypes.widen_dtype(dtype)
    counts = astype(_count_items(rows, grouping), wide_dtype)
    squares = multiply(_reduce_rows(astype(rows, wide_dtype), grouping, "var", empty=0), counts)
    if out is not None:
        squares = add(astype(out, wide_dtype), squares)
        store_output(astype(squares, dtype), out)
    divisors = add(maximum(subtract(counts, int(unbiased)), 1), _VARIANCE_EPSILON)
    # The derivative of a square root at 0 is infinite.
    is_zero = compare("equal", squares, 0)
    return astype(where(is_zero, 0, sqrt(divide(where(is_zero, 1, squares), divisors))), dtype)


def compute_softmax(src: Array, index: Array, dim: int, dim_size: Any) -> Array:
    rows, grouping = _group_items(_require_float(src), index, dim, None, dim_size)
    return grouping.unflatten_items(segment_softmax(rows, grouping.segments))


def compute_log_softmax(src: Array, index: Array, dim: int, dim_size: Any, eps: float) -> Array:
    rows, grouping = _group_items(_require_float(src), index, dim, None, dim_size)
    segments = grouping.segments
    result = segment_log_softmax(rows, segments)
    if _is_significant(eps, get_dtype(rows)):
        maxima = segment_max_with_index(result, segments, empty=0, skipna=True).values
        result = subtract(result, segment_expand(_log1p_exp(maxima, eps), segments))
    return grouping.unflatten_items(where(compare("equal", rows, -math.inf), -math.inf, result))


def compute_logsumexp(
    src: Array, index: Array, dim: int, out: Array, dim_size: Any, eps: float
) -> Array:
    rows, grouping = _group_items(_require_float(src), index, dim, out, dim_size)
    dtype = get_dtype(rows)
    rows = where(compare("equal", rows, rows), rows, -math.inf)
    totals = grouping.unflatten_groups(segment_logsumexp(rows, grouping.segments))
    is_empty = compare("equal", totals, -math.inf)
    largest = _get_finite_limit(dtype, is_upper=True)
    totals = minimum(where(is_empty, 0, totals), largest)
    if out is not None:
        initial = _copy_array(out)
        larger = maximum(totals, initial)
        totals = add(larger, _log1p_exp(subtract(minimum(totals, initial), larger), 1))
    if _is_significant(eps, dtype):
        maxima = minimum(_find_extrema(rows, grouping, "max")[0], largest)
        totals = add(totals, _log1p_exp(subtract(maxima, totals), eps))
    return store_output(where(is_empty, 0, totals), out)


def _group_items(
    src: Array, index: Array, dim: int | None, out: Array, dim_size: Any
) -> tuple[Array, Grouping]:
    """Validate the arguments, and return the rows of `src` with their grouping."""
    src, index = validate_operand(src, "src"), validate_description(index, "index")
    if not src.ndim:
        raise ValueError("src must have at least one dimension, but is 0-d")
    axis = _get_last_axis(index, "index", src) if dim is None else as_axis(dim, src.ndim)
    if out is None:
        group_count = as_extent(dim_size, "dim_size")
        if type(group_count) is int and group_count < 0:
            raise ValueError(f"dim_size is {group_count}, but must not be negative")
    else:
        group_count = _validate_output(out, src, axis, None)
    grouping = group_by_index(index, src.shape, axis, group_count)
    return grouping.flatten_items(src), grouping


def _get_last_axis(description: Array, name: str, src: Array) -> int:
    if not 1 <= description.ndim <= src.ndim:
        raise ValueError(
            f"{name} has {description.ndim} dimensions, but must have at least 1 and at most the "
            f"{src.ndim} of src"
        )
    return description.ndim - 1


def _validate_output(out: Array, src: Array, axis: int, extent: Any) -> Any:
    """The result's size along `axis`: `extent`, or that of `out` if `extent` is None."""
    if out is None:
        return extent
    out = validate_operand(out, "out")
    if out.ndim != src.ndim:
        raise ValueError(f"out has {out.ndim} dimensions, but src has {src.ndim}")
    shape = replace_extent(src.shape, axis, out.shape[axis] if extent is None else extent)
    if tuple(out.shape) != shape or get_dtype(out) != get_dtype(src):
        raise ValueError(
            f"out is {get_dtype(out)} of shape {tuple(out.shape)}, "
            f"but the result is {get_dtype(src)} of shape {shape}"
        )
    return shape[axis]


def _require_float(src: Array) -> Array:
    src = validate_operand(src, "src")
    if not dtypes.is_float(get_dtype(src)):
        raise ValueError(f"src must have a floating-point dtype, not {get_dtype(src)}")
    return src


def _copy_array(out: Array) -> Array:
    """A copy that the backward pass can read after `out` is overwritten."""
    return out.clone() if is_torch_tensor(out) else materialize_array(out, copy=True)


def _reduce_rows(rows: Array, grouping: Grouping, reduce: str, empty: int | None = None) -> Array:
    return grouping.unflatten_groups(segment_reduce(rows, grouping.segments, reduce, empty=empty))


def _expand_groups(groups: Array, grouping: Grouping) -> Array:
    rows = segment_expand(grouping.flatten_groups(groups), grouping.segments)
    return grouping.unflatten_items(rows)


def _count_items(rows: Array, grouping: Grouping) -> Array:
    """The size of each group, in a shape that broadcasts against the result."""
    shape = (rows.shape[0], *(1,) * (rows.ndim - 1))
    return _reduce_rows(broadcast_scalar(np.int64(1), shape, rows), grouping, "sum")


def _compute_mean(rows: Array, grouping: Grouping, initial: Array, *, rounds_down: bool) -> Array:
    """`initial` is added to the total, but is not counted."""
    is_inexact = dtypes.is_inexact(get_dtype(rows))
    if is_inexact and initial is None:
        return _reduce_rows(rows, grouping, "mean", empty=0)
    counts = maximum(_count_items(rows, grouping), 1)
    if is_inexact:
        return add(divide_by_count(initial, counts), _reduce_rows(rows, grouping, "mean", empty=0))
    totals = _reduce_rows(rows, grouping, "sum")
    dtype = get_dtype(totals)
    if initial is not None:
        totals = add(totals, astype(initial, dtype))
    counts = astype(counts, dtype)
    if rounds_down:
        return apply(FLOOR_DIVIDE, (totals, counts))[0]
    return divide_toward_zero(totals, counts)


def _find_extrema(rows: Array, grouping: Grouping, reduce: str) -> tuple[Array, Array]:
    """A group with no item but NaN has the identity and a negative index."""
    find_extrema: Callable[..., Any] = (
        segment_min_with_index if reduce == "min" else segment_max_with_index
    )
    values, indices = find_extrema(rows, grouping.segments, skipna=True)
    return grouping.unflatten_groups(values), grouping.unflatten_indices(indices)


def _select_extrema(
    is_updated: Array, values: Array, indices: Array, grouping: Grouping, initial: Array, out: Array
) -> tuple[Array, Array]:
    """Where not `is_updated`, the value is `initial` or 0, and the index is the item count."""
    default = get_dtype(values).type(0) if initial is None else initial
    indices = where(is_updated, indices, make_extent_array(grouping.item_count, int64, indices))
    return store_output(where(is_updated, values, default), out), indices


def _log1p_exp(x: Array, factor: float) -> Array:
    """`log(1 + factor * exp(x))`, for `x <= 0`."""
    return log(add(multiply(exp(x), factor), 1))


def _is_significant(eps: float, dtype: DType) -> bool:
    """Whether adding `eps` changes a sum of at least 1."""
    return abs(eps) > float(_get_float_info(dtype).eps) / 2


def _get_float_info(dtype: DType) -> Any:
    module = importlib.import_module("ml_dtypes") if dtypes.is_bfloat16(dtype) else np
    return module.finfo(dtype)


@functools.cache
def _get_finite_limit(dtype: DType, is_upper: bool) -> Any:
    if dtype == dtypes.bool_:
        return is_upper
    if dtypes.is_float(dtype):
        return float(_get_float_info(dtype).max) * (1 if is_upper else -1)
    return np.iinfo(dtype).max if is_upper else np.iinfo(dtype).min


def resolve_dim_size(index: Array, out: Array, dim_size: Any) -> Any:
    """Reading the size is outside the hooked functions, so that TorchDynamo can break the graph."""
    return int(compute_dim_size(index)) if out is None and dim_size is None else dim_size


add_dynamo_hooks(
    (
        compute_dim_size,
        compute_item_count,
        compute_log_softmax,
        compute_logsumexp,
        compute_softmax,
        compute_std,
        gather_by_index,
        gather_by_indptr,
        reduce_by_index,
        reduce_by_indptr,
    )
)
