"""Numbering the distinct rows of key columns in ascending order, for `Segments.from_keys`."""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cuops.core.arrays import get_array_module
from cuops.core.dispatch import apply
from cuops.core.dtypes import (
    DType,
    as_dtype,
    float64,
    get_unsigned_dtype,
    int64,
    is_bfloat16,
    is_float,
    uint64,
)
from cuops.core.spec import Array
from cuops.ops.gather import gather, scatter_unique
from cuops.ops.reduce.values import aminmax
from cuops.ops.segment.validation import SORTED_IDS_TO_OFFSETS, get_id_dtype
from cuops.ops.sort.axis import sort_axis

# On the host, a lookup table replaces the sort while it has at most this many entries per row.
_MAX_TABLE_ENTRIES_PER_ROW = 4
_MAX_PACKED_RANGE = 2**62
# A hash table replaces it while at most one in this many rows collides with another key.
_MIN_ROWS_PER_COLLISION = 8
_MAX_HASH_BITS = 18
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio


class Factorization(NamedTuple):
    segment_count: int
    kept_row_count: int
    ids: Array  # a dropped row has the id `segment_count`
    layout: tuple[Array, Array] | None = None  # the offsets and order, if a sort produced them


def factorize_keys(columns: Sequence[Array]) -> tuple[Factorization, list[Array]]:
    """The segments of 1-D arrays on one device, and each column's value at their first rows."""
    xp = get_array_module(columns[0])
    if not columns[0].size:
        result = Factorization(0, 0, xp.empty(0, get_id_dtype(0)))
        return result, [column.copy() for column in columns]
    result = _factorize_on_host(columns) if xp is np else _factorize_on_device(columns)
    if result.layout:
        offsets, order = result.layout
        first_rows = gather(order, offsets[:-1], 0)
    else:
        row_count = len(result.ids)
        first_rows = np.full(result.segment_count + 1, row_count)
        np.minimum.at(first_rows, result.ids, np.arange(row_count))
        first_rows = first_rows[:-1]
    return result, [c[first_rows] if xp is np else gather(c, first_rows, 0) for c in columns]


def _factorize_by_sorting(
    words: Sequence[Array], is_missing: Array, is_valid: Array = None
) -> Factorization | None:
    """Sort by integer `words`, the most significant first, with one synchronization.

    The rows of the mask `is_missing`, if given, must have the largest words, and equal ones. The
    result is None if the 0-d flag `is_valid` is given and false.
    """
    xp = get_array_module(words[0])
    order = None
    for word in reversed(words):
        sorted_word, indices = sort_axis(word if order is None else gather(word, order, 0), 0)
        order = indices if order is None else gather(order, indices, 0)
    row_count = len(sorted_word)
    is_head = xp.zeros(row_count, bool)
    for word in (sorted_word, *[gather(word, order, 0) for word in words[1:]]):
        is_head[1:] |= word[1:] != word[:-1]
    sorted_ids = xp.cumsum(is_head, dtype=get_id_dtype(row_count))
    summary = xp.zeros(3, int64)
    summary[0] = sorted_ids[-1]
    if is_missing is not None:
        summary[1] = xp.count_nonzero(is_missing)
    if is_valid is not None:
        summary[2] = ~is_valid
    last_id, missing_count, is_invalid = summary.tolist()
    if is_invalid:
        return None
    count = last_id if missing_count else last_id + 1
    (offsets,) = apply(SORTED_IDS_TO_OFFSETS, (sorted_ids,), (count,))
    ids = scatter_unique(sorted_ids, order, 0, row_count, is_permutation=True)
    ids = ids.astype(get_id_dtype(count), copy=False)
    return Factorization(count, row_count - missing_count, ids, (offsets, order))


def _encode_column(column: Array) -> tuple[Array, Array]:
    """Unsigned integers that order and tie as a real column does, and its NaN mask or None."""
    dtype = column.dtype
    unsigned = get_unsigned_dtype(dtype)
    bits = column.view(unsigned)
    sign_bit = unsigned.type(1 << (8 * dtype.itemsize - 1))
    if dtype.kind == "b":
        return (bits != 0).view(unsigned), None
    if not is_float(dtype):
        return bits ^ sign_bit if dtype.kind == "i" else bits, None
    # Integer arithmetic, because CuPy's float comparisons flush subnormals.
    magnitude = bits & ~sign_bit
    is_nan = magnitude > np.array(np.inf, dtype).view(unsigned)[()]
    xp = get_array_module(column)
    return xp.where(bits > sign_bit, sign_bit - magnitude, sign_bit + magnitude), is_nan


def _merge_masks(masks: Sequence[Array]) -> Array:
    present = [mask for mask in masks if mask is not None]
    return functools.reduce(operator.or_, present) if present else None


def _factorize_on_device(columns: Sequence[Array]) -> Factorization:
    xp = get_array_module(columns[0])
    codes, masks = zip(*map(_encode_column, columns), strict=True)
    is_missing = _merge_masks(masks)

    def sort_words(words: list[Array], is_valid: Array = None) -> Factorization | None:
        if is_missing is not None:  # no float's code has every bit set
            words = [xp.where(is_missing, ~word.dtype.type(0), word) for word in words]
        return _factorize_by_sorting(words, is_missing, is_valid)

    result = None
    # Wide integers usually have narrow ranges. Whether those fit in one word is read with the
    # segment count, so that it costs no synchronization.
    min_bytes = sum(c.itemsize for c in columns if is_float(c.dtype) and c.itemsize == 8)
    if sum(code.itemsize for code in codes) > uint64.itemsize > min_bytes:
        word, is_valid = _pack_by_range(codes)
        result = sort_words([word], is_valid)
    result = result or sort_words(_pack_by_width(codes))
    assert result
    return result


def _pack_by_width(codes: Sequence[Array]) -> list[Array]:
    """Words of at most 64 bits, each of which concatenates consecutive columns."""
    groups: list[list[Array]] = [[]]
    for code in codes:
        if sum(member.itemsize for member in groups[-1]) + code.itemsize > uint64.itemsize:
            groups.append([])
        groups[-1].append(code)
    words = []
    for word, *others in groups:
        byte_count = sum(code.itemsize for code in (word, *others))
        dtype = np.min_scalar_type(256**byte_count - 1)
        for code in others:
            word = word.astype(dtype, copy=False) << dtype.type(8 * code.itemsize) | code
        words.append(word)
    return words


def _pack_by_range(codes: Sequence[Array]) -> tuple[Array, Array]:
    """One mixed-radix word per row, and a 0-d flag that is false if that overflowed."""
    word = None
    packed_range = 1.0
    for code in codes:
        low, high = aminmax(code)
        max_digit = (high - low).astype(uint64)
        digits = (code - low).astype(uint64, copy=False)
        word = digits if word is None else word * (max_digit + uint64.type(1)) + digits
        packed_range = packed_range * (max_digit.astype(float64) + 1)
    # The margin covers the rounding of the product, and leaves the largest word unused.
    return word, packed_range < math.ldexp(1 - 1e-9, 64)


def _factorize_on_host(columns: Sequence[Array]) -> Factorization:
    encoded_columns = itertools.starmap(_encode_key, enumerate(columns))
    word, word_range, is_missing = next(encoded_columns)
    for digits, radix, mask in encoded_columns:
        if word_range * radix > _MAX_PACKED_RANGE:
            digits, radix = _compress_codes(digits, radix)
        if word_range * radix > _MAX_PACKED_RANGE:
            word, word_range = _compress_codes(word, word_range)
        word = word.view(int64)
        word *= radix
        word += digits.view(int64)
        word_range *= radix
        is_missing = _merge_masks([is_missing, mask])
    return _factorize_codes(word, word_range, is_missing)


def _factorize_codes(codes: Array, code_range: int, is_missing: Array) -> Factorization:
    """Factorize 64-bit codes below `code_range`, which are overwritten."""
    row_count = kept_row_count = len(codes)
    if is_missing is not None:
        kept_row_count -= int(np.count_nonzero(is_missing))
        np.copyto(codes, code_range, where=is_missing)
    if code_range > _MAX_TABLE_ENTRIES_PER_ROW * row_count:
        if ranked := _rank_by_hashing(codes.view(uint64)):
            ids, count = ranked
            count -= kept_row_count < row_count
            return Factorization(count, kept_row_count, ids.astype(get_id_dtype(count), copy=False))
        result = _factorize_by_sorting([codes], is_missing)
        assert result
        return result
    codes = codes.view(int64)
    is_present = np.zeros(code_range + 1, bool)
    is_present[codes] = True
    present_codes = np.flatnonzero(is_present[:-1])
    count = len(present_codes)
    table = np.empty(code_range + 1, get_id_dtype(count))
    table[present_codes] = np.arange(count, dtype=table.dtype)
    table[-1] = count
    return Factorization(count, kept_row_count, table.take(codes, mode="clip"))


def _rank_by_hashing(codes: Array) -> tuple[Array, int] | None:
    """Each code's rank among the distinct ones, and their count; None if too many collide."""
    bits = min(len(codes).bit_length(), _MAX_HASH_BITS)
    slots = codes * _HASH_MULTIPLIER
    slots >>= 64 - bits
    slots = slots.view(int64)
    table = np.full(1 << bits, codes[0])  # which marks the unused slots
    table[slots] = codes
    (collided_rows,) = np.nonzero(table.take(slots, mode="clip") != codes)
    if len(collided_rows) * _MIN_ROWS_PER_COLLISION > len(codes):
        return None
    used_slots = np.append(np.flatnonzero(table != codes[0]), slots[0])
    candidates = np.concatenate([table[used_slots], codes[collided_rows]])
    distinct, candidate_ranks = np.unique(candidates, return_inverse=True)
    slot_ranks = np.empty(1 << bits, get_id_dtype(len(distinct)))
    slot_ranks[used_slots] = candidate_ranks[: len(used_slots)]
    ranks = slot_ranks.take(slots, mode="clip")
    ranks[collided_rows] = candidate_ranks[len(used_slots) :]
    return ranks, len(distinct)


def _rank_values(values: Array) -> Array:
    """Each value's rank among the distinct ones, for any dtype that `np.unique` sorts."""
    if values.dtype.kind in "OSTU":  # hashing these is faster than comparing them
        items = values.tolist()
        with contextlib.suppress(TypeError):  # unhashable objects
            ranks = {item: rank for rank, item in enumerate(sorted(set(items)))}
            return np.fromiter(map(ranks.__getitem__, items), int64, len(items))
    return np.unique(values, return_inverse=True)[1]


def _compress_codes(codes: Array, code_range: int) -> tuple[Array, int]:
    result = _factorize_codes(codes, code_range, None)
    return result.ids.astype(int64), result.segment_count


def _is_real(dtype: DType) -> bool:
    return (dtype.kind in "biuf" and dtype.itemsize <= 8) or is_bfloat16(dtype)


def _encode_key(index: int, column: Array) -> tuple[Array, int, Array]:
    """`_encode_host_column`, with an error that names the column if its values have no order."""
    try:
        return _encode_host_column(column)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"keys[{index}] of dtype {column.dtype} cannot be sorted: {error}; its values must be "
            "comparable with each other, and a missing value must be NaN or NaT"
        ) from error


def _encode_host_column(column: Array) -> tuple[Array, int, Array]:
    """New 64-bit codes in the column's order, a bound on them, and the missing rows or None."""
    dtype = column.dtype
    is_missing = None
    if dtype.kind in "mM":
        is_missing = np.isnat(column)
        codes = column.astype(int64)
    elif not _is_real(dtype):
        if dtype.kind not in "SU":
            is_missing = np.isnan(column) if dtype.kind == "T" else column != column
        present = column if is_missing is None else column[~is_missing]
        codes = np.zeros(len(column), int64)
        codes[... if is_missing is None else ~is_missing] = _rank_values(present)
    elif dtype.kind in "iu":
        codes = column
    else:
        codes, is_missing = _encode_column(column.astype(as_dtype(dtype), copy=False))
    if is_missing is not None and not is_missing.any():
        is_missing = None
    if is_missing is not None:  # the codes of missing rows must not widen the range
        np.copyto(codes, codes[is_missing.argmin()], where=is_missing)
    low = int(codes.min())
    code_range = int(codes.max()) - low + 1
    codes = np.subtract(codes, uint64.type(low % 2**64), dtype=uint64, casting="unsafe")
    return codes, code_range, is_missing
