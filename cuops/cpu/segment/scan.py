"""Segmented scans, in tiles of rows whose cost does not depend on the segments' lengths.

A head is the first row of a segment. No float state is merged across a head or subtracted, so one
segment's NaN or rounding cannot reach another.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cuops.core.dtypes import DType, bool_, float64, widen_dtype
from cuops.core.primitive import register_planner
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Layout, Plan
from cuops.cpu import tuning
from cuops.cpu.keys import make_comparable, widen_half
from cuops.cpu.reduce.tiled import UFUNCS, get_accumulator_dtype
from cuops.cpu.segment.batches import partition_segments, take_rows
from cuops.cpu.threads import map_parallel
from cuops.ops.segment.scan import SEGMENT_RECURRENCE, SEGMENT_SCAN, get_scan_dtype


class ScanOperator(NamedTuple):
    # `make_states(*rows)` takes the rows of each input, and may return a view of them.
    make_states: Callable[..., Array]
    # `merge_states(earlier, later, out=out)`, where `out` may be `later`.
    merge_states: Callable[..., object]
    get_results: Callable[[Array], Array]
    identity: Array


@register_planner(SEGMENT_SCAN, "cpu")
def plan_segment_scan(
    x: Layout,
    offsets: Layout,
    order: Layout | None,
    reduction: Reduction,
    exclusive: bool,
    skipna: bool,
    reverse: bool,
) -> Plan:
    dtype = get_scan_dtype(reduction, x.dtype)
    is_product = reduction is Reduction.PROD
    state_dtype = get_accumulator_dtype(dtype) if is_product else widen_dtype(dtype)
    identity = reduction.get_identity(state_dtype)

    def make_states(rows: Array) -> Array:
        states = make_comparable(rows) if rows.dtype == bool_ else widen_half(rows)
        states = states.astype(state_dtype, copy=False)
        if skipna:
            states = states.copy()
            states.put(np.isnan(states).ravel().nonzero()[0], identity)
        return states

    operator = ScanOperator(make_states, UFUNCS[reduction], lambda states: states, identity)
    return lambda x, offsets, order: (
        _scan_segments(operator, [x], offsets, order, dtype, exclusive, reverse),
    )


@register_planner(SEGMENT_RECURRENCE, "cpu")
def plan_segment_recurrence(
    terms: Layout, offsets: Layout, order: Layout | None, factors: Layout, reverse: bool
) -> Plan:
    operator = ScanOperator(_pack_affine_maps, _compose_affine_maps, np.imag, np.complex128(1))
    return lambda terms, offsets, order, factors: (
        _scan_segments(operator, [terms, factors], offsets, order, terms.dtype, True, reverse),
    )


def _pack_affine_maps(terms: Array, factors: Array) -> Array:
    """Each map `state -> factor * state + term`, stored as the pair (real, imag)."""
    maps = np.empty(terms.shape, np.complex128)
    maps.real, maps.imag = factors, terms
    return maps


def _compose_affine_maps(earlier: Array, later: Array, out: Array) -> None:
    np.add(_multiply_no_nan(earlier.imag, later.real), later.imag, out=out.imag)
    out.real = _multiply_no_nan(earlier.real, later.real)


def _multiply_no_nan(first: Array, second: Array) -> Array:
    """The product, which is zero wherever an operand is zero."""
    product = np.multiply(first, second, dtype=float64)
    if np.count_nonzero(np.isnan(product)):
        product[(first == 0) | (second == 0)] = 0
    return product


def _scan_segments(
    operator: ScanOperator,
    inputs: Sequence[Array],
    offsets: Array,
    order: Array | None,
    dtype: DType,
    exclusive: bool,
    reverse: bool,
) -> Array:
    result = out = np.empty(inputs[0].shape, dtype)
    kept_row_count = offsets.item(-1)
    if order is not None and kept_row_count < len(out):
        out[order[kept_row_count:]] = operator.get_results(operator.identity)
    if reverse:
        offsets = kept_row_count - offsets[::-1]
        if order is None:
            inputs, out = [x[::-1] for x in inputs], out[::-1]
        else:
            order = order[:kept_row_count][::-1]
    identity = operator.identity
    tile_rows = max(1, tuning.SCAN_TILE_BYTES // identity.itemsize // (out.size // len(out)))
    is_in_place = order is None and not reverse and identity.dtype == dtype

    def scan_batch(bounds: tuple[int, int]) -> None:
        """Scans a range of segments: several as one tile, or one in any number of tiles."""
        start, end = offsets.item(bounds[0]), offsets.item(bounds[1])
        edges = offsets[bounds[0] : bounds[1] + 1] - start
        heads = edges.take((edges[1:] != edges[:-1]).nonzero()[0])
        step = end - start if len(heads) > 1 else tile_rows
        carry: Any = None
        for tile_start in range(start, end, step):
            tile_end = min(tile_start + step, end)
            rows = slice(tile_start, tile_end) if order is None else order[tile_start:tile_end]
            items = operator.make_states(*(take_rows(x, rows) for x in inputs))
            if is_in_place:
                states = out[rows]
            elif items.flags.owndata and items.flags.c_contiguous:  # not a view of an input
                states = items
            else:
                states = np.empty(items.shape, items.dtype)
            _scan_states(operator, items, heads, states)
            prefix = identity if carry is None else carry.astype(states.dtype)
            if tile_end < end:  # a wider carry keeps a long float32 sum accurate
                total = states[-1:].astype(get_accumulator_dtype(states.dtype))
                if carry is not None:
                    operator.merge_states(carry, total, out=total)
                carry = total
            if tile_start > start:
                operator.merge_states(prefix, states, out=states)
            if exclusive:
                states[1:] = states[:-1]
                states[heads] = prefix
            if not is_in_place:
                _write_rows(out, rows, operator.get_results(states))

    map_parallel(scan_batch, partition_segments(offsets, tile_rows))
    return result


def _write_rows(out: Array, rows: Array | slice, results: Array) -> None:
    if isinstance(rows, slice) or out.ndim == 1:
        out[rows] = results
    else:
        results = np.ascontiguousarray(results, out.dtype)
        _view_rows_as_items(out, 1).put(rows, _view_rows_as_items(results, 1), "wrap")


def _scan_states(operator: ScanOperator, states: Array, heads: Array, out: Array) -> None:
    """The inclusive scan along axis 0 into `out`, which is contiguous and may be `states`.

    `heads` holds distinct row indices in ascending order, starting with 0.
    """
    if operator.merge_states is np.add and states.dtype.kind in "iu" and states.ndim == 1:
        _scan_integer_sums(states, heads, out)
    elif states.size <= tuning.MAX_DOUBLING_SCAN_ELEMENTS:
        out[...] = states
        _scan_by_doubling(operator, out, heads)
    elif len(states) <= tuning.SCAN_BLOCK_ROWS:
        out[...] = states
        for row in sorted(set(range(len(out))).difference(heads.tolist())):
            later = out[row : row + 1]
            operator.merge_states(out[row - 1 : row], later, out=later)
    else:
        _scan_by_blocks(operator, states, heads, out)


def _scan_integer_sums(states: Array, heads: Array, out: Array) -> None:
    """Integer sums are exact, so each head can cancel the total of the segment before it."""
    out[...] = states
    out[heads[1:]] -= np.add.reduceat(out, heads)[:-1]
    np.add.accumulate(out, out=out)


def _scan_by_blocks(operator: ScanOperator, states: Array, heads: Array, out: Array) -> None:
    """Scans blocks of rows, then their totals, and merges each block's prefix into its rows."""
    block_rows = tuning.SCAN_BLOCK_ROWS
    merge_states = operator.merge_states
    # `steps[k]` is row k of every block, so each NumPy call advances all blocks by one row.
    steps = _split_blocks(states, block_rows)
    block_count = steps.shape[1]
    head_blocks = heads // block_rows
    is_head = np.zeros((block_rows, block_count), bool_)
    is_head.ravel()[(heads - head_blocks * block_rows) * block_count + head_blocks] = True
    step_heads = [flags.nonzero()[0] for flags in is_head]
    step_items = _view_rows_as_items(steps, 2)
    for k in range(1, block_rows):
        step, items = steps[k], step_items[k]
        head_items = items.take(step_heads[k])
        merge_states(steps[k - 1], step, out=step)
        items[step_heads[k]] = head_items

    prefixes = np.empty_like(steps[0])
    prefixes[0] = operator.identity
    _scan_states(operator, steps[-1, :-1], is_head.any(0)[:-1].nonzero()[0], prefixes[1:])
    prefix_items = _view_rows_as_items(prefixes, 1)
    identity_item = prefix_items[:1].copy()
    for step, blocks in zip(steps, step_heads, strict=True):
        prefix_items[blocks] = identity_item
        merge_states(prefixes, step, out=step)

    full_count, remainder = divmod(len(out), block_rows)
    out_items = _view_rows_as_items(out, 1)
    out_items[: len(out) - remainder].reshape(-1, block_rows)[...] = step_items[:, :full_count].T
    out_items[len(out) - remainder :] = step_items[:remainder, -1]


def _scan_by_doubling(operator: ScanOperator, states: Array, heads: Array) -> None:
    """A Hillis-Steele scan in place: more work than blocks, in fewer NumPy calls."""
    starts = np.zeros(len(states), heads.dtype)
    starts[heads] = heads
    distances = np.arange(len(states)) - np.maximum.accumulate(starts)
    max_distance = distances.item(distances.argmax())
    distances = distances.reshape(-1, *[1] * (states.ndim - 1))
    merged = np.empty_like(states)
    for shift in (1 << k for k in range(max_distance.bit_length())):
        operator.merge_states(states[:-shift], states[shift:], out=merged[shift:])
        np.copyto(states, merged, where=distances >= shift)


def _split_blocks(x: Array, block_rows: int) -> Array:
    """A contiguous array whose element `[k, b]` is `x[b * block_rows + k]`, or 0 past the end."""
    full_count, remainder = divmod(len(x), block_rows)
    steps = np.empty((block_rows, full_count + bool(remainder), *x.shape[1:]), x.dtype)
    source, target = x[: len(x) - remainder], steps
    if source.flags.c_contiguous:
        source, target = _view_rows_as_items(source, 1), _view_rows_as_items(steps, 2)
    blocks = source.reshape(-1, block_rows, *source.shape[1:])
    # NumPy passes over the source once for each k, so each chunk must fit in the cache.
    chunk_size = max(1, tuning.SCAN_CHUNK_BYTES // steps[:, 0].nbytes)
    for start in range(0, full_count, chunk_size):
        chunk = slice(start, min(start + chunk_size, full_count))
        target[:, chunk] = blocks[chunk].swapaxes(0, 1)
    if remainder:
        steps[:remainder, -1] = x[-remainder:]
        steps[remainder:, -1] = 0
    return steps


def _view_rows_as_items(x: Array, ndim: int) -> Array:
    """The first `ndim` axes of a contiguous array. NumPy moves rows faster as single items."""
    rows = x.reshape(*x.shape[:ndim], -1)
    return (rows if rows.shape[-1] == 1 else rows.view(f"V{rows.shape[-1] * x.itemsize}"))[..., 0]
