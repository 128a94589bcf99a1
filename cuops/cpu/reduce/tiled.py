"""Reducing one tile of shape (outer, length, inner) to (outer, 1, inner)."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from cuops.core.dtypes import (
    DType,
    complex64,
    complex128,
    float32,
    float64,
    int32,
    int64,
    is_complex,
    is_inexact,
)
from cuops.core.integer_math import ceil_div
from cuops.core.reduction import Reduction
from cuops.core.spec import Array
from cuops.cpu import tuning
from cuops.cpu.keys import (
    correct_opposite_signs,
    find_max,
    find_min,
    find_ties,
    from_keys,
    get_key_format,
    is_half,
    to_keys,
    view_bits,
    view_opposite_bits,
    view_ordered_bits,
    widen_half,
)
from cuops.cpu.tiling import compute_slice_starts

UFUNCS: dict[str, np.ufunc] = {
    Reduction.SUM: np.add,
    Reduction.MEAN: np.add,
    Reduction.PROD: np.multiply,
    Reduction.AMIN: np.minimum,
    Reduction.AMAX: np.maximum,
}

# `reduce_modulo` widens a narrow tile only if that shortens axis 1 by at least this factor.
_MIN_MODULO_FACTOR = 16


@functools.cache
def get_accumulator_dtype(dtype: DType) -> DType:
    """The dtype that sums any number of values accurately enough for a result of `dtype`."""
    return complex128 if is_complex(dtype) else float64 if is_inexact(dtype) else dtype


def find_narrow_sum_dtype(dtype: DType, length: int) -> DType | None:
    """A 16-bit or 32-bit dtype that holds any sum of `length` integers of `dtype`, if one does."""
    if dtype.kind not in "biu":
        return None
    # The magnitude bits of one value, and those that the sum adds.
    bit_count = 8 * dtype.itemsize - (dtype.kind == "i") + (length - 1).bit_length()
    return np.dtype(np.int16) if bit_count < 16 else int32 if bit_count < 32 else None


def reduce_modulo(
    ufunc: np.ufunc, tile: Array, new_length: int, dtype: DType | None = None
) -> Array:
    """Shorten axis 1 by reducing the elements whose indices are equal modulo `new_length`."""
    outer, length, inner = tile.shape
    tail_start = length - length % new_length
    result = ufunc.reduce(tile[:, :tail_start].reshape(outer, -1, new_length, inner), 1, dtype)
    if tail_start < length:
        head = result[:, : length - tail_start]
        ufunc(head, tile[:, tail_start:], out=head)
    return result


def _choose_modulus(tile: Array) -> int:
    """The `new_length` for `reduce_modulo` that widens a narrow tile; below 2 if none does."""
    _, length, inner = tile.shape
    return min(tuning.TARGET_ROW_WIDTH // inner, length // _MIN_MODULO_FACTOR) if inner > 1 else 0


def _reduce_tile(ufunc: np.ufunc, tile: Array, dtype: DType | None = None) -> Array:
    """`ufunc.reduce` along axis 1, arranged so that NumPy's inner loops are long."""
    outer, length, inner = tile.shape
    if inner == 1:
        if outer > 1 and tile.flags.c_contiguous and dtype is None:  # half the cost per row
            return ufunc.reduceat(tile.ravel(), np.arange(0, tile.size, length)).reshape(-1, 1, 1)
    elif (new_length := _choose_modulus(tile)) > 1:
        return _reduce_tile(ufunc, reduce_modulo(ufunc, tile, new_length, dtype), dtype)
    return ufunc.reduce(tile, 1, dtype, keepdims=True)


def sum_tile(tile: Array, dtype: DType) -> Array:
    """Sums that are accurate enough for a result of `dtype`, in that dtype or a wider one."""
    tile = widen_half(tile)
    outer, length, inner = tile.shape
    wide_dtype = get_accumulator_dtype(dtype)
    if (narrow_dtype := find_narrow_sum_dtype(tile.dtype, length)) is not None:
        return _sum_in_dtype(tile, narrow_dtype).astype(wide_dtype, copy=False)
    if dtype == wide_dtype or tile.dtype not in (float32, complex64):
        return _sum_in_dtype(tile, wide_dtype)
    # Single precision suffices for a bounded number of sequential additions.
    max_length = tuning.MAX_EINSUM_LENGTH if inner == 1 else tuning.MAX_SUM_DEPTH
    if length <= max_length:
        return _sum_in_dtype(tile, tile.dtype)
    if inner == 1 and tile.strides[1] != tile.itemsize:
        return np.add.reduceat(tile, [0], 1)  # pairwise
    chunk_count = ceil_div(length, max_length)
    if 1 < inner < tuning.TARGET_ROW_WIDTH // 4:
        new_length = max(chunk_count, _choose_modulus(tile))  # `chunk_count` bounds the depth
        return _sum_in_dtype(reduce_modulo(np.add, tile, new_length), wide_dtype)
    tail_start = length - length % chunk_count
    sums = _sum_in_dtype(tile[:, :tail_start].reshape(outer, chunk_count, -1, inner), tile.dtype)
    sums = np.add.reduce(sums, 1, wide_dtype)
    if tail_start < length:
        sums += np.add.reduce(tile[:, tail_start:], 1, wide_dtype, keepdims=True)
    return sums


def _sum_in_dtype(tile: Array, dtype: DType) -> Array:
    """Sums along axis -2.

    `einsum` starts a loop faster, but `reduce` has more throughput, and sums a row pairwise.
    """
    length, inner = tile.shape[-2:]
    if inner > 1 and length > tuning.MAX_SUM_DEPTH:
        return _reduce_tile(np.add, tile, dtype)
    has_strided_rows = inner == 1 and tile.strides[-2] != tile.itemsize
    if has_strided_rows or dtype.kind == "c" or inner >= tuning.TARGET_ROW_WIDTH // 8:
        return np.add.reduce(tile, -2, dtype, keepdims=True)
    return np.einsum("...ni->...i", tile, dtype=dtype, casting="unsafe")[..., None, :]


def find_extrema(tile: Array, *ufuncs: np.ufunc) -> list[Array]:
    """The extrema for `np.minimum`, for `np.maximum`, or for both in that order."""
    if is_half(tile.dtype):
        return [_find_half_extrema(tile, ufunc) for ufunc in ufuncs]
    # The extremum of a bool's bytes is nonzero exactly if that of its truth values is.
    values = view_bits(tile) if tile.dtype == bool else tile
    results = _find_min_and_max(values) if len(ufuncs) == 2 else [_reduce_tile(ufuncs[0], values)]
    return [result.view(tile.dtype) for result in results]


def _find_min_and_max(tile: Array) -> Sequence[Array]:
    """Like `_reduce_tile` for both extrema, in one pass."""
    outer, length, inner = tile.shape
    if (new_length := _choose_modulus(tile)) < 2:
        return np.minmax(tile, 1, keepdims=True)
    tail_start = length - length % new_length
    partials = np.minmax(tile[:, :tail_start].reshape(outer, -1, new_length, inner), 1)
    return [
        _reduce_tile(ufunc, np.concatenate([extrema, tile[:, tail_start:]], 1))
        for ufunc, extrema in zip((np.minimum, np.maximum), partials, strict=True)
    ]


def _find_half_extrema(tile: Array, ufunc: np.ufunc) -> Array:
    largest = ufunc is np.maximum
    if (view := view_ordered_bits(tile, largest=largest)) is None:
        return from_keys(_reduce_tile(ufunc, to_keys(tile, largest)), tile.dtype)
    bits, zero_bits = view
    extrema = _reduce_tile(np.maximum, bits)
    if find_min(extrema) < zero_bits:  # some axis slice has only values of the opposite sign
        opposite_minima = _reduce_tile(np.minimum, view_opposite_bits(bits))
        correct_opposite_signs(extrema, opposite_minima, zero_bits)
    return extrema.view(tile.dtype)


def select_by_bits(
    x: Array, largest: bool, find_largest: Callable[..., Array], gather_values: Callable[..., Array]
) -> Array | None:
    """The indices of a half type's largest or smallest values, found on its bits as integers.

    `find_largest(bits)` returns indices, and `gather_values(bits, index)` the elements at them.
    It returns None if there is a NaN, or if a selected value is zero or has the opposite sign.
    """
    if (view := view_ordered_bits(x, largest=largest)) is None:
        return None
    bits, zero_bits = view
    index = find_largest(bits)
    selected = gather_values(bits, index)
    _, _, infinity_key = get_key_format(x.dtype)
    infinity_bits = zero_bits + infinity_key
    return index if zero_bits < find_min(selected) and find_max(selected) <= infinity_bits else None


def arg_reduce_tile(tile: Array, largest: bool) -> Array:
    """The index of each axis slice's first NaN, or else of its first extremum."""
    _, length, inner = tile.shape
    is_narrow = inner < tuning.MIN_UNTRANSPOSED_LENGTH
    if inner > 1 and length >= 2 * tuning.TARGET_COLUMN_CHUNKS:
        # The estimated cost of the search below, in elements, which the chunked search avoids.
        direct_cost = length * inner * max(1, tile.itemsize // 4) if is_narrow else 4 * tile.size
        if direct_cost >= tuning.TILE_ELEMENTS:
            return _arg_reduce_by_chunks(tile, largest=largest)
    if is_half(tile.dtype) and length >= tuning.MIN_UNTRANSPOSED_LENGTH:
        index = select_by_bits(
            tile, largest, lambda bits: arg_reduce_tile(bits, largest=True), gather_tile
        )
        if index is not None:
            return index
    keys = to_keys(tile, largest) if is_half(tile.dtype) else tile
    if inner == 1 or (is_narrow and length > inner):
        return (keys.argmax if largest else keys.argmin)(1, keepdims=True)
    # The first tie has the largest distance from the end, which a vectorized maximum finds.
    is_tied = find_ties(keys, *find_extrema(keys, np.maximum if largest else np.minimum))
    distances = np.arange(length - 1, -1, -1, dtype=np.min_scalar_type(length))[:, None]
    max_distance = _reduce_tile(np.maximum, view_bits(is_tied) * distances)
    return np.subtract(length - 1, max_distance, dtype=int64)


def _arg_reduce_by_chunks(tile: Array, *, largest: bool) -> Array:
    """Find the chunk of each column that holds its extremum, and search only that chunk."""
    outer, length, inner = tile.shape
    ufunc = np.maximum if largest else np.minimum
    chunk_size = max(length // tuning.TARGET_COLUMN_CHUNKS, math.isqrt(length))
    tail_start = length - length % chunk_size
    views = (tile[:, :tail_start].reshape(-1, chunk_size, inner), tile[:, tail_start:])
    chunk_extrema = [find_extrema(v, ufunc)[0].reshape(outer, -1, inner) for v in views if v.size]
    chunk_index = arg_reduce_tile(np.concatenate(chunk_extrema, 1), largest)
    # A shorter last chunk is extended backward, over elements that are not extrema.
    starts = np.minimum(chunk_index * chunk_size, length - chunk_size)
    return starts + arg_reduce_tile(
        gather_tile(tile, starts + np.arange(chunk_size)[:, None]), largest
    )


def gather_tile(tile: Array, index: Array) -> Array:
    """A faster `np.take_along_axis(tile, index, 1)`."""
    if not tile.flags.c_contiguous:
        return np.take_along_axis(tile, index, 1)
    inner = tile.shape[2]
    offsets = index * inner if inner > 1 else index
    # The indices are in range, so mode="wrap" only replaces the bounds check.
    return tile.take(offsets + compute_slice_starts(*tile.shape), mode="wrap")
