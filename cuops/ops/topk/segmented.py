"""Top-k within segments. `segment.reduce` describes the `offsets` and `order` operands."""

from collections.abc import Callable
from typing import Any, SupportsIndex

import numpy as np

from cuops.core.dim import is_provably_greater
from cuops.core.dispatch import apply
from cuops.core.dtypes import int64
from cuops.core.planning import plan_fill, require_addressable
from cuops.core.primitive import BackwardContext, Primitive
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Layout, Plan, Spec
from cuops.core.types import ArrayT
from cuops.ops.arguments import as_axis, as_extent, require_real
from cuops.ops.gather import scatter_unique
from cuops.ops.outputs import ValuesIndices
from cuops.ops.segment.descriptor import (
    SegmentsLike,
    get_segment_layout,
    validate_segmented_operand,
)
from cuops.ops.shape import reshape, transpose
from cuops.ops.sort.columns import (
    gather_rows,
    get_gathered_layout,
    move_columns_last,
    plan_flat_columns,
    restore_rows,
)


def segment_topk(
    x: ArrayT, k: SupportsIndex, segments: SegmentsLike, largest: bool = True, *, axis: int = 0
) -> ValuesIndices[ArrayT]:
    """`topk` of each column within each segment.

    Args:
        x: A real array with one row for each row of `segments`.
        k: The number of values per segment.
        segments: A `Segments`, or its offsets.
        largest: Whether to select the largest values, with NaN first.
        axis: The axis of the rows.

    Returns:
        `values`, and int64 `indices` that are rows of `x`, both with `(num_segments, k)` in place
        of `axis`. A short segment is padded with the identity and the index -1.

    Raises:
        ValueError: `segments` does not describe the rows of `x`, `axis` is out of range, or `k` is
            negative or too large to address.

    Example:
        >>> cuops.segment_topk(np.array([5.0, 7.0, 9.0]), 2, [0, 2, 3]).indices.tolist()
        [[1, 0], [2, -1]]
    """
    x, segments = validate_segmented_operand(x, segments, axis)
    offsets, order = get_segment_layout(segments, x)
    params = (k if type(k) is int else as_extent(k, "k"), bool(largest))
    results = apply(SEGMENT_TOPK, (x, offsets, order), params)
    if axis and (axis := as_axis(axis, x.ndim)):
        permutation = (*range(2, axis + 2), 0, 1, *range(axis + 2, x.ndim + 1))
        return ValuesIndices(*[transpose(result, permutation) for result in results])
    return ValuesIndices(*results)


def plan_topk_of_columns(
    x: Layout, offsets: Layout, order: Layout | None, plan_flat: Callable[[Layout, Layout], Plan]
) -> Plan:
    """The plan of `SEGMENT_TOPK`, from a planner for a 1-D `x` whose plans take no order."""
    items = x if order is None else get_gathered_layout(x, x.shape[0])
    if x.ndim == 1:
        select_items = plan_flat(items, offsets)
    else:
        select_flat = plan_flat_columns(items, offsets, plan_flat, has_tail=order is not None)
        segment_count = offsets.size - 1

        def select_items(array: Array, offsets: Array) -> tuple[Array, ...]:
            values, indices = (r[:, :segment_count] for r in select_flat(array, offsets))
            return move_columns_last(values, x), move_columns_last(indices, x, holds_indices=True)

    def select_in_order(array: Array, offsets: Array, order: Array) -> tuple[Array, ...]:
        if order is None:
            return select_items(array, offsets)
        values, indices = select_items(gather_rows(array, order), offsets)
        return values, restore_rows(indices, order, may_be_padded=True)

    return select_in_order


def _infer_segment_topk(x: Spec, offsets: Spec, order: Any, k: int, _: bool) -> tuple[Spec, Spec]:
    require_real(x, "segment_topk")
    if is_provably_greater(0, k):
        raise ValueError(f"segment_topk: k is {k}, but must not be negative")
    shape = (offsets.shape[0] - 1, k, *x.shape[1:])
    if type(k) is int:
        require_addressable(Spec((k,), int64), f"k = {k}")
    return Spec(shape, x.dtype), Spec(shape, int64)


def _plan_empty_segment_topk(
    x: Spec, offsets: Spec, order: Any, k: int, largest: bool
) -> Plan | None:
    padding = Reduction.from_direction(largest).get_identity(x.dtype)
    shape = (offsets.shape[0] - 1, k, *x.shape[1:])
    return None if x.shape[0] else plan_fill(shape, padding, np.int64(-1))


def _segment_topk_vjp(context: BackwardContext, k: int, largest: bool) -> tuple[Array]:
    grad, indices = context.grads[0], context.results[1]
    shape = (grad.shape[0] * grad.shape[1], *grad.shape[2:])
    row_count = context.operands[0].shape[0]
    return (scatter_unique(reshape(grad, shape), reshape(indices, shape), 0, row_count),)


# Operands: x, offsets and order. The results have `(num_segments, k)` in place of the rows.
SEGMENT_TOPK = Primitive(
    "segment_topk",
    _infer_segment_topk,
    vjp=_segment_topk_vjp,
    saved_results=(1,),
    index_operands=(1, 2),
    empty_planner=_plan_empty_segment_topk,
)
