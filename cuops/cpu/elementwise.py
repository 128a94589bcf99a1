"""The elementwise minimum and maximum, and their gradient."""

import functools
import math

import numpy as np

from cuops.core.primitive import register_planner
from cuops.core.spec import Array, Layout, Plan
from cuops.cpu import tuning
from cuops.cpu.keys import (
    apply_mask,
    correct_opposite_signs,
    find_ties,
    from_keys,
    is_half,
    make_comparable,
    to_keys,
    view_opposite_bits,
    view_ordered_bits,
)
from cuops.cpu.threads import ignore_float_errors
from cuops.cpu.tiling import fill_by_tiles
from cuops.ops.elementwise.min_max import ELEMENTWISE_EXTREMUM, ELEMENTWISE_EXTREMUM_GRAD


@register_planner(ELEMENTWISE_EXTREMUM, "cpu")
def plan_extremum(x: Layout, y: Layout, largest: bool) -> Plan:
    ufunc = np.maximum if largest else np.minimum
    rank = max(x.ndim, y.ndim)
    shape = tuple(map(max, *((1,) * (rank - a.ndim) + a.shape for a in (x, y))))
    has_half = is_half(x.dtype)

    def run_direct(a: Array, b: Array) -> tuple[Array]:
        return (ufunc(a, b, out=..., order="C"),)

    def fill_tile(out: Array, a: Array, b: Array) -> None:
        ufunc(a, b, out=out)

    max_size = tuning.STREAMING_TILE_BYTES // x.dtype.itemsize
    if math.prod(shape) <= (tuning.MAX_DIRECT_ELEMENTS if has_half else max_size):
        return ignore_float_errors(run_direct) if has_half else run_direct
    fill = functools.partial(_fill_half_extrema, largest=largest) if has_half else fill_tile
    return lambda a, b: (fill_by_tiles(fill, np.empty(shape, x.dtype), a, b),)


def _fill_half_extrema(out: Array, a: Array, b: Array, *, largest: bool) -> None:
    a_view = view_ordered_bits(a, largest=largest)
    b_view = view_ordered_bits(b, largest=largest)
    if a_view is None or b_view is None:
        ufunc = np.maximum if largest else np.minimum
        out[...] = from_keys(ufunc(to_keys(a, largest), to_keys(b, largest)), out.dtype)
        return
    (a, zero_bits), (b, _) = a_view, b_view
    maxima = np.maximum(a, b, out=out.view(a.dtype))
    opposite_minima = np.minimum(view_opposite_bits(a), view_opposite_bits(b), order="C")
    correct_opposite_signs(maxima, opposite_minima, zero_bits)


@register_planner(ELEMENTWISE_EXTREMUM_GRAD, "cpu")
def plan_extremum_grad(x: Layout, y: Layout, grad: Layout, largest: bool) -> Plan:
    compare = np.greater if largest else np.less

    def fill_tile(out: Array, a: Array, b: Array, tile_grad: Array) -> None:
        a = make_comparable(a, largest)
        b = make_comparable(b, largest)
        apply_mask(tile_grad, compare(a, b) | (a != a), out)
        if np.count_nonzero(is_tied := find_ties(a, b)):
            np.multiply(tile_grad, grad.dtype.type(0.5), out=out, where=is_tied)

    return lambda *arrays: (fill_by_tiles(fill_tile, np.empty(grad.shape, grad.dtype), *arrays),)
