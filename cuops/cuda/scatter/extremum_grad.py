"""The gradient of a scatter minimum or maximum, with the kernels of `scatter/extremum_grad.cu`."""

import functools

import cupy

from cuops.core.dtypes import get_unsigned_dtype, int32, int64
from cuops.core.integer_math import ceil_div
from cuops.core.primitive import register_planner
from cuops.core.spec import Array, Layout, Plan, replace_extent
from cuops.cuda.memory import Workspace, fill_zeros
from cuops.cuda.scatter.accumulators import uint8
from cuops.cuda.scatter.block_tables import (
    BATCH_SIZE,
    VECTOR_WIDTH,
    choose_item_tiling,
    choose_target_dtype,
    compute_vector_mask,
    fit_cache_table,
)
from cuops.cuda.scatter.target_passes import plan_target_pass
from cuops.cuda.slice_tiling import find_slices, get_byte_strides
from cuops.cuda.tuning import scatter as tuning
from cuops.ops.scatter.primitives import SCATTER_EXTREMUM_GRAD, SCATTER_EXTREMUM_X_GRAD

_FILE = "scatter/extremum_grad.cu"


@register_planner(SCATTER_EXTREMUM_GRAD, "cuda")
def plan_scatter_extremum_grad(
    x: Layout,
    index: Layout,
    src: Layout,
    extrema: Layout,
    grad: Layout,
    axis: int,
    include_self: bool,
    *,
    with_src_grad: bool = True,
) -> Plan:
    dtype = x.dtype
    extent = x.shape[axis]
    length = index.shape[axis]
    count_dtype = int32 if length < 2**31 - 1 else int64
    target_dtype = choose_target_dtype(x, axis)
    src_grad = Layout.from_shape(src.shape, dtype)
    dense = Layout.from_shape(x.shape, uint8)
    # One byte for each batch of each slice. Vectorized slices use their bytes as one word.
    masks = Layout.from_shape(replace_extent(src.shape, axis, ceil_div(length, BATCH_SIZE)), uint8)
    src_slices, grad_slices = (
        find_slices(src_grad, axis, [*map(get_byte_strides, (index, items, extrema, dense, masks))])
        for items in (src, src_grad)
    )
    is_vectorized = dtype.itemsize <= 4 and src_slices.can_vectorize(
        VECTOR_WIDTH, src, extrema, dense
    )
    width = VECTOR_WIDTH if is_vectorized else 1

    tiling = choose_item_tiling(src_slices, width)
    table = fit_cache_table(tiling, width * count_dtype.itemsize + target_dtype.itemsize, width)
    count_ties = tiling.plan_launch(
        _FILE,
        "count_ties",
        (dtype, index.dtype, count_dtype, width, target_dtype),
        table.params,
        extent,
        compute_vector_mask(tiling.slices, index, src),
        shared_bytes=table.nbytes,
    )

    strides = [*map(get_byte_strides, (x, extrema, grad))]
    divide_target_grads = plan_target_pass(
        _FILE, "divide_target_grads", (dtype, count_dtype), x.shape, strides, int(include_self)
    )

    tiling = choose_item_tiling(grad_slices, width)
    chunk_size = tiling.lane_count * BATCH_SIZE * tuning.MIN_BATCHES_PER_THREAD
    gather_tie_grads = tiling._replace(chunk_size=chunk_size).plan_launch(
        _FILE,
        "gather_tie_grads",
        (get_unsigned_dtype(dtype), index.dtype, width),
        extent,
        compute_vector_mask(tiling.slices, index, src_grad),
    )

    workspace = Workspace()
    count_bytes = x.size * count_dtype.itemsize
    workspace.reserve(count_bytes)
    grads_offset = workspace.reserve(x.size * dtype.itemsize)
    masks_offset = workspace.reserve(masks.size if with_src_grad else 0)

    def run_extremum_grad(
        old_values: Array, indices: Array, items: Array, result: Array, result_grad: Array
    ) -> tuple[Array, ...]:
        x_grad = cupy.ndarray(x.shape, dtype)
        memory = workspace.allocate()
        tie_counts = memory.ptr
        tie_grads = tie_counts + grads_offset
        tie_masks = tie_counts + masks_offset if with_src_grad else None
        fill_zeros(memory, count_bytes)
        count_ties(indices, items, result, tie_counts, tie_masks)
        divide_target_grads(old_values, result, result_grad, tie_counts, tie_grads, x_grad)
        if not with_src_grad:
            return (x_grad,)
        item_grads = cupy.ndarray(src.shape, dtype)
        gather_tie_grads(indices, tie_masks, tie_grads, item_grads)
        return x_grad, item_grads

    return run_extremum_grad


register_planner(SCATTER_EXTREMUM_X_GRAD, "cuda")(
    functools.partial(plan_scatter_extremum_grad, with_src_grad=False)
)
