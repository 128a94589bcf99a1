"""Scatters by `ufunc.at`, which is fast only for 1-D operands of one dtype."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from cuops.core.arrays import collapse_broadcast
from cuops.core.dtypes import DType, is_float
from cuops.core.integer_math import ceil_div
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Layout, Plan, replace_extent
from cuops.cpu import tuning
from cuops.cpu.gather import (
    add_index_fallback,
    flatten_indices,
    make_collapsing_key,
    make_coordinates,
    make_full_tile,
    plan_flatten,
    plan_tiles,
    resolve_indices,
)
from cuops.cpu.keys import apply_mask, widen_half
from cuops.cpu.reduce.tiled import UFUNCS
from cuops.cpu.threads import ignore_float_errors, map_parallel
from cuops.cpu.tiling import TileIndex, copy_as_dtype, fill_by_tiles

# Starts a new pass over batches of flat targets and their items.
type _BatchSource = Callable[[], Iterable[tuple[Array, Array]]]


class ScatterProblem(NamedTuple):
    x: Layout
    indices: Layout
    axis: int
    reduction: Reduction
    include_self: bool
    check: bool


def plan_small(problem: ScatterProblem) -> Plan:
    """One multidimensional `ufunc.at` on a copy of x."""
    update_targets = _plan_update(problem)
    return add_index_fallback(
        lambda old_values, indices, items: update_targets(old_values.copy(), indices, items),
        plan_direct(problem, problem.x.dtype),
        problem.indices,
    )


def plan_in_place(problem: ScatterProblem, dropping_plan: Plan) -> Plan:
    """`ufunc.at` on x itself, or `dropping_plan` if an index is out of range."""
    update_targets = _plan_update(problem)
    extent = problem.x.shape[problem.axis]

    def run_in_place(array: Array, indices: Array, items: Array) -> tuple[Array, ...]:
        targets, is_valid = resolve_indices(indices, extent, check=problem.check)
        if is_valid is not None:
            return dropping_plan(array, indices, items)
        return update_targets(array, targets.copy(), items.copy())  # both may overlap `array`

    return run_in_place


def _plan_update(problem: ScatterProblem) -> Plan:
    """One multidimensional `ufunc.at` on the plan's first argument."""
    x, index, axis, reduction, include_self, _ = problem
    coordinates = make_coordinates(x.shape, make_full_tile(index.shape), axis)
    outer_key = coordinates[:axis]
    inner_key = coordinates[axis + 1 :]
    ufunc = UFUNCS[reduction]
    identity = reduction.get_identity(x.dtype)

    @ignore_float_errors
    def update_targets(array: Array, indices: Array, items: Array) -> tuple[Array]:
        targets = (*outer_key, indices, *inner_key)
        if not include_self:
            array[targets] = identity
        ufunc.at(array, targets, items)
        return (array,)

    return update_targets


def plan_direct(problem: ScatterProblem, dtype: DType) -> Plan:
    """`ufunc.at` on flat targets, with accumulators of `dtype`."""
    x, index, *_ = problem
    accumulator = _Accumulator(problem, dtype)
    run_tiled = _plan_tiled(problem, accumulator)
    if max(x.size, index.size) <= tuning.TILE_ELEMENTS:
        return add_index_fallback(
            _plan_single_tile(problem, accumulator, run_tiled), run_tiled, index
        )
    if x.ndim == 1:
        return add_index_fallback(functools.partial(run_tiled, is_flat=True), run_tiled, index)
    return run_tiled


def divide_by_counts(totals: Array, counts: Array) -> None:
    """Turn sums into means in place. Integer means round down."""
    divide = np.divide if is_float(totals.dtype) else np.floor_divide
    divide(totals, counts, out=totals, dtype=totals.dtype, casting="unsafe")


class _Accumulator:
    """Reduces items into flat totals of `dtype`, which start as the old values."""

    def __init__(self, problem: ScatterProblem, dtype: DType) -> None:
        _, index, axis, reduction, self.include_self, _ = problem
        self.dtype = dtype
        self.ufunc = UFUNCS[reduction]
        self.is_mean = reduction is Reduction.MEAN
        self.identity = (Reduction.SUM if self.is_mean else reduction).get_identity(dtype)
        self.count_increment = np.min_scalar_type(index.shape[axis] + 1).type(1)

    def reduce_items(self, totals: Array, get_batches: _BatchSource, *, needs_reset: bool) -> None:
        """If `needs_reset`, targets that have items start from the identity."""
        if self.is_mean:
            one = self.count_increment
            counts = np.full(totals.size, self.include_self, one.dtype)
            for targets, _ in get_batches():
                np.add.at(counts, targets, one)
            if needs_reset:
                apply_mask(totals, counts == 0, totals)
        elif needs_reset:
            for targets, _ in get_batches():
                totals[targets] = self.identity
        for targets, items in get_batches():
            items = widen_half(items).astype(self.dtype, "C", copy=not items.flags.aligned)
            self.ufunc.at(totals, targets, items.ravel())
        if self.is_mean:
            divide_by_counts(
                totals, counts if self.include_self else np.maximum(counts, one, out=counts)
            )


def _plan_tiled(problem: ScatterProblem, accumulator: _Accumulator) -> Plan:
    """Groups of whole slices in parallel. With `is_flat`, NumPy resolves a 1-D index itself."""
    x, index, axis, _, include_self, _ = problem
    length = index.shape[axis]
    slices_per_group = max(
        tuning.TILE_ELEMENTS // max(x.shape[axis], length),
        min(math.prod(index.shape[axis + 1 :]), tuning.MIN_SPLIT_LENGTH),
    )
    get_groups = plan_tiles(replace_extent(index.shape, axis, 1), slices_per_group)

    def iterate_batches(
        shape: tuple[int, ...], indices: Array, items: Array, *, is_flat: bool
    ) -> Iterable[tuple[Array, Array]]:
        # A broadcast index may be too long even to list its tiles.
        chunk_size = ceil_div(length, ceil_div(indices.size, tuning.TILE_ELEMENTS))
        full_tile = make_full_tile(indices.shape)
        for start in range(0, length, chunk_size):
            tile = replace_extent(full_tile, axis, slice(start, start + chunk_size))
            if is_flat:
                yield indices[tile], items[tile]
            else:
                yield _flatten_batch(shape, tile, indices[tile], items[tile], problem)

    def run_tiled(
        old_values: Array, indices: Array, items: Array, *, is_flat: bool = False
    ) -> tuple[Array]:
        def scatter_group(group: TileIndex) -> None:
            group = replace_extent(group, axis, slice(None))
            out = result[group]
            totals = out
            if accumulator.dtype != x.dtype or not out.flags.c_contiguous:
                totals = copy_as_dtype(out, accumulator.dtype)
            accumulator.reduce_items(
                totals.ravel(),
                lambda: iterate_batches(out.shape, indices[group], items[group], is_flat=is_flat),
                needs_reset=needs_reset,
            )
            if totals is not out or accumulator.is_mean:
                fill_by_tiles(_store_totals, out, totals, old_values[group])

        # An x that is the broadcast identity needs no reset.
        needs_reset = not include_self and (
            any(x.strides) or old_values.item(0) != accumulator.identity.item()
        )
        result = copy_as_dtype(old_values, x.dtype)
        map_parallel(scatter_group, get_groups())
        return (result,)

    return run_tiled


def _flatten_batch(
    shape: tuple[int, ...], tile: TileIndex, indices: Array, items: Array, problem: ScatterProblem
) -> tuple[Array, Array]:
    """A tile's flat targets in an array of `shape`, and its items, without those out of range."""
    axis = problem.axis
    indices, is_valid = resolve_indices(
        collapse_broadcast(indices), shape[axis], check=problem.check
    )
    targets = flatten_indices(shape, tile, axis, indices)
    if targets.shape != items.shape:
        targets = np.broadcast_to(targets, items.shape)
    if is_valid is None:
        return targets.ravel(), items
    is_valid = np.broadcast_to(is_valid, items.shape)
    return targets[is_valid], items[is_valid]


def _plan_single_tile(problem: ScatterProblem, accumulator: _Accumulator, run_tiled: Plan) -> Plan:
    """All items in one batch. An index out of range raises or falls back to `run_tiled`."""
    x, index, axis, _, include_self, check = problem
    flatten_index = plan_flatten(x.shape, index, axis)
    collapsing_key = make_collapsing_key(index, axis)

    @ignore_float_errors
    def run_single_tile(old_values: Array, indices: Array, items: Array) -> tuple[Array, ...]:
        targets = indices
        if x.ndim > 1:
            targets, is_valid = resolve_indices(indices[collapsing_key], x.shape[axis], check=check)
            if is_valid is not None:
                return run_tiled(old_values, indices, items)
            targets = flatten_index(targets).ravel()
        totals = old_values.astype(accumulator.dtype, "C")
        accumulator.reduce_items(
            totals.ravel(), lambda: [(targets, items)], needs_reset=not include_self
        )
        if accumulator.dtype == x.dtype and not accumulator.is_mean:
            return (totals,)
        result = np.empty(x.shape, x.dtype)
        _store_totals(result, totals, old_values)
        return (result,)

    return run_single_tile


def _store_totals(out: Array, totals: Array, old_values: Array) -> None:
    out[...] = totals
    # Conversion and division change a NaN's bits, which a target without items must keep.
    if is_float(out.dtype) and np.count_nonzero(is_nan := totals != totals):
        np.copyto(out, old_values, where=is_nan & (old_values != old_values))
