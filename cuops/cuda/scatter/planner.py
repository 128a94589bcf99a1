"""The choice among the scatter-reduce algorithms of `scatter/scatter.cu`."""

from collections.abc import Callable
from typing import NamedTuple

import cupy
import numpy as np

from cuops.core.dtypes import DType, float32, float64, int64, is_complex, is_float
from cuops.core.integer_math import ceil_div
from cuops.core.primitive import register_planner
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Layout, Plan, replace_extent
from cuops.cuda.device_properties import get_device_properties
from cuops.cuda.index_check import allocate_status_word, check_status
from cuops.cuda.params import mirror_constant
from cuops.cuda.scatter.accumulators import AccumulatorConfig, choose_config, refine_config
from cuops.cuda.scatter.block_tables import (
    VECTOR_WIDTH,
    choose_item_tiling,
    choose_target_dtype,
    compute_vector_mask,
    fit_cache_table,
    fit_privatized_table,
)
from cuops.cuda.scatter.target_passes import (
    SCATTER_FILE,
    plan_clear,
    plan_copy,
    plan_finalize,
    plan_table_merge,
)
from cuops.cuda.scatter.workspace import (
    MAX_HASH_SLOTS,
    ScatterWorkspace,
    TargetKeys,
    pack_workspace_params,
)
from cuops.cuda.slice_tiling import (
    Launcher,
    SharedTable,
    Slices,
    SliceTiling,
    Strides,
    count_stored_elements,
    find_slices,
    get_byte_strides,
    tile_for_streaming,
    tile_with_tables,
)
from cuops.cuda.tuning import scatter as tuning
from cuops.ops.scatter.in_place import (
    MIN_SPARSE_TARGETS_PER_ITEM,
    SCATTER_IN_PLACE,
    plan_compacted_scatter,
)
from cuops.ops.scatter.primitives import SCATTER, plan_complex_scatter

_KEY_ARRAY = mirror_constant(SCATTER_FILE, "KEY_ARRAY", 4)
_RUN_LENGTH_BYTES = mirror_constant(SCATTER_FILE, "sizeof(RunLength)", 4)


class _Operands(NamedTuple):
    x: Layout
    indices: Layout
    src: Layout
    axis: int
    extent: int  # of x along `axis`
    returns_counts: bool

    def find_item_slices(self, accumulator_dtype: DType, *other_arrays: Strides) -> Slices:
        """Slices in the memory order of src or the index, or in C order if both are broadcast."""
        accumulators = Layout.from_shape(self.x.shape, accumulator_dtype)
        arrays = [*map(get_byte_strides, (self.indices, self.src, accumulators)), *other_arrays]
        for layout in (self.src, self.indices):
            if count_stored_elements(layout) == layout.size:
                return find_slices(layout, self.axis, arrays)
        return find_slices(Layout.from_shape(self.src.shape, self.src.dtype), self.axis, arrays)

    def can_vectorize(self, accumulator_dtype: DType, *other_arrays: Strides) -> bool:
        """Whether one thread can take several adjacent slices that share their indices."""
        slices = self.find_item_slices(accumulator_dtype, *other_arrays)
        return tuning.USE_SLICE_VECTORS and slices.can_vectorize(
            VECTOR_WIDTH, self.src, Layout.from_shape(self.x.shape, accumulator_dtype)
        )

    def make_workspace(
        self, config: AccumulatorConfig, *, is_sparse: bool = False
    ) -> ScatterWorkspace:
        keys = TargetKeys(self.x, self.indices, self.axis)
        return ScatterWorkspace(keys, self.indices.size, config, is_sparse=is_sparse)


@register_planner(SCATTER, "cuda")
def plan_scatter(
    x: Layout,
    index: Layout,
    src: Layout,
    axis: int,
    reduction: Reduction,
    include_self: bool,
    check: bool,
    returns_counts: bool = False,
) -> Plan:
    """With `returns_counts`, a mean that computes dense item counts also returns them."""
    if is_complex(x.dtype):
        return plan_complex_scatter(SCATTER, (axis, reduction, include_self, check))
    extent = x.shape[axis]
    length = index.shape[axis]
    operands = _Operands(x, index, src, axis, extent, returns_counts)
    config = choose_config(x.dtype, reduction, length, include_self=include_self)
    config = refine_config(config, length, extent, is_vectorizable=operands.can_vectorize(float32))
    # These plans take the status word as an optional last argument.
    run_scatter = _plan_block_exclusive(operands, config) or _plan_global_atomics(operands, config)

    def run_checked(*arrays: Array) -> tuple[Array, ...]:
        status = allocate_status_word(index.dtype)
        results = run_scatter(*arrays, status)
        check_status(status, extent)
        return results

    return run_checked if check else run_scatter


@register_planner(SCATTER_IN_PLACE, "cuda")
def plan_scatter_in_place(
    x: Layout,
    index: Layout,
    src: Layout,
    axis: int,
    reduction: Reduction,
    include_self: bool,
    check: bool,
    is_deterministic: bool,
) -> Plan:
    """Accumulators in a hash table, which is merged into x once the indices have been checked."""
    extent = x.shape[axis]
    length = index.shape[axis]
    operands = _Operands(x, index, src, axis, extent, returns_counts=False)
    config = choose_config(x.dtype, reduction, length, include_self=include_self)
    if is_float(x.dtype) and reduction.is_linear:  # a hash table has no narrow accumulators
        is_vectorizable = operands.can_vectorize(float32)
        config = refine_config(config, length, extent, is_vectorizable=is_vectorizable)
    config = _remove_flags(config)
    workspace = operands.make_workspace(config, is_sparse=True)
    slot_count = workspace.sparse_table.slot_count
    if is_deterministic or slot_count == MAX_HASH_SLOTS:
        return plan_compacted_scatter(
            cupy, x, index, axis, reduction, include_self, check, is_deterministic
        )
    fill_table = _plan_table_fill(operands, config, workspace)
    merge_table = plan_table_merge(x, config, workspace.keys, slot_count, workspace.params)

    def run_hashed(array: Array, indices: Array, items: Array) -> tuple[Array]:
        status = allocate_status_word(index.dtype) if check else None
        memory = fill_table(indices, items, status)
        if check:
            check_status(status, extent)
        merge_table(memory.ptr, array)
        return (array,)

    return run_hashed


def _remove_flags(config: AccumulatorConfig) -> AccumulatorConfig:
    """For the in-place and sparse algorithms, which know which targets had items without a flag."""
    return config if config.reduction is Reduction.MEAN else config._replace(count_dtype=None)


def _plan_block_exclusive(operands: _Operands, config: AccumulatorConfig) -> Plan | None:
    """One launch, in which a block has all items and targets of its slices; None if too large."""
    x, index, _, axis, extent, _ = operands
    if not tuning.USE_BLOCK_EXCLUSIVE or replace_extent(index.shape, axis, extent) != x.shape:
        return None
    unused = (0,) * x.ndim
    slices = operands.find_item_slices(x.dtype, get_byte_strides(x), unused, unused)
    slot_bytes = _compute_slot_bytes(config)
    fitted = tile_with_tables(slices, max(slices.length, extent), extent, slot_bytes)
    if fitted is None or choose_item_tiling(slices).chunk_size < slices.length:
        return None
    tiling, table = fitted
    table = fit_privatized_table(tiling, extent, slot_bytes) or table
    scatter_items = _bind_scatter_items(
        operands, config, tiling, table, pack_workspace_params(), "BLOCK_EXCLUSIVE"
    )

    def run_block_exclusive(
        old_values: Array, indices: Array, items: Array, status: Array = None
    ) -> tuple[Array]:
        result = cupy.ndarray(x.shape, x.dtype)
        scatter_items(old_values, indices, items, result, None, status)
        return (result,)

    return run_block_exclusive


def _plan_global_atomics(operands: _Operands, config: AccumulatorConfig) -> Plan:
    x, index, src, *_ = operands
    unflagged = _remove_flags(config)
    # In place, resetting the targets and adding the wide sums would be one launch each.
    prefers_hashing = (
        config.flush_interval
        and not config.include_self
        and index.size * MIN_SPARSE_TARGETS_PER_ITEM <= x.size
    )
    is_result_sized = config.global_dtype.itemsize == x.dtype.itemsize
    if unflagged.count_dtype is None and is_result_sized and not prefers_hashing:
        if config.include_self or index.size * tuning.MIN_SPARSE_SAVING_RATIO <= x.size:
            return _plan_in_place(operands, unflagged)
        return _plan_dense(operands, config)
    workspace = operands.make_workspace(unflagged, is_sparse=True)
    dense_bytes = operands.make_workspace(config).nbytes + x.size * config.global_dtype.itemsize
    array_bytes = x.size * x.dtype.itemsize + sum(
        count_stored_elements(layout) * layout.dtype.itemsize for layout in (x, index, src)
    )
    # Hashing is slower, so it must save much memory, unless a dense workspace exceeds its limit.
    min_saving = 1 if dense_bytes > 2 * array_bytes else tuning.MIN_SPARSE_SAVING_RATIO
    if (
        workspace.nbytes * min_saving <= dense_bytes
        and workspace.sparse_table.slot_count < MAX_HASH_SLOTS
    ):
        return _plan_sparse(operands, unflagged, workspace)
    return _plan_dense(operands, config)


def _plan_in_place(operands: _Operands, config: AccumulatorConfig) -> Plan:
    """Atomics on a copy of x, which access only the targets that have items."""
    x = operands.x
    workspace = operands.make_workspace(config)
    allocate_result = _plan_result_allocation(x, config)
    copy_targets = plan_copy(x)
    scatter_items = _plan_scatter_items(operands, config, workspace)
    reset_targets = None
    if not config.include_self:
        tiling = tile_for_streaming(operands.find_item_slices(config.global_dtype))
        template_arguments = config.reducer, operands.indices.dtype
        reset_targets = tiling.plan_launch(
            SCATTER_FILE, "reset_indexed_targets", template_arguments, operands.extent
        )
    add_wide_sums = None
    if config.flush_interval:  # the `WideSumTable` is merged like a sparse float64 sum
        wide_config = AccumulatorConfig(Reduction.SUM, True, x.dtype, float64, float64, float64)
        table = workspace.wide_sum_table
        add_wide_sums = plan_table_merge(
            Layout.from_shape(x.shape, x.dtype),
            wide_config,
            workspace.keys,
            table.slot_count,
            pack_workspace_params(table),
        )

    def run_in_place(
        old_values: Array, indices: Array, items: Array, status: Array = None
    ) -> tuple[Array]:
        result = allocate_result()
        memory = workspace.allocate_zeroed() if add_wide_sums else None
        pointer = memory.ptr if memory else None
        copy_targets(old_values, result)
        if reset_targets:
            reset_targets(indices, result)
        scatter_items(None, indices, items, result, pointer, status)
        if add_wide_sums:
            add_wide_sums(pointer, result)
        return (result,)

    return run_in_place


def _plan_sparse(
    operands: _Operands, config: AccumulatorConfig, workspace: ScatterWorkspace
) -> Plan:
    """Atomics on accumulators in a hash table, which is then merged into a copy of x."""
    x = operands.x
    copy_targets = plan_copy(x)
    fill_table = _plan_table_fill(operands, config, workspace)
    merge_table = plan_table_merge(
        Layout.from_shape(x.shape, x.dtype),
        config,
        workspace.keys,
        workspace.sparse_table.slot_count,
        workspace.params,
    )

    def run_sparse(
        old_values: Array, indices: Array, items: Array, status: Array = None
    ) -> tuple[Array]:
        result = cupy.ndarray(x.shape, x.dtype)
        memory = fill_table(indices, items, status)
        copy_targets(old_values, result)
        merge_table(memory.ptr, result)
        return (result,)

    return run_sparse


def _plan_table_fill(
    operands: _Operands, config: AccumulatorConfig, workspace: ScatterWorkspace
) -> Callable[[Array, Array, Array], cupy.cuda.MemoryPointer]:
    """The function takes index, src and the status word, and returns the filled workspace."""
    table = workspace.sparse_table
    clear_accumulators = None
    if not config.reduction.is_linear:  # sums start from the zeroed workspace
        clear_accumulators = plan_clear(config, table.slot_count * table.broadcast_count)
    scatter_items = _plan_scatter_items(operands, config, workspace)

    def fill_table(indices: Array, items: Array, status: Array) -> cupy.cuda.MemoryPointer:
        memory = workspace.allocate_zeroed()
        if clear_accumulators:
            clear_accumulators(memory.ptr + table.accumulators_offset, None)
        scatter_items(None, indices, items, None, memory.ptr, status)
        return memory

    return fill_table


def _plan_dense(operands: _Operands, config: AccumulatorConfig) -> Plan:
    """Atomics on an accumulator for every target, which a last pass combines with x."""
    x = operands.x
    workspace = operands.make_workspace(config)
    allocate_result = _plan_result_allocation(x, config)
    clear_accumulators = plan_clear(config, x.size, workspace.nbytes)
    scatter_items = _plan_scatter_items(operands, config, workspace)
    finalize_targets = plan_finalize(x, config, workspace.keys, workspace.params)
    aliases_result = config.global_dtype.itemsize == x.dtype.itemsize
    offset = workspace.reserve(0 if aliases_result else x.size * config.global_dtype.itemsize)

    def run_dense(
        old_values: Array, indices: Array, items: Array, status: Array = None
    ) -> tuple[Array, ...]:
        result = allocate_result()
        memory = workspace.allocate()
        accumulators = result if aliases_result else memory.ptr + offset
        clear_accumulators(accumulators, memory.ptr)
        scatter_items(None, indices, items, accumulators, memory.ptr, status)
        finalize_targets(old_values, accumulators, memory.ptr, result)
        if operands.returns_counts:
            counts = cupy.ndarray(workspace.keys.shape, config.count_dtype, memory).astype(int64)
            return result, cupy.broadcast_to(counts, x.shape)
        return (result,)

    return run_dense


def _plan_result_allocation(x: Layout, config: AccumulatorConfig) -> Callable[[], Array]:
    """Narrow accumulators are swapped in 32-bit words, so their result is padded to a whole one."""
    shape, dtype, *_ = x
    nbytes = x.size * dtype.itemsize
    if config.global_dtype.itemsize < 4 and nbytes % 4:
        return lambda: cupy.ndarray(shape, dtype, cupy.cuda.alloc(4 * ceil_div(nbytes, 4)))
    return lambda: cupy.ndarray(shape, dtype)


def _plan_scatter_items(
    operands: _Operands, config: AccumulatorConfig, workspace: ScatterWorkspace
) -> Launcher:
    """Choose the vector width, the tiling and the aggregation mode for global accumulators."""
    x, _, _, axis, extent, _ = operands
    dtype = config.global_dtype
    other_arrays = [(0,) * x.ndim] * 3  # zero strides let more axes merge
    if workspace.nbytes:
        other_arrays[1:] = workspace.keys.strides, workspace.keys.broadcast_strides
    slices = operands.find_item_slices(dtype, *other_arrays)
    # Without a vector atomic or a filtering load, adjacent threads should access adjacent targets.
    if config.reduction.is_linear:
        has_vector_access = dtype.itemsize < 4 or (
            dtype == float32 and get_device_properties().arch >= 90
        )
    else:
        has_vector_access = config.reduction.is_extremum and dtype.itemsize <= 4
    is_vectorized = (
        has_vector_access
        and operands.can_vectorize(dtype, *other_arrays)
        and not slices.other_axes[0].strides[_KEY_ARRAY]
    )
    width = VECTOR_WIDTH if is_vectorized else 1

    is_sparse = workspace.sparse_table.slot_count > 0
    # A thread stalls on each hash slot that it claims, so that mode uses more threads.
    tiling = choose_item_tiling(slices, width, 1 if is_sparse else tuning.MIN_BATCHES_PER_THREAD)
    slot_bytes = _compute_slot_bytes(config, width)
    mode = "PRIVATIZED"
    table = None
    if extent * tuning.MIN_ITEMS_PER_PRIVATIZED_SLOT <= tiling.chunk_size and not is_sparse:
        table = fit_privatized_table(tiling, extent, slot_bytes)
    if not table:
        dense_mode = "SHARED_CACHE" if tuning.MIN_CACHE_ENTRIES else "GLOBAL_ATOMICS"
        mode = "GLOBAL_HASH" if is_sparse else dense_mode
        slot_bytes += choose_target_dtype(x, axis).itemsize
        table = fit_cache_table(
            tiling, slot_bytes, width, filters_atomics=config.reduction.is_extremum
        )
    return _bind_scatter_items(operands, config, tiling, table, workspace.params, mode, width)


def _bind_scatter_items(
    operands: _Operands,
    config: AccumulatorConfig,
    tiling: SliceTiling,
    table: SharedTable,
    workspace_params: np.void,
    mode: str,
    width: int = 1,
) -> Launcher:
    """The launcher takes x, index, src, the accumulators, the workspace and the status word."""
    x, index, src, axis, extent, _ = operands
    return tiling.plan_launch(
        SCATTER_FILE,
        "scatter_items",
        (*config.template_arguments, index.dtype, mode, width, choose_target_dtype(x, axis)),
        table.params,
        workspace_params,
        extent,
        compute_vector_mask(tiling.slices, index, src),
        int(config.include_self),
        shared_bytes=table.nbytes,
    )


def _compute_slot_bytes(config: AccumulatorConfig, width: int = 1) -> int:
    count_bytes = 0 if config.count_dtype is None else _RUN_LENGTH_BYTES
    return width * config.shared_dtype.itemsize + count_bytes
