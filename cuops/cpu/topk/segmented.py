"""Top-k within segments: short ones are sorted in batches, and a long one is a dense top-k."""

import functools

import numpy as np

from cuops.core.arrays import get_layout
from cuops.core.dtypes import int64
from cuops.core.primitive import register_planner
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Layout, Plan
from cuops.cpu import tuning
from cuops.cpu.segment.batches import partition_segments
from cuops.cpu.sort.packed_keys import argsort_segments
from cuops.cpu.threads import map_parallel
from cuops.cpu.topk.axis import plan_topk
from cuops.ops.topk.segmented import SEGMENT_TOPK, plan_topk_of_columns


@register_planner(SEGMENT_TOPK, "cpu")
def plan_segment_topk(
    x: Layout, offsets: Layout, order: Layout | None, k: int, largest: bool
) -> Plan:
    plan_flat = functools.partial(_plan_flat, k=k, largest=largest)
    return plan_topk_of_columns(x, offsets, order, plan_flat)


def _plan_flat(x: Layout, offsets: Layout, k: int, largest: bool) -> Plan:
    shape = (offsets.size - 1, k)
    padding = Reduction.from_direction(largest).get_identity(x.dtype)

    def run_topk(array: Array, offsets: Array) -> tuple[Array, Array]:
        def select_batch(batch: tuple[int, int]) -> None:
            first, end = batch
            start = offsets.item(first)
            bounds = offsets[first : end + 1] - start
            items = array[start : start + bounds[-1]]
            if end - first == 1:
                count = min(k, len(items))
                select_row = plan_topk(get_layout(items), count, 0, largest)
                values[first, :count], selected = select_row(items)
                indices[first, :count] = selected + start
                return
            order = argsort_segments(items, bounds, descending=largest)
            counts = np.minimum(bounds[1:] - bounds[:-1], k)
            prefixes = counts.cumsum() - counts
            ranks = np.arange(counts.sum())  # within the batch
            selected = order[ranks + (bounds[:-1] - prefixes).repeat(counts)]
            targets = ranks + (np.arange(first * k, end * k, k) - prefixes).repeat(counts)
            values.ravel()[targets] = items[selected]
            indices.ravel()[targets] = selected + start

        values = np.full(shape, padding)
        indices = np.full(shape, -1, int64)
        map_parallel(select_batch, partition_segments(offsets, tuning.SORT_BATCH_ROWS))
        return values, indices

    return run_topk
