"""Stable sorting within segments."""

from cuops.core.primitive import register_planner
from cuops.core.spec import Array, Layout, Plan
from cuops.cpu.sort.axis import gather_rows
from cuops.cpu.sort.packed_keys import argsort_segments
from cuops.ops.sort.columns import move_columns_last, plan_flat_columns
from cuops.ops.sort.segmented import SEGMENT_SORT, plan_sort_in_order


@register_planner(SEGMENT_SORT, "cpu")
def plan_segment_sort(
    x: Layout, offsets: Layout, order: Layout | None, descending: bool, kept_row_count: int
) -> Plan:
    def sort_flat(array: Array, offsets: Array, _: None = None) -> tuple[Array, Array]:
        order = argsort_segments(array, offsets, descending=descending)
        return gather_rows(array[None], order[None])[0], order

    def plan_adjacent(items: Layout) -> Plan:
        if items.ndim == 1:
            return sort_flat
        sort_columns = plan_flat_columns(items, offsets, lambda *_: sort_flat, has_tail=False)

        def run_sort(array: Array, offsets: Array, _: None = None) -> tuple[Array, Array]:
            values, indices = sort_columns(array, offsets)
            rows = move_columns_last(indices, items, holds_indices=True)
            return move_columns_last(values, items), rows

        return run_sort

    return plan_sort_in_order(x, order, kept_row_count, plan_adjacent)
