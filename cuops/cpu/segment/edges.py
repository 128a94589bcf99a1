"""Reductions over edges, whose terms exist for one batch at a time."""

import math
from typing import Any

import numpy as np

from cuops.core.dtypes import DType, int64, widen_dtype
from cuops.core.primitive import register_planner
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Plan
from cuops.cpu import tuning
from cuops.cpu.keys import apply_mask, find_ties, widen_half
from cuops.cpu.reduce.tiled import UFUNCS
from cuops.cpu.segment.batches import Batch, PaddedBatch, process_batches, split_batch, take_rows
from cuops.cpu.segment.statistics import count_numbers, find_nans, reduce_numbers
from cuops.cpu.threads import map_parallel
from cuops.cpu.tiling import make_gatherable
from cuops.ops.segment.edges import EDGE_CONTRACT, SEGMENT_GATHER_REDUCE, EdgeOperands, Factor


class _Terms:
    """Computes the terms of any array of edges, with half types widened."""

    def __init__(self, operands: EdgeOperands, edge_count: int, skipna: bool) -> None:
        rows = operands.get_row_operand()
        self.shape = (edge_count, *rows.shape[1:])
        self.dtype = widen_dtype(rows.dtype)
        self._skipna = skipna
        per_source = operands.mask_x if operands.x is None else operands.x
        self._has_dropped_sources = (
            operands.sources is not None
            and per_source is not None
            and operands.sources.max() >= len(per_source)
        )
        self._has_dropped_targets = operands.targets is not None and operands.targets.min() < 0
        # A row that several edges read is worth converting once.
        names = ("grad", "extrema", *(() if operands.sources is None else ("x", "mask_x")))
        arrays = {name: x for name in names if (x := getattr(operands, name)) is not None}
        self._operands = operands._replace(
            **{name: make_gatherable(x) for name, x in arrays.items() if x.size}
        )

    def read_factors(self, edges: Array) -> list[Array]:
        """The factors that are present, as broadcastable arrays. The weights come last."""
        operands = self._operands
        factors = [] if operands.x is None else [self._read_sources(operands.x, edges)]
        if operands.grad is not None:
            factors.append(self._read_targets(operands.grad, edges))
        if operands.weights is not None:
            factors.append(self._read_weights(operands.weights, edges))
        return factors

    def compute_mask(self, edges: Array) -> Array | None:
        """Which terms are kept, or None for all."""
        operands, mask = self._operands, None
        if operands.mask_x is not None:
            items = self._read_sources(operands.mask_x, edges)
            if operands.mask_weights is not None:
                items = items * self._read_weights(operands.mask_weights, edges)
                items = widen_half(items.astype(operands.mask_x.dtype, copy=False))
            if operands.extrema is None:
                mask = items == items
            else:
                extrema = self._read_targets(operands.extrema, edges)
                mask = items == extrema if self._skipna else find_ties(items, extrema)
        if self._has_dropped_targets:
            has_target = self._read_weights(operands.targets, edges) >= 0
            if not has_target.all():
                mask = has_target if mask is None else mask & has_target
        return mask

    def multiply_factors(self, factors: list[Array], mask: Array | None) -> Array:
        if not factors:
            assert mask is not None
            return mask.astype(self.dtype)
        terms, *others = factors
        for factor in others:
            terms = np.multiply(terms, factor, terms) if terms.flags.writeable else terms * factor
        return terms if mask is None else apply_mask(terms, mask)

    def _read_sources(self, x: Array, edges: Array) -> Array:
        if self._operands.sources is None:
            return widen_half(take_rows(x, edges))
        sources = self._operands.sources.take(edges)
        if not self._has_dropped_sources:
            return widen_half(take_rows(x, sources))
        rows = np.zeros((*edges.shape, *x.shape[1:]), x.dtype)
        is_in_range = sources < len(x)
        rows[is_in_range] = x[sources[is_in_range]]
        return widen_half(rows)

    def _read_targets(self, x: Array, edges: Array) -> Array:
        if not len(x):
            return np.zeros((*edges.shape, *x.shape[1:]), self.dtype)
        return widen_half(take_rows(x, self._operands.targets.take(edges)))

    def _read_weights(self, weights: Array, edges: Array) -> Array:
        items = widen_half(take_rows(weights, edges))
        return items.reshape(*items.shape, *[1] * (len(self.shape) - weights.ndim))


@register_planner(SEGMENT_GATHER_REDUCE, "cpu")
def plan_segment_gather_reduce(*args: Any) -> Plan:
    *_, reduction, skipna = args

    def run(
        x: Array, weights: Array, sources: Array, offsets: Array, order: Array, *others: Any
    ) -> tuple[Array]:
        edge_count = len(x if sources is None else sources)
        terms = _Terms(EdgeOperands(x, weights, sources=sources), edge_count, False)
        return (_reduce_terms(terms, offsets, order, others[-1], reduction, skipna),)

    return run


@register_planner(EDGE_CONTRACT, "cpu")
def plan_edge_contract(*args: Any) -> Plan:
    *_, factor, weight_rank, skipna, dtype = args

    def run(*arrays: Array) -> tuple[Array]:
        operands = EdgeOperands(*arrays)
        terms = _Terms(operands, len(operands.targets), skipna)
        if factor is Factor.WEIGHTS:
            return (_sum_columns(terms, weight_rank, dtype),)
        offsets, order = operands.offsets, operands.order
        if factor is Factor.X:
            offsets, order = operands.source_offsets, operands.source_order
        return (_reduce_terms(terms, offsets, order, dtype.type(0), Reduction.SUM, False),)

    return run


def _reduce_terms(
    terms: _Terms, offsets: Array, order: Array, fill: Any, reduction: Reduction, skipna: bool
) -> Array:
    dtype = widen_dtype(fill.dtype)
    max_rows = max(tuning.BATCH_ELEMENTS // math.prod(terms.shape[1:]), 1)
    merge_parts = UFUNCS[reduction] if reduction.is_extremum else np.add
    can_contract = reduction.is_linear and not skipna and terms.dtype.kind == "f"

    def reduce_part(batch: Batch) -> tuple[Array, Array]:
        edges = batch.get_row_indices()
        factors, mask = terms.read_factors(edges), terms.compute_mask(edges)
        lengths = count_numbers(batch, factors[0] if factors else mask, None)
        is_weighted = (
            len(factors) == 2 and factors[1].size * tuning.MIN_BATCHED_WIDTH <= factors[0].size
        )
        if can_contract and is_weighted and mask is None and isinstance(batch, PaddedBatch):
            return _sum_weighted_rows(batch, *factors), lengths
        items = terms.multiply_factors(factors, mask)
        is_nan = find_nans(items) if skipna else None
        counts = lengths if is_nan is None else count_numbers(batch, items, is_nan)
        return reduce_numbers(batch, items, is_nan, reduction, dtype), counts

    def reduce_batch(batch: Batch, _: Array) -> None:
        parts = map(reduce_part, split_batch(batch, offsets, order, max_rows))
        values, counts = next(parts)
        for part_values, part_counts in parts:
            values, counts = merge_parts(values, part_values), counts + part_counts
        if reduction is Reduction.MEAN:
            values /= counts.astype(values.dtype)
        if skipna:
            np.copyto(values, fill, "unsafe", counts == 0)
        out[batch.segments] = values

    out = np.full((len(offsets) - 1, *terms.shape[1:]), fill)
    placeholder = np.broadcast_to(terms.dtype.type(0), terms.shape)  # only its shape is used
    process_batches(reduce_batch, placeholder, offsets, order, is_compute_bound=True)
    return out


def _sum_weighted_rows(batch: PaddedBatch, rows: Array, weights: Array) -> Array:
    """One vector-matrix product for each segment and weight, which needs no array of terms."""
    length, segment_count, *row_shape = rows.shape
    rows = batch.fill_padding(rows, 0).reshape(length, weights[0].size, -1)
    weights = batch.fill_padding(weights, 0).reshape(length, -1)
    return (weights.T[:, None] @ rows.transpose(1, 0, 2)).reshape(segment_count, *row_shape)


def _sum_columns(terms: _Terms, weight_rank: int, dtype: DType) -> Array:
    edge_count = terms.shape[0]
    step = max(tuning.TILE_ELEMENTS // math.prod(terms.shape[1:]), 1)

    def sum_tile(start: int) -> None:
        edges = np.arange(start, min(start + step, edge_count), dtype=int64)
        factors, mask = terms.read_factors(edges), terms.compute_mask(edges)
        result = out[start : start + step]
        shape = (*result.shape, -1)
        if mask is None:
            result[...] = np.einsum("...c,...c->...", *(x.reshape(shape) for x in factors))
        else:
            result[...] = terms.multiply_factors(factors, mask).reshape(shape).sum(-1)

    out = np.empty(terms.shape[:weight_rank], dtype)
    map_parallel(sum_tile, range(0, edge_count, step))
    return out
