"""Values as integer keys, which NumPy compares exactly and with vector loops at every width."""

import functools
from typing import Any

import numpy as np

from cuops.core.dtypes import DType, bool_, float32, get_unsigned_dtype, is_bfloat16, is_float
from cuops.core.spec import Array
from cuops.cpu import tuning
from cuops.cpu.tiling import map_by_tiles


@functools.cache
def is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and is_float(dtype)


def view_bits(x: Array) -> Array:
    return x.view(get_unsigned_dtype(x.dtype))


def find_max(x: Array) -> Any:
    """`x.max().item()`. `argmax`, where it needs no copy, has a third of the call overhead."""
    return x.item(x.argmax()) if x.flags.carray else x.max().item()


def find_min(x: Array) -> Any:
    return x.item(x.argmin()) if x.flags.carray else x.min().item()


@functools.cache
def get_key_format(dtype: DType) -> tuple[DType, int, int]:
    """For a float dtype: its keys' dtype, the mask of the magnitude, and the key of infinity."""
    signed_dtype = np.dtype(f"i{dtype.itemsize}")
    magnitude_mask = np.iinfo(signed_dtype).max
    return signed_dtype, magnitude_mask, np.array(np.inf, dtype).view(signed_dtype).item()


def to_keys(x: Array, nan_last: bool = True) -> Array:
    """Integers that order and tie as `x` does, with all NaNs equal and at one end."""
    if not is_float(x.dtype):
        return view_bits(make_comparable(x)) if x.dtype == bool_ else x
    signed_dtype, magnitude_mask, infinity_key = get_key_format(x.dtype)
    if x.size > 2 * tuning.TILE_ELEMENTS:  # so that the temporaries stay small
        return map_by_tiles(lambda tile: to_keys(tile, nan_last), x.shape, signed_dtype, x)
    bits = x.view(signed_dtype)
    keys = np.asarray(bits & magnitude_mask)
    signs = np.sign(bits)
    if find_max(keys) > infinity_key:
        # Multiplying by the mask is vectorized, unlike `np.where`.
        is_nan = (keys > infinity_key).astype(signed_dtype)
        keys |= is_nan * magnitude_mask
        signs += is_nan * ((1 if nan_last else -1) - signs)
    keys *= signs
    return keys


def from_keys(keys: Array, dtype: DType) -> Array:
    """Invert `to_keys`, apart from the signs of zeros and the bits of NaNs."""
    if not is_float(dtype):
        return keys.view(dtype)
    return (abs(keys) | (keys & ~get_key_format(dtype)[1])).view(dtype)


def view_ordered_bits(x: Array, *, largest: bool) -> tuple[Array, int] | None:
    """A half type as integers whose maximum is its extremum, and the integer for zero.

    The signed view orders the positive values and the unsigned view the negative ones, so no keys
    are computed. It returns None if a NaN has the opposite sign, where a maximum would miss it.
    """
    signed_dtype, magnitude_mask, infinity_key = get_key_format(x.dtype)
    positive = (x.view(signed_dtype), 0)
    negative = (view_bits(x), magnitude_mask + 1)
    opposite_bits, opposite_zero = negative if largest else positive
    if find_max(opposite_bits) > opposite_zero + infinity_key:
        return None
    return positive if largest else negative


def view_opposite_bits(bits: Array) -> Array:
    """Signed 16-bit integers as unsigned ones, and the reverse."""
    return bits.view(np.uint16 if bits.dtype.kind == "i" else np.int16)


def correct_opposite_signs(maxima: Array, opposite_minima: Array, zero_bits: int) -> None:
    """Turn `maxima` of `view_ordered_bits` into extrema, in place.

    Among values that all have the opposite sign, the extremum has the smallest magnitude, which
    `opposite_minima`, of `view_opposite_bits`, holds. Unlike `np.where`, this has no branches.
    """
    to_scalar = maxima.dtype.type
    maxima.clip(to_scalar(zero_bits), to_scalar(zero_bits + 0x7FFF), maxima)
    extrema = view_opposite_bits(maxima)
    np.maximum(extrema, opposite_minima, out=extrema)


def make_comparable(x: Array, nan_last: bool = True) -> Array:
    """`x`, or keys for the half types, which NumPy compares one element at a time.

    Bools get bytes of 0 or 1, since NumPy sorts them by their bytes.
    """
    if x.dtype == bool_:
        return np.asarray(view_bits(x) != 0)
    return to_keys(x, nan_last) if is_half(x.dtype) else x


def find_ties(x: Array, extremum: Array) -> Array:
    """Where `x` equals `extremum`, or both are NaN."""
    x = make_comparable(x)
    extremum = make_comparable(extremum)
    is_tied = x == extremum
    if x.dtype.kind == "f" and np.count_nonzero(is_nan := extremum != extremum):
        is_tied |= is_nan & (x != x)
    return is_tied


def apply_mask(x: Array, mask: Array, out: Array | None = None) -> Array:
    """`np.where(mask, x, 0)` without a branch for each element."""
    target = None if out is None else view_bits(out)
    return np.asarray(np.multiply(view_bits(x), mask, out=target)).view(x.dtype)


def widen_half(x: Array) -> Array:
    """A half type as float32, 2 to 3 times faster than by `astype`; any other dtype as it is."""
    if not is_half(x.dtype):
        return x
    if x.size <= tuning.MAX_DIRECT_CAST_ELEMENTS:
        return x.astype(float32)
    if is_bfloat16(x.dtype):
        if not np.little_endian or not x.flags.c_contiguous:
            return x.astype(float32)
        # Zero-extending into a view offset by 2 bytes puts each value in a word's high half.
        words = np.empty(x.size + 1, np.uint32)
        words[0] = 0
        words.view(np.uint16)[1:-1].view(np.uint32)[:] = view_bits(x).ravel()
        return words[:-1].view(float32).reshape(x.shape)
    bits = (x if x.flags.forc else x.copy("K")).view(np.int16)
    if not _can_scale_exactly(bits):
        return x.astype(float32)
    bits = bits.astype(np.int32)
    bits <<= 13
    bits &= ~0x70000000  # the copies of the sign
    result = bits.view(float32)
    result *= _EXPONENT_REBIAS
    return result


_EXPONENT_REBIAS = np.float32(2.0 ** (127 - 15))
_SUBNORMAL = np.int32(1).view(float32)


def _can_scale_exactly(bits: Array) -> bool:
    """Whether all float16 values are finite, and this thread does not flush subnormals."""
    return (
        find_max(bits) < 0x7C00
        and find_max(view_bits(bits)) < 0xFC00
        and bool(_SUBNORMAL * _EXPONENT_REBIAS)
    )
