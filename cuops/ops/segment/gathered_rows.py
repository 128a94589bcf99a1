"""The `index` and `weights` arguments of `segment_reduce`."""

from typing import Any, NamedTuple

import numpy as np

from cuops.core.dim import is_provably_different, is_provably_equal
from cuops.core.dispatch import HANDLERS, apply, is_lazy, requires_grad, validate_operand
from cuops.core.dtypes import get_dtype, is_complex
from cuops.core.errors import IndexOutOfRange
from cuops.core.reduction import Reduction
from cuops.core.spec import Array
from cuops.ops.arguments import as_axis, as_indices, require_integer
from cuops.ops.cast import astype, get_common_dtype
from cuops.ops.elementwise.arithmetic import multiply
from cuops.ops.gather import take_slices
from cuops.ops.segment.descriptor import (
    Segments,
    as_segments,
    get_row_ids,
    get_segment_layout,
    is_chunked,
    validate_segmented_operand,
)
from cuops.ops.segment.edges import SEGMENT_GATHER_REDUCE, require_matching_weights
from cuops.ops.segment.validation import CHECK_ROWS
from cuops.ops.shape import move_axis, reshape


class GatheredRows(NamedTuple):
    """The rows `weights[r] * x[sources[r]]`, along axis 0. `x` and `weights` have one dtype."""

    x: Array
    weights: Array | None
    sources: Array | None
    sources_grouping: Segments | None  # the caller's, whose order serves every backward pass
    segments: Segments

    def can_fuse(self) -> bool:
        is_any_lazy = is_lazy(self.weights) or is_lazy(self.sources)
        is_real = not is_complex(get_dtype(self.x))
        return is_real and not is_any_lazy and not is_chunked(self.segments, self.x)

    def materialize_rows(self) -> Array:
        x, weights, sources = self.x, self.weights, self.sources
        if sources is None:
            rows = x
        elif is_lazy(x) or is_lazy(sources):
            grouping = Segments(len(x), len(sources), None, sources)
            rows = HANDLERS[type(x if is_lazy(x) else sources)].run_chunked("expand", x, grouping)
        else:
            rows = take_slices(x, sources, 0, check=False)
        if weights is None:
            return rows
        return multiply(rows, reshape(weights, (*weights.shape, *[1] * (x.ndim - weights.ndim))))

    def reduce_rows(self, fill: np.generic, reduction: Reduction, skipna: bool) -> Array:
        source_layout: tuple[Array, ...] = (None, None)
        if self.sources_grouping is not None and requires_grad(self.x):
            source_layout = get_segment_layout(self.sources_grouping, self.x)
        layout = get_segment_layout(self.segments, self.x)
        operands = (self.x, self.weights, self.sources, *layout, *source_layout, fill)
        return apply(SEGMENT_GATHER_REDUCE, operands, (reduction, skipna))[0]


def validate_gathered_rows(
    x: Array, segments: Any, axis: int, index: Any, weights: Array | None
) -> GatheredRows:
    x = validate_operand(x, "x")
    if not x.ndim:
        raise ValueError("x must have rows, but is 0-d")
    axis = as_axis(axis, x.ndim)
    sources = None
    if index is None:
        x, segments = validate_segmented_operand(x, segments, axis)
    else:
        x, sources = _validate_index(move_axis(x, axis, 0), index)
        if isinstance(segments, Segments) and segments.num_rows is not None:
            _require_index_length(sources.shape[0], segments.num_rows)
        try:
            sources, segments = validate_segmented_operand(sources, segments)
        except ValueError as error:  # the offsets describe the elements of `index`, not x
            raise ValueError(str(error).replace("len(x)", "len(index)")) from None
    if weights is not None:
        row_count = (x if sources is None else sources).shape[0]
        weights = _validate_weights(weights, [*x.shape[1:]], row_count, axis)
        dtype = get_common_dtype([x, weights])
        x, weights = astype(x, dtype), astype(weights, dtype)
    grouping = index if isinstance(index, Segments) else None
    return GatheredRows(x, weights, sources, grouping, segments)


def _require_index_length(length: Any, row_count: Any) -> None:
    if is_provably_different(length, row_count):
        raise ValueError(f"index has {length} elements, but the segments have {row_count} rows")


def _validate_index(x: Array, index: Any) -> tuple[Array, Array]:
    """`x`, and the row of it that each edge reads: `len(x)` if `index` drops the edge."""
    source_count = x.shape[0]
    if not isinstance(index, Segments):
        index = as_indices(index, "index")
        require_integer(get_dtype(index), "index")
        if index.ndim != 1:
            raise ValueError(f"index must be 1-D, not of shape {tuple(index.shape)}")
        try:
            index = Segments.from_ids(index, source_count)
        except IndexOutOfRange as error:
            invalid_element = str(error).removeprefix("ids").partition(",")[0]  # "[r] is value"
            raise IndexOutOfRange(
                f"index must hold rows of x, which has {source_count} rows, "
                f"but index{invalid_element}"
            ) from None
    if is_provably_different(index.num_segments, source_count):
        raise ValueError(
            f"index has {index.num_segments} segments, but x has {source_count} rows; "
            "build it with Segments.from_ids(index, len(x))"
        )
    if not is_provably_equal(index.num_segments, source_count):
        (x,) = apply(CHECK_ROWS, (x,), (index.num_segments,))
    return x, get_row_ids(as_segments(index), x)


def _validate_weights(weights: Any, row_shape: list[Any], row_count: Any, axis: int) -> Array:
    """A view of `weights` with the rows first, and without trailing axes of extent 1."""
    weights = validate_operand(weights, "weights")
    shape = list(weights.shape)
    while len(shape) > axis + 1 and is_provably_equal(shape[-1], 1):
        shape.pop()
    if len(shape) == 1:
        if is_provably_different(shape[0], row_count):
            raise ValueError(
                f"weights of shape {tuple(weights.shape)} must have one element for each of the "
                f"{row_count} rows of the segments"
            )
        axis = 0
    else:
        require_matching_weights(tuple(shape), (*row_shape[:axis], row_count, *row_shape[axis:]))
        if len(shape) <= axis:
            raise ValueError(f"weights of shape {tuple(shape)} must be 1-D or include axis {axis}")
    return move_axis(weights if len(shape) == weights.ndim else reshape(weights, shape), axis, 0)
