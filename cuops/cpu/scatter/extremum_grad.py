"""The gradient of a scatter minimum or maximum, divided equally among ties."""

import numpy as np

from cuops.core.dtypes import bool_
from cuops.core.integer_math import ceil_div
from cuops.core.primitive import register_planner
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Layout, Plan
from cuops.cpu import tuning
from cuops.cpu.gather import plan_gather
from cuops.cpu.keys import apply_mask, find_ties
from cuops.cpu.reduce.planner import divide_by_counts
from cuops.cpu.scatter.planner import plan_scatter
from cuops.cpu.tiling import fill_by_tiles, map_by_tiles
from cuops.ops.gather import gather
from cuops.ops.scatter.primitives import SCATTER_EXTREMUM_GRAD, SCATTER_EXTREMUM_X_GRAD, scatter


@register_planner(SCATTER_EXTREMUM_GRAD, "cpu")
def plan_scatter_extremum_grad(
    x: Layout,
    index: Layout,
    src: Layout,
    extrema: Layout,
    grad: Layout,
    axis: int,
    include_self: bool,
) -> Plan:
    counts = Layout.from_shape(x.shape, np.min_scalar_type(index.shape[axis] + 1))
    count_ties = plan_scatter(counts, index, src, axis, Reduction.SUM, True, False)
    gather_extrema = plan_gather(extrema, index, axis, False)
    gather_tie_grads = plan_gather(Layout.from_shape(x.shape, x.dtype), index, axis, False)

    def run_extremum_grad(
        old_values: Array, indices: Array, items: Array, result: Array, result_grad: Array
    ) -> tuple[Array, Array]:
        is_tied = map_by_tiles(
            find_ties, index.shape, bool_, items, *gather_extrema(result, indices)
        )
        (tie_counts,) = count_ties(np.broadcast_to(counts.dtype.type(0), x.shape), indices, is_tied)
        tie_grads, x_grad = _divide_target_grads(
            old_values, result, result_grad, tie_counts, include_self=include_self
        )
        (src_grad,) = gather_tie_grads(tie_grads, indices)
        return x_grad, fill_by_tiles(
            lambda out, mask: apply_mask(out, mask, out), src_grad, is_tied
        )

    return run_extremum_grad


@register_planner(SCATTER_EXTREMUM_X_GRAD, "cpu")
def plan_scatter_extremum_x_grad(
    x: Layout,
    index: Layout,
    src: Layout,
    extrema: Layout,
    grad: Layout,
    axis: int,
    include_self: bool,
) -> Plan:
    length = index.shape[axis]
    count_dtype = np.min_scalar_type(length + 1)
    # Each chunk copies the counts, so it has at least as many items as there are targets.
    chunk_size = ceil_div(length, ceil_div(index.size, max(tuning.TILE_ELEMENTS, x.size)))

    def run_extremum_x_grad(
        old_values: Array, indices: Array, items: Array, result: Array, result_grad: Array
    ) -> tuple[Array]:
        tie_counts = np.zeros(x.shape, count_dtype)
        for start in range(0, length, chunk_size):
            key = (*[slice(None)] * axis, slice(start, start + chunk_size))
            is_tied = find_ties(items[key], gather(result, indices[key], axis)).astype(count_dtype)
            tie_counts = scatter(tie_counts, indices[key], is_tied, axis, Reduction.SUM)
        return _divide_target_grads(
            old_values, result, result_grad, tie_counts, include_self=include_self
        )[1:]

    return run_extremum_x_grad


def _divide_target_grads(
    x: Array, extrema: Array, grad: Array, tie_counts: Array, *, include_self: bool
) -> tuple[Array, Array]:
    """The gradient of each tie of a target, and that of x."""

    def divide_tile(
        tie_grads: Array, x_grad: Array, x: Array, extrema: Array, grad: Array, tie_counts: Array
    ) -> None:
        # Without `include_self`, the old value is the result only if the target had no items.
        is_old_tied = find_ties(x, extrema) if include_self else tie_counts == 0
        divide_by_counts(tie_grads, grad, tie_counts + is_old_tied)
        apply_mask(tie_grads, is_old_tied, x_grad)

    results = np.empty(x.shape, x.dtype), np.empty(x.shape, x.dtype)
    fill_by_tiles(divide_tile, *results, x, extrema, grad, tie_counts)
    return results
