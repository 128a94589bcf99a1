"""Stable sort within segments. `segment.reduce` describes the `offsets` and `order` operands."""

from collections.abc import Callable
from typing import Any

from cuops.core.dim import is_provably_equal
from cuops.core.dispatch import apply
from cuops.core.dtypes import int64
from cuops.core.primitive import BackwardContext, Primitive
from cuops.core.spec import Array, Layout, Plan, Spec
from cuops.core.types import ArrayT
from cuops.ops.arguments import require_real
from cuops.ops.gather import scatter_unique
from cuops.ops.outputs import ValuesIndices
from cuops.ops.segment.descriptor import (
    SegmentsLike,
    count_kept_rows,
    get_segment_layout,
    validate_segmented_operand,
)
from cuops.ops.shape import move_axis
from cuops.ops.sort.columns import gather_rows, get_gathered_layout, restore_rows


def segment_sort(
    x: ArrayT, segments: SegmentsLike, descending: bool = False, *, axis: int = 0
) -> ValuesIndices[ArrayT]:
    """The stable sort of each column within each segment, segment after segment.

    Args:
        x: A real array with one row for each row of `segments`.
        segments: A `Segments`, or its offsets. If it may drop rows, the first call synchronizes to
            read how many.
        descending: Whether the largest value comes first.
        axis: The axis of the rows.

    Returns:
        `values`, and int64 `indices` that are rows of `x`. Dropped rows are left out.

    Raises:
        ValueError: `segments` does not describe the rows of `x`, or `axis` is out of range.

    Example:
        >>> cuops.segment_sort(np.array([5, 4, 9, 1]), [0, 2, 4])
        ValuesIndices(values=array([4, 5, 1, 9]), indices=array([1, 0, 3, 2]))
    """
    x, segments = validate_segmented_operand(x, segments, axis)
    offsets, order = get_segment_layout(segments, x)
    kept_row_count = x.shape[0] if order is None else count_kept_rows(segments)
    values, indices = apply(SEGMENT_SORT, (x, offsets, order), (bool(descending), kept_row_count))
    if axis:
        values, indices = move_axis(values, 0, axis), move_axis(indices, 0, axis)
    return ValuesIndices(values, indices)


def plan_sort_in_order(
    x: Layout, order: Layout | None, row_count: int, plan_adjacent: Callable[[Layout], Plan]
) -> Plan:
    """The plan of `SEGMENT_SORT`, from a planner for adjacent rows whose plans ignore `order`."""
    if order is None:
        return plan_adjacent(x)
    sort_gathered = plan_adjacent(get_gathered_layout(x, row_count))

    def sort_in_order(array: Array, offsets: Array, order: Array) -> tuple[Array, Array]:
        values, indices = sort_gathered(gather_rows(array, order[:row_count]), offsets, None)
        return values, restore_rows(indices, order)

    return sort_in_order


def _infer_segment_sort(
    x: Spec, offsets: Spec, order: Any, descending: bool, kept_row_count: Any
) -> tuple[Spec, Spec]:
    require_real(x, "segment_sort")
    shape = (kept_row_count, *x.shape[1:])
    return Spec(shape, x.dtype), Spec(shape, int64)


def _segment_sort_vjp(context: BackwardContext, _: bool, kept_row_count: Any) -> tuple[Array]:
    grad, indices = context.grads[0], context.results[1]
    row_count = context.operands[0].shape[0]
    is_permutation = is_provably_equal(row_count, kept_row_count)
    return (scatter_unique(grad, indices, 0, row_count, is_permutation=is_permutation),)


# Operands: x, offsets and order. `kept_row_count` is the value of `offsets[-1]`.
SEGMENT_SORT = Primitive(
    "segment_sort",
    _infer_segment_sort,
    vjp=_segment_sort_vjp,
    saved_results=(1,),
    index_operands=(1, 2),
)
