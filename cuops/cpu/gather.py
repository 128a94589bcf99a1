"""Copying elements by index, and the index arithmetic that scatters share."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from cuops.core.arrays import collapse_broadcast, restore_broadcast
from cuops.core.dtypes import int64, uint64
from cuops.core.errors import make_index_error
from cuops.core.primitive import register_planner
from cuops.core.spec import Array, Layout, Plan, replace_extent
from cuops.cpu import tuning
from cuops.cpu.keys import apply_mask, find_max, find_min
from cuops.cpu.threads import map_parallel
from cuops.cpu.tiling import TileIndex, is_small, list_tiles, make_gatherable
from cuops.ops.gather import GATHER, RESOLVE_INDICES, SCATTER_UNIQUE


def resolve_indices(
    indices: Array, extent: int, *, check: bool, wrap_negative: bool = True
) -> tuple[Array, Array | None]:
    """int64 indices in `[0, extent)`, and a mask of the valid ones unless all are valid."""
    resolved = indices.astype(int64, copy=False)
    if find_max(resolved.view(uint64)) < extent:
        return resolved, None
    if wrap_negative and indices.dtype.kind == "i":
        resolved = resolved + (resolved >> 63 & extent)
    is_valid = resolved.view(uint64) < extent
    if is_valid.all():
        return resolved, None
    if check:
        raise make_index_error(indices[~is_valid][0].item(), extent)
    return apply_mask(resolved, is_valid), is_valid


def add_index_fallback(fast_plan: Plan, fallback_plan: Plan, index: Layout) -> Plan:
    """Run `fast_plan`, which leaves bounds checks to NumPy, and `fallback_plan` on IndexError."""

    def run_with_fallback(*arrays: Array) -> tuple[Array, ...]:
        try:
            return fast_plan(*arrays)
        except IndexError:
            pass
        return fallback_plan(*arrays)

    # NumPy would wrap a uint64 index above 2**63 as a negative one.
    return fallback_plan if index.dtype == uint64 else run_with_fallback


def plan_tiles(shape: tuple[int, ...], max_size: int) -> Callable[[], list[TileIndex]]:
    """Defer listing the tiles, so that a result too large to allocate raises MemoryError first."""
    return functools.cache(lambda: list_tiles(shape, max_size))


def make_full_tile(shape: tuple[int, ...]) -> TileIndex:
    return tuple(slice(0, extent) for extent in shape)


def make_coordinates(shape: tuple[int, ...], tile: TileIndex, axis: int) -> list[Array]:
    """The open mesh of a tile in an array of `shape`, with 0 for `axis` and for broadcast axes."""
    return [
        0
        if k == axis or shape[k] == 1
        else np.arange(bounds.start, bounds.stop).reshape(-1, *[1] * (len(tile) - 1 - k))
        for k, bounds in enumerate(tile)
    ]


def flatten_indices(shape: tuple[int, ...], tile: TileIndex, axis: int, indices: Array) -> Array:
    """Convert a tile of indices along `axis` to flat indices of a C-ordered array of `shape`."""
    strides = Layout.from_shape(shape, int64).strides
    offsets = sum(map(operator.mul, make_coordinates(shape, tile, axis), strides))
    indices = indices * strides[axis] if strides[axis] > 1 else indices
    return indices + offsets if isinstance(offsets, np.ndarray) else indices


def plan_flatten(shape: tuple[int, ...], index: Layout, axis: int) -> Callable[[Array], Array]:
    """`flatten_indices` for a whole index, whose broadcast axes off `axis` may be collapsed."""
    if len(shape) == 1:
        return np.asarray
    tile = make_full_tile(index.shape)
    offsets_shape = replace_extent(index.shape, axis, 1)
    if math.prod(offsets_shape) > 4 * tuning.MAX_DIRECT_ELEMENTS:  # too large to keep in a plan
        return lambda indices: np.broadcast_to(
            flatten_indices(shape, tile, axis, indices), index.shape
        )
    offsets = flatten_indices(shape, tile, axis, np.zeros(offsets_shape, int64))
    stride = math.prod(shape[axis + 1 :])
    return lambda indices: np.add(indices * stride if stride > 1 else indices, offsets, order="C")


def make_collapsing_key(index: Layout, axis: int) -> TileIndex:
    """The subscript that collapses the broadcast axes of `index`, other than `axis`."""
    return tuple(
        slice(None if stride or k == axis else 1) for k, stride in enumerate(index.strides)
    )


def is_index_select(x: Layout, index: Layout, axis: int) -> bool:
    """Whether `index` is one vector along `axis`, broadcast over all other axes of `x`."""
    return all(
        k == axis or (index.shape[k] == extent and (extent == 1 or not index.strides[k]))
        for k, extent in enumerate(x.shape)
    )


@register_planner(RESOLVE_INDICES, "cpu")
def plan_resolve_indices(index: Layout, extent: int, check: bool, wrap_negative: bool) -> Plan:
    def run_resolve(indices: Array) -> tuple[Array]:
        resolved, is_valid = resolve_indices(
            np.atleast_1d(collapse_broadcast(indices)),
            extent,
            check=check,
            wrap_negative=wrap_negative,
        )
        resolved = resolved.copy() if is_valid is None else np.where(is_valid, resolved, extent)
        return (restore_broadcast(resolved if index.ndim else resolved.reshape(()), index.shape),)

    return run_resolve


@register_planner(GATHER, "cpu")
def plan_gather(x: Layout, index: Layout, axis: int, check: bool) -> Plan:
    extent = x.shape[axis]
    get_tiles = plan_tiles(index.shape, tuning.TILE_ELEMENTS)
    may_copy = x.size <= 2 * index.size
    takes_rows = (x.is_contiguous or may_copy) and is_index_select(x, index, axis)

    def gather_tile(array: Array, indices: Array, tile: TileIndex, out: Array) -> None:
        indices, is_valid = resolve_indices(collapse_broadcast(indices), extent, check=check)
        if not array.flags.c_contiguous or not array.flags.aligned:  # `take` would copy it whole
            key = make_coordinates(array.shape, tile, axis)
            key[axis] = indices if extent > 1 else 0
            out[...] = array[tuple(key)]
        elif (
            takes_rows
            and indices.size == out.shape[axis]
            and (source := array[replace_extent(tile, axis, slice(None))]).flags.c_contiguous
        ):
            source.take(indices.ravel(), axis, out, "wrap")
        else:
            indices = flatten_indices(array.shape, tile, axis, indices)
            if indices.shape != out.shape:
                indices = np.broadcast_to(indices, out.shape)
            array.take(indices, None, out, "wrap")
        if is_valid is not None:
            np.copyto(out, x.dtype.type(0), where=~is_valid)

    def run_tiled(array: Array, indices: Array) -> tuple[Array]:
        result = np.empty(index.shape, x.dtype)
        array = make_gatherable(array) if may_copy else array
        map_parallel(
            lambda tile: gather_tile(array, indices[tile], tile, result[tile]), get_tiles()
        )
        return (result,)

    if is_small(index):
        coordinates = make_coordinates(x.shape, make_full_tile(index.shape), axis)
        outer_key = coordinates[:axis]
        inner_key = coordinates[axis + 1 :]
        return add_index_fallback(
            lambda array, indices: (np.ascontiguousarray(array[*outer_key, indices, *inner_key]),),
            run_tiled,
            index,
        )
    if index.size > tuning.TILE_ELEMENTS or not may_copy or (takes_rows and x.ndim > 1):
        return run_tiled
    flatten_index = plan_flatten(x.shape, index, axis)
    collapsing_key = make_collapsing_key(index, axis)

    def run_single_tile(array: Array, indices: Array) -> tuple[Array]:
        resolved, is_valid = resolve_indices(indices[collapsing_key], extent, check=check)
        if is_valid is None:
            return (array.take(flatten_index(resolved), mode="wrap"),)
        return run_tiled(array, indices)

    return run_single_tile


@register_planner(SCATTER_UNIQUE, "cpu")
def plan_scatter_unique(
    values: Layout, index: Layout, axis: int, extent: int, is_permutation: bool
) -> Plan:
    shape = replace_extent(values.shape, axis, extent)
    get_tiles = plan_tiles(index.shape, tuning.TILE_ELEMENTS)
    flatten_index = plan_flatten(shape, index, axis) if index.size <= tuning.TILE_ELEMENTS else None

    def store_items(result: Array, targets: Array, indices: Array, items: Array) -> None:
        if not is_permutation and find_min(indices) < 0:
            is_valid = indices >= 0
            targets = targets[is_valid]
            items = items[is_valid]
        result.ravel()[targets] = items

    def run_scatter_unique(items: Array, indices: Array) -> tuple[Array]:
        def store_tile(tile: TileIndex) -> None:
            targets = flatten_indices(shape, tile, axis, indices[tile])
            store_items(result, targets, indices[tile], items[tile])

        result = (np.empty if is_permutation else np.zeros)(shape, values.dtype)
        if flatten_index:
            store_items(result, flatten_index(indices), indices, items)
        else:
            map_parallel(store_tile, get_tiles())
        return (result,)

    return run_scatter_unique
