"""Launches of the kernels that initialize and finalize a scatter's targets."""

import math

import numpy as np

from cuops.core.integer_math import ceil_div
from cuops.core.spec import Layout
from cuops.cuda.axes import VECTOR_BYTES, merge_axes, pack_indexer
from cuops.cuda.compiler import load_kernel
from cuops.cuda.device_properties import make_grid
from cuops.cuda.params import mirror_constant
from cuops.cuda.scatter.accumulators import AccumulatorConfig
from cuops.cuda.scatter.block_tables import VECTOR_WIDTH
from cuops.cuda.scatter.workspace import TargetKeys
from cuops.cuda.slice_tiling import (
    Launcher,
    Strides,
    TemplateArguments,
    bind_kernel,
    find_slices,
    get_byte_strides,
    make_axes,
    tile_for_streaming,
)
from cuops.cuda.tuning import scatter as tuning

SCATTER_FILE = "scatter/scatter.cu"
_TARGETS_PER_THREAD = mirror_constant(SCATTER_FILE, "TARGETS_PER_THREAD", 4)


def plan_copy(x: Layout) -> Launcher:
    """The launcher takes x and the result."""
    shape = x.shape
    strides = get_byte_strides(x)
    word_bytes = x.dtype.itemsize
    if x.is_contiguous and not x.misalignment and x.size * word_bytes % VECTOR_BYTES == 0:
        shape = (x.size * word_bytes // VECTOR_BYTES,)
        strides = (VECTOR_BYTES,)
        word_bytes = VECTOR_BYTES
    return plan_target_pass(SCATTER_FILE, "copy_targets", [word_bytes], shape, [strides])


def plan_clear(config: AccumulatorConfig, target_count: int, zeroed_bytes: int = 0) -> Launcher:
    """The launcher takes the accumulators, and a workspace whose first `zeroed_bytes` it clears."""
    kernel = load_kernel(SCATTER_FILE, "clear_accumulators", config.reducer)
    counts = target_count, zeroed_bytes // 8
    return bind_kernel(kernel, *_choose_grid_and_block(max(counts)), counts)


def plan_finalize(
    x: Layout, config: AccumulatorConfig, keys: TargetKeys, tables: np.void
) -> Launcher:
    """The launcher takes x, the accumulators, the workspace and the result."""
    unused = (0,) * x.ndim  # zero strides let more axes merge
    strides = [
        get_byte_strides(x),
        unused if config.count_dtype is None and not config.flush_interval else keys.strides,
        keys.broadcast_strides if config.flush_interval else unused,
    ]
    arguments = tables, int(config.include_self)
    return plan_target_pass(
        SCATTER_FILE, "finalize_targets", config.template_arguments, x.shape, strides, *arguments
    )


def plan_table_merge(
    result: Layout, config: AccumulatorConfig, keys: TargetKeys, slot_count: int, tables: np.void
) -> Launcher:
    """The launcher takes the workspace and the result."""
    result_strides = tuple(stride // result.dtype.itemsize for stride in get_byte_strides(result))
    table = Layout.from_shape((slot_count, *keys.broadcast_shape), config.global_dtype)
    slices = find_slices(table, 0, [(0, *keys.broadcast_strides), (0, *result_strides)])
    key_axes = merge_axes(reversed(make_axes(keys.shape, [result_strides])))
    # Each run of `width` slices is then an aligned vector in both the table and the result.
    width = VECTOR_WIDTH
    inner_extent, inner_strides = slices.other_axes[0]
    is_aligned = result.is_contiguous and not result.misalignment and inner_extent % width == 0
    if not (tuning.USE_SLICE_VECTORS and is_aligned and inner_strides == (1, 1)):
        width = 1
    return tile_for_streaming(slices.vectorize(width)).plan_launch(
        SCATTER_FILE,
        "merge_hash_table",
        (*config.template_arguments, width, len(key_axes)),
        pack_indexer(key_axes, 1, len(key_axes)),
        tables,
        int(config.include_self),
    )


def plan_target_pass(
    file: str,
    name: str,
    template_arguments: TemplateArguments,
    shape: tuple[int, ...],
    arrays: list[Strides],
    *arguments: object,
) -> Launcher:
    """Bind a kernel that takes an indexer of `arrays`, the target count, then `arguments`."""
    axes = merge_axes(reversed(make_axes(shape, arrays)))
    kernel = load_kernel(file, name, *template_arguments, len(axes))
    target_count = math.prod(shape)
    grid, block = _choose_grid_and_block(target_count)
    indexer = pack_indexer(axes, len(arrays), len(axes))
    return bind_kernel(kernel, grid, block, (indexer, target_count, *arguments))


def _choose_grid_and_block(target_count: int) -> tuple[tuple[int], tuple[int]]:
    thread_count = tuning.MAX_BLOCK_THREADS
    return make_grid(ceil_div(target_count, thread_count * _TARGETS_PER_THREAD)), (thread_count,)
