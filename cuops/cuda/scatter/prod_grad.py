"""The gradient of a scatter product, with the kernels of `scatter/prod_grad.cu`."""

import functools

import cupy

from cuops.core.dtypes import bool_
from cuops.core.primitive import register_planner
from cuops.core.spec import Array, Layout, Plan
from cuops.cuda.memory import Workspace
from cuops.cuda.params import mirror_constant
from cuops.cuda.scatter.block_tables import (
    BATCH_SIZE,
    choose_item_tiling,
    choose_target_dtype,
    compute_vector_mask,
    fit_cache_table,
)
from cuops.cuda.scatter.target_passes import plan_target_pass
from cuops.cuda.slice_tiling import find_slices, get_byte_strides
from cuops.cuda.tuning import scatter as tuning
from cuops.ops.segment.prod_grad import SCATTER_PROD_GRAD, compute_scatter_prod_grads_by_sort

_FILE = "scatter/prod_grad.cu"
_PRODUCT_BYTES = mirror_constant(_FILE, "sizeof(PackedProduct)", 16)


@register_planner(SCATTER_PROD_GRAD, "cuda")
def plan_scatter_prod_grad(
    grad: Layout, index: Layout, src: Layout, old: Layout | None, axis: int, is_deterministic: bool
) -> Plan:
    if is_deterministic or not grad.size or not index.size:
        return functools.partial(compute_scatter_prod_grads_by_sort, axis=axis)
    dtype = src.dtype
    extent = grad.shape[axis]
    target_dtype = choose_target_dtype(grad, axis)
    src_grad = Layout.from_shape(src.shape, dtype)
    arrays = (index, src, grad, Layout.from_shape(grad.shape, bool_), src_grad)
    tiling = choose_item_tiling(find_slices(src_grad, axis, [*map(get_byte_strides, arrays)]))
    vector_mask = compute_vector_mask(tiling.slices, *arrays)

    strides = [*map(get_byte_strides, (old or grad, grad))]
    initialize_products, write_old_grads = (
        plan_target_pass(_FILE, name, (dtype,), grad.shape, strides)
        for name in ("initialize_products", "write_old_grads")
    )
    table = fit_cache_table(tiling, _PRODUCT_BYTES + target_dtype.itemsize, 1)
    template_arguments = dtype, index.dtype, target_dtype
    multiply_items = tiling.plan_launch(
        _FILE,
        "multiply_items",
        template_arguments,
        table.params,
        extent,
        vector_mask,
        shared_bytes=table.nbytes,
    )
    chunk_size = tiling.lane_count * BATCH_SIZE * tuning.MIN_BATCHES_PER_THREAD
    write_item_grads = tiling._replace(chunk_size=chunk_size).plan_launch(
        _FILE, "write_item_grads", template_arguments, extent, vector_mask
    )
    workspace = Workspace()
    workspace.reserve(grad.size * _PRODUCT_BYTES)

    def run_prod_grad(
        result_grad: Array, indices: Array, items: Array, old_values: Array
    ) -> tuple[Array, ...]:
        item_grads = cupy.ndarray(src.shape, dtype)
        products = workspace.allocate()
        initialize_products(old_values, products.ptr)
        multiply_items(indices, items, products.ptr)
        write_item_grads(indices, items, result_grad, products.ptr, item_grads)
        if old is None:
            return (item_grads,)
        old_grads = cupy.ndarray(grad.shape, dtype)
        write_old_grads(old_values, result_grad, products.ptr, old_grads)
        return item_grads, old_grads

    return run_prod_grad
