"""Planners for the kernels of `gather/gather.cu`, which copy elements by index."""

import math

import cupy

from cuops.core.arrays import restore_broadcast
from cuops.core.dtypes import DType, int32, int64
from cuops.core.primitive import register_planner
from cuops.core.spec import Array, Layout, Plan, replace_extent
from cuops.cuda.axes import VECTOR_BYTES
from cuops.cuda.index_check import allocate_status_word, check_status
from cuops.cuda.memory import fill_zeros
from cuops.cuda.slice_tiling import (
    NO_TABLE,
    Slices,
    Strides,
    find_slices,
    get_byte_strides,
    get_flat_strides,
    tile_for_streaming,
    tile_with_tables,
)
from cuops.cuda.tuning import gather as tuning
from cuops.ops.gather import GATHER, RESOLVE_INDICES, SCATTER_UNIQUE

_FILE = "gather/gather.cu"


@register_planner(GATHER, "cuda")
def plan_gather(x: Layout, index: Layout, axis: int, check: bool) -> Plan:
    shape = index.shape
    dtype = x.dtype
    extent = x.shape[axis]
    slices, word_bytes = _find_word_slices(axis, index, x, shape)
    kernel, grid, block, params = tile_for_streaming(slices).prepare_launch(
        _FILE, "gather_elements", (word_bytes, index.dtype)
    )

    def run_gather(array: Array, indices: Array) -> tuple[Array]:
        status = allocate_status_word(index.dtype) if check else None
        result = cupy.ndarray(shape, dtype)
        kernel(grid, block, (params, extent, array, indices, result, status))
        if check:
            check_status(status, extent)
        return (result,)

    return run_gather


@register_planner(SCATTER_UNIQUE, "cuda")
def plan_scatter_unique(
    values: Layout, index: Layout, axis: int, extent: int, is_permutation: bool
) -> Plan:
    shape = replace_extent(values.shape, axis, extent)
    dtype = values.dtype
    slices, word_bytes = _find_word_slices(axis, index, values, shape)
    staging = None
    if extent * word_bytes <= slices.length * tuning.MAX_STAGED_BYTES_PER_VALUE:
        staging = tile_with_tables(slices, slices.length, extent, word_bytes)
    tiling, table = staging or (tile_for_streaming(slices), NO_TABLE)
    kernel, grid, block, params = tiling.prepare_launch(
        _FILE, "scatter_unique", (word_bytes, bool(staging))
    )
    needs_memset = not staging and not is_permutation

    def run_scatter_unique(items: Array, indices: Array) -> tuple[Array]:
        result = cupy.ndarray(shape, dtype)
        if needs_memset:
            fill_zeros(result.data, result.nbytes)
        kernel(grid, block, (params, table.params, extent, items, indices, result), table.nbytes)
        return (result,)

    return run_scatter_unique


@register_planner(RESOLVE_INDICES, "cuda")
def plan_resolve_indices(index: Layout, extent: int, check: bool, wrap_negative: bool) -> Plan:
    shape = tuple(n if stride else 1 for n, stride in zip(index.shape, index.strides, strict=True))
    # A leading axis of extent 1 gives a 0-d index a slice.
    stored = index._replace(shape=(1, *shape), strides=(0, *index.strides))
    axis = stored.shape.index(max(stored.shape))
    strides = replace_extent((0,) * stored.ndim, axis, 1)
    convert_indices = _plan_index_conversion(
        stored, axis, strides, extent, extent, int64, check=check, wrap_negative=wrap_negative
    )
    return lambda indices: (
        restore_broadcast(convert_indices(indices)[0].reshape(shape), index.shape),
    )


def plan_flatten_indices(shape: tuple[int, ...], index: Layout, axis: int, *, check: bool) -> Plan:
    """Convert `index` to flat indices of an array of `shape`, with its size if out of range."""
    size = math.prod(shape)
    dtype = int32 if size < 2**31 else int64
    return _plan_index_conversion(
        index, axis, get_flat_strides(shape), shape[axis], size, dtype, check=check
    )


def _plan_index_conversion(
    index: Layout,
    axis: int,
    source_strides: Strides,
    extent: int,
    invalid_index: int,
    dtype: DType,
    *,
    check: bool,
    wrap_negative: bool = True,
) -> Plan:
    """Element offsets under `source_strides`, or `invalid_index` if out of range."""
    result = Layout.from_shape(index.shape, dtype)
    strides = get_byte_strides(index), source_strides, get_byte_strides(result)
    tiling = tile_for_streaming(find_slices(result, axis, strides))
    kernel, grid, block, params = tiling.prepare_launch(
        _FILE, "flatten_indices", (dtype, index.dtype, wrap_negative)
    )

    def run_conversion(indices: Array) -> tuple[Array]:
        status = allocate_status_word(index.dtype) if check else None
        flat_indices = cupy.ndarray(result.shape, dtype)
        kernel(grid, block, (params, extent, invalid_index, indices, flat_indices, status))
        if check:
            check_status(status, extent)
        return (flat_indices,)

    return run_conversion


def _find_word_slices(
    axis: int, index: Layout, source: Layout, result_shape: tuple[int, ...]
) -> tuple[Slices, int]:
    """The slices, vectorized into the widest words that share an index, and a word's bytes."""
    result = Layout.from_shape(result_shape, source.dtype)
    strides = [*map(get_byte_strides, (index, source, result))]
    slices = find_slices(Layout.from_shape(index.shape, index.dtype), axis, strides)
    width = VECTOR_BYTES // source.dtype.itemsize
    while width > 1 and not slices.can_vectorize(width, source, result):
        width //= 2
    return slices.vectorize(width), width * source.dtype.itemsize
