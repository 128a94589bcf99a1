"""The public reductions over segments of rows, and their inverse: arguments and routing."""

import functools
import math
from typing import Any

import numpy as np

from cuops.core import dtypes
from cuops.core.dim import is_provably_different, is_provably_equal
from cuops.core.dispatch import HANDLERS, apply, is_lazy, prefers_determinism, validate_operand
from cuops.core.dtypes import DType, get_dtype
from cuops.core.primitive import Primitive
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Spec
from cuops.core.types import ArrayT, Operand, Scalar
from cuops.ops.arguments import as_scalar, require_real
from cuops.ops.gather import take_slices
from cuops.ops.outputs import ValuesIndices
from cuops.ops.scatter import is_order_dependent
from cuops.ops.segment.by_id import reduce_by_id
from cuops.ops.segment.descriptor import (
    Segments,
    SegmentsLike,
    as_segments,
    get_row_ids,
    get_segment_layout,
    is_chunked,
    needs_sort,
    validate_segmented_operand,
)
from cuops.ops.segment.gathered_rows import validate_gathered_rows
from cuops.ops.segment.operators import Statistic, as_statistic
from cuops.ops.segment.primitives import (
    SEGMENT_ARG_REDUCE,
    SEGMENT_REDUCE,
    expand_segments,
)
from cuops.ops.segment.statistics import SEGMENT_SELECT, compute_statistic
from cuops.ops.segment.validation import CHECK_ROWS
from cuops.ops.shape import move_axis


def segment_reduce(
    x: ArrayT,
    segments: SegmentsLike,
    reduce: str,
    *,
    empty: Scalar | None = None,
    deterministic: bool = False,
    axis: int = 0,
    skipna: bool = False,
    correction: float = 0,
    index: SegmentsLike | None = None,
    weights: Operand | None = None,
) -> ArrayT:
    """Reduce the rows of each segment.

    Args:
        x: A real array with one row for each row of `segments`; it may be complex for a sum, mean
            or count.
        segments: A `Segments`, or its offsets.
        reduce: "sum", "prod", "mean", "amin" (or "min"), "amax" (or "max"), "count", "var", "std",
            "first" or "last".
        empty: The result for an empty segment. By default it is the identity; NaN for "mean", "var"
            and "std"; and for "first" and "last" NaN, or 0 if the dtype has no NaN.
        deterministic: Whether results for unsorted ids are bitwise reproducible, as those for
            offsets always are.
        axis: The axis that holds the rows.
        skipna: Whether NaN elements are left out, column by column. They get no gradient, and a
            column of only NaN counts as empty.
        correction: "var" and "std" divide by the count less this, and are NaN if that is not
            positive.
        index: For "sum", "mean", "amin" and "amax": row `r` of `segments` is `x[index[r]]`, which
            is not materialized, forward or backward. An integer array is checked on each call. A
            `Segments.from_ids(index, len(x))` is checked once, and keeps the order that the
            gradient needs. An element that it drops reads a row of zeros.
        weights: For the same operators, a factor for each row; a mean still divides by the count.
            It is 1-D or has the leading axes of the rows, so `(edges, heads)` weighs
            `(nodes, heads, features)`. Its dtype and that of `x` are promoted.

    Returns:
        An array with one row per segment along `axis`. Its dtype is that of `sum` for "sum" and
        "prod", that of `mean` for "mean", "var" and "std", int64 for "count", and otherwise that
        of `x`.

    Raises:
        ValueError: `segments` does not describe the rows of `x`, `reduce` is unknown, or it does
            not take a given option.
        IndexOutOfRange: An element of `index` is outside `0..len(x)-1`.

    Example:
        >>> cuops.segment_reduce(np.array([4, 5, 6]), [0, 2, 2, 3], "sum")
        array([9, 0, 6])
        >>> cuops.segment_reduce(np.array([1, np.nan, 5, 7]), [0, 3, 4], "var", skipna=True)
        array([4., 0.])
        >>> x, weights = np.array([1, 10]), np.array([2, 3, 4])
        >>> cuops.segment_reduce(x, [0, 2, 3], "sum", index=[1, 0, 1], weights=weights)
        array([23, 40])
    """
    statistic = as_statistic(reduce)
    if type(correction) is not int or correction:
        correction = _as_correction(correction, statistic)
    reduction, gathered = statistic.reduction, None
    if index is None and weights is None:
        x, segments = validate_segmented_operand(x, segments, axis)
    elif reduction is None or reduction is Reduction.PROD:
        raise ValueError(f'index and weights apply to sum, mean, amin and amax, not to "{reduce}"')
    else:
        gathered = validate_gathered_rows(x, segments, axis, index, weights)
        x, segments = gathered.x, gathered.segments
        if not gathered.can_fuse():
            x, gathered = gathered.materialize_rows(), None
    dtype = get_dtype(x)
    fill = _get_empty_value(empty, statistic, dtype)
    skipna = dtypes.is_inexact(dtype) if skipna else False
    if gathered and reduction:
        result = gathered.reduce_rows(fill, reduction, skipna)
    elif is_chunked(segments, x):
        options = {"skipna": skipna, "correction": correction, "deterministic": deterministic}
        result = _run_chunked("reduce", x, segments, statistic.value, fill, **options)
    elif (
        (skipna or reduction is None)
        and not deterministic
        and _can_skip_sort(x, segments, statistic)
    ):
        params = (segments.num_segments, statistic, skipna, float(correction))
        (result,) = apply(SEGMENT_STATISTIC_BY_ID, (x, get_row_ids(segments, x), fill), params)
    elif skipna or reduction is None:
        offsets, order = get_segment_layout(segments, x)
        result = compute_statistic(x, offsets, order, fill, statistic, skipna, correction)
    elif (
        not needs_sort(segments)  # an order, once sorted, serves every later call
        or dtypes.is_complex(dtype)
        or ((deterministic or prefers_determinism(x)) and is_order_dependent(reduction, fill.dtype))
    ):
        (result,) = apply(SEGMENT_REDUCE, (x, *get_segment_layout(segments, x), fill), (reduction,))
    else:
        result = reduce_by_id(x, get_row_ids(segments, x), fill, segments.num_segments, reduction)
    return move_axis(result, 0, axis)


def segment_min_with_index(
    x: ArrayT,
    segments: SegmentsLike,
    *,
    empty: Scalar | None = None,
    axis: int = 0,
    skipna: bool = False,
) -> ValuesIndices[ArrayT]:
    """Each segment's minimum and the first row that holds it, which gets the gradient.

    Args:
        x: A real array with one row for each row of `segments`.
        segments: A `Segments`, or its offsets.
        empty: The value for an empty segment; by default the dtype's largest.
        axis: The axis that holds the rows.
        skipna: Whether NaN elements are left out. A column of only NaN counts as empty.

    Returns:
        `values` and int64 `indices`, with one row per segment. An empty segment has the index -1.

    Raises:
        ValueError: `segments` does not describe the rows of `x`.

    Example:
        >>> cuops.segment_min_with_index(np.array([4, 2, 6]), [0, 2, 3])
        ValuesIndices(values=array([2, 6]), indices=array([1, 2]))
    """
    return _arg_reduce_segments(x, segments, empty, axis, skipna, largest=False)


def segment_max_with_index(
    x: ArrayT,
    segments: SegmentsLike,
    *,
    empty: Scalar | None = None,
    axis: int = 0,
    skipna: bool = False,
) -> ValuesIndices[ArrayT]:
    """Each segment's maximum and the first row that holds it, which gets the gradient.

    Args:
        x: A real array with one row for each row of `segments`.
        segments: A `Segments`, or its offsets.
        empty: The value for an empty segment; by default the dtype's smallest.
        axis: The axis that holds the rows.
        skipna: Whether NaN elements are left out. A column of only NaN counts as empty.

    Returns:
        `values` and int64 `indices`, with one row per segment. An empty segment has the index -1.

    Raises:
        ValueError: `segments` does not describe the rows of `x`.

    Example:
        >>> cuops.segment_max_with_index(np.array([4, 2, 6]), [0, 2, 3])
        ValuesIndices(values=array([4, 6]), indices=array([0, 2]))
    """
    return _arg_reduce_segments(x, segments, empty, axis, skipna, largest=True)


def segment_expand(values: ArrayT, segments: SegmentsLike, *, axis: int = 0) -> ArrayT:
    """Give each row its segment's value.

    Args:
        values: An array with one row per segment.
        segments: A `Segments`, or its offsets.
        axis: The axis that holds the rows.

    Returns:
        An array with one row for each row of `segments`. A dropped row is 0.

    Raises:
        ValueError: `values` has another number of rows than there are segments.

    Example:
        >>> cuops.segment_expand(np.array([7, 9]), [0, 2, 3])
        array([7, 7, 9])
    """
    values, segments = validate_operand(values, "values"), as_segments(segments)
    count = segments.num_segments
    rows = move_axis(values, axis, 0) if values.ndim else values
    if not rows.ndim or is_provably_different(rows.shape[0], count):
        raise ValueError(
            f"values of shape {tuple(values.shape)} must have one row for each of the "
            f"{count} segments along axis {axis}"
        )
    if not is_provably_equal(rows.shape[0], count):  # unknown until the program runs
        (rows,) = apply(CHECK_ROWS, (rows,), (count,))
    if is_chunked(segments, rows):
        result = _run_chunked("expand", rows, segments)
    elif needs_sort(segments):
        result = take_slices(rows, get_row_ids(segments, rows), 0, check=False)
    else:
        offsets, order = get_segment_layout(segments, rows)
        result = expand_segments(rows, offsets, order, segments.num_rows)
    return move_axis(result, 0, axis)


def _arg_reduce_segments(
    x: Array, segments: Any, empty: Any, axis: int, skipna: bool, *, largest: bool
) -> ValuesIndices:
    x, segments = validate_segmented_operand(x, segments, axis)
    statistic, dtype = Statistic.AMAX if largest else Statistic.AMIN, get_dtype(x)
    fill = _get_empty_value(empty, statistic, dtype)
    skipna = dtypes.is_inexact(dtype) if skipna else False
    if is_chunked(segments, x):
        results = _run_chunked("arg_reduce", x, segments, fill, largest=largest, skipna=skipna)
    elif skipna:
        operands = (x, *get_segment_layout(segments, x), fill)
        results = apply(SEGMENT_SELECT, operands, (statistic, True))
    else:
        results = apply(SEGMENT_ARG_REDUCE, (x, *get_segment_layout(segments, x), fill), (largest,))
    return ValuesIndices(move_axis(results[0], 0, axis), move_axis(results[1], 0, axis))


def _can_skip_sort(x: Array, segments: Segments, statistic: Statistic) -> bool:
    """Whether `SEGMENT_STATISTIC_BY_ID` takes this call."""
    return (
        type(x) is np.ndarray
        and x.ndim == 1
        and x.dtype in (np.float32, np.float64)
        and needs_sort(segments)
        and type(segments._ids) is np.ndarray
        and type(segments.num_segments) is int
        and not (statistic.is_endpoint or statistic is Statistic.PROD)
    )


def _run_chunked(op_name: str, x: Array, segments: Segments, *args: Any, **options: Any) -> Any:
    handler = HANDLERS[type(x if is_lazy(x) else segments._ids)]
    return handler.run_chunked(op_name, x, segments, *args, **options)


def _as_correction(correction: Any, statistic: Statistic) -> float:
    if not isinstance(correction, int | float | np.integer | np.floating):
        raise TypeError(f"correction must be a real number, not {type(correction).__name__}")
    if not math.isfinite(correction):
        raise ValueError(f"correction is {correction}, but must be finite")
    if correction and not statistic.is_dispersion:
        raise ValueError(f'correction applies to "var" and "std", not to "{statistic}"')
    return float(correction)


def _get_empty_value(empty: Any, statistic: Statistic, dtype: DType) -> np.generic:
    """The result for an empty segment of `dtype` values, as a scalar of the result's dtype."""
    default = _get_default_empty_value(statistic, dtype)
    return default if empty is None else as_scalar(empty, default.dtype, "empty")


@functools.cache
def _get_default_empty_value(statistic: Statistic, dtype: DType) -> np.generic:
    if statistic not in (Statistic.SUM, Statistic.MEAN, Statistic.COUNT):
        require_real(Spec((), dtype), f"a segment {statistic}")
    if statistic is Statistic.COUNT:
        return np.int64(0)
    if statistic.is_dispersion or statistic is Statistic.MEAN:
        return dtypes.get_mean_dtype(dtype).type(math.nan)
    if (reduction := statistic.reduction) is None:
        return dtype.type(math.nan if dtypes.is_float(dtype) else 0)
    return reduction.get_identity(dtype if reduction.is_extremum else dtypes.get_sum_dtype(dtype))


# `SEGMENT_STATISTIC` for a NumPy vector, with no sort. Operands: x, ids, and the value for empty
# segments. Params: the segment count, the `Statistic`, skipna, correction.
SEGMENT_STATISTIC_BY_ID = Primitive(
    "segment_statistic_by_id", lambda x, ids, fill, count, *_: (Spec((count,), fill.dtype),)
)
