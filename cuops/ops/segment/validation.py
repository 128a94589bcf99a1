"""The primitives that check offsets, lengths and ids, and return private copies of them."""

from types import ModuleType
from typing import NamedTuple

import numpy as np

from cuops.core.arrays import get_array_module
from cuops.core.dim import is_provably_different, is_provably_equal, is_provably_greater
from cuops.core.dispatch import apply
from cuops.core.dtypes import DType, int32, int64, uint64
from cuops.core.errors import IndexOutOfRange
from cuops.core.primitive import Primitive
from cuops.core.spec import Array, Layout, Plan, Spec
from cuops.ops.arguments import require_integer
from cuops.ops.cast import plan_alias
from cuops.ops.reduce.arg_reduce import max_with_index


class IdSummary(NamedTuple):
    """The first result of `SUMMARIZE_IDS`."""

    invalid_count: int
    first_invalid_distance: int  # from the first invalid id to the end
    max_id: int  # of the valid ids; only computed without `num_segments`
    is_unsorted: int  # only meaningful if every id is valid


SUMMARY_SHAPE = (len(IdSummary._fields),)


def get_id_dtype(num_segments: int) -> DType:
    """Narrow ids halve the bytes of ids that every later op reads."""
    return int32 if is_provably_greater(2**31, num_segments) else int64


def _find_first_true(flags: Array) -> int | None:
    found, index = max_with_index(flags)
    return int(index) if found else None


def _require_vector(x: Spec, name: str) -> None:
    require_integer(x.dtype, name)
    if x.ndim != 1:
        raise ValueError(f"{name} must be 1-D, not of shape {x.shape}")


def _infer_offsets(offsets: Spec, rows: int | None) -> tuple[Spec]:
    _require_vector(offsets, "offsets")
    if is_provably_equal(offsets.shape[0], 0):
        raise ValueError("offsets must start with 0, but there is no offsets[0]")
    return (Spec(offsets.shape, int64),)


def _plan_offsets(xp: ModuleType, layout: Layout, rows: int | None) -> Plan:
    def check_offsets(source: Array) -> tuple[Array]:
        offsets = source.astype(int64, order="C")
        is_invalid = xp.empty(offsets.shape, bool)
        xp.not_equal(offsets[:1], 0, out=is_invalid[:1])
        xp.less(offsets[1:], offsets[:-1], out=is_invalid[1:])
        if rows is not None:
            is_invalid |= offsets > rows
            is_invalid[-1:] |= offsets[-1:] < rows
        if (index := _find_first_true(is_invalid)) is not None:
            end = "" if rows is None else f", and end at len(x) = {rows}"
            raise ValueError(
                f"offsets[{index}] is {source[index]}, but offsets must start at 0 and never "
                f"decrease{end}; for one id per row, use Segments.from_ids"
            )
        return (offsets,)

    return check_offsets


def _infer_lengths(lengths: Spec) -> tuple[Spec]:
    _require_vector(lengths, "lengths")
    return (Spec((lengths.shape[0] + 1,), int64),)


def _plan_lengths(xp: ModuleType, layout: Layout) -> Plan:
    def check_lengths(source: Array) -> tuple[Array]:
        lengths = source.astype(int64)
        offsets = xp.zeros(layout.size + 1, int64)
        if layout.size:
            offsets[1:] = xp.cumsum(lengths)
            if (index := _find_first_true((lengths < 0) | (offsets[1:] < 0))) is not None:
                raise ValueError(
                    f"lengths[{index}] is {source[index]}, but lengths must be at least 0 "
                    "and add up to less than 2**63"
                )
        return (offsets,)

    return check_lengths


def _infer_clamped_offsets(offsets: Spec) -> tuple[Spec]:
    _require_vector(offsets, "offsets")
    if is_provably_equal(offsets.shape[0], 0):
        raise ValueError("offsets must have at least one element, but there is no offsets[0]")
    return (Spec(offsets.shape, int64),)


def _plan_clamped_offsets(xp: ModuleType, layout: Layout) -> Plan:
    limit = min(np.iinfo(layout.dtype).max, np.iinfo(int64).max)
    return lambda source: (xp.maximum.accumulate(source.clip(0, limit).astype(int64)),)


def _plan_partial_layout(xp: ModuleType, layout: Layout, rows: int) -> Plan:
    def rotate_rows(source: Array) -> tuple[Array, Array]:
        offsets = xp.minimum(source, rows)
        order = xp.arange(rows, dtype=int64) + offsets[:1]
        order %= max(rows, 1)
        return offsets - offsets[:1], order

    return rotate_rows


def _infer_ids(ids: Spec, num_segments: int, *_: object) -> tuple[Spec]:
    _require_vector(ids, "ids")
    return (Spec(ids.shape, get_id_dtype(num_segments)),)


def _infer_summary(ids: Spec, num_segments: int | None) -> tuple[Spec, ...]:
    _require_vector(ids, "ids")
    summary = Spec(SUMMARY_SHAPE, uint64)
    return (summary,) if num_segments is None else (summary, *_infer_ids(ids, num_segments))


def _plan_summary(xp: ModuleType, layout: Layout, num_segments: int | None) -> Plan:
    row_count = layout.size

    def summarize_ids(source: Array) -> tuple[Array, ...]:
        low, high = (int(source.min()), int(source.max())) if row_count else (0, -1)
        limit = max(high + 1, 0) if num_segments is None else num_segments
        copies = [] if num_segments is None else [source.astype(get_id_dtype(limit), order="C")]
        if low >= 0 and high < limit:
            summary = (0, 0, max(high, 0), int(xp.count_nonzero(source[1:] < source[:-1])))
        else:
            is_invalid = (source < 0) | (source >= limit)
            distance = row_count - int(is_invalid.argmax())
            summary = (int(xp.count_nonzero(is_invalid)), distance, max(high, 0), 1)
            for ids in copies:
                xp.copyto(ids, limit, where=is_invalid)
        return xp.array(summary, uint64), *copies

    return summarize_ids


def _plan_clamped_ids(xp: ModuleType, layout: Layout, num_segments: int) -> Plan:
    def clamp_ids(source: Array) -> tuple[Array]:
        # A negative id becomes larger than any `num_segments`.
        ids = xp.minimum(source.astype(uint64), num_segments)
        return (ids.astype(get_id_dtype(num_segments)),)

    return clamp_ids


def summarize_ids(source: Array, num_segments: int | None) -> tuple[IdSummary, Array]:
    """The summary of concrete ids, which synchronizes, and given `num_segments` their copy."""
    summary, *copies = apply(SUMMARIZE_IDS, (source,), (num_segments,))
    return IdSummary(*summary.tolist()), copies[0] if copies else None


def require_valid_ids(source: Array, summary: IdSummary, num_segments: int, start: int = 0) -> None:
    if summary.invalid_count:
        index = len(source) - summary.first_invalid_distance
        raise IndexOutOfRange(
            f"ids[{start + index}] is {source[index]}, which is out of range for "
            f"{num_segments} segments"
        )


def _plan_ids(xp: ModuleType, layout: Layout, num_segments: int, check: bool, start: int) -> Plan:
    def check_ids(source: Array) -> tuple[Array]:
        summary, ids = summarize_ids(source, num_segments)
        require_valid_ids(source, summary, num_segments, start)
        return (ids,)

    return check_ids if check else lambda source: apply(CLAMP_IDS, (source,), (num_segments,))


def _infer_rows(x: Spec, rows: int) -> tuple[Spec]:
    if is_provably_different(x.shape[0], rows):
        raise ValueError(f"the array has {x.shape[0]} rows, but the segments need {rows}")
    return (x,)


def _plan_sorted_ids_to_offsets(xp: ModuleType, layout: Layout, num_segments: int) -> Plan:
    dtype = layout.dtype if num_segments <= np.iinfo(layout.dtype).max else int64
    return lambda ids: (
        xp.searchsorted(ids, xp.arange(num_segments + 1, dtype=dtype)).astype(int64, copy=False),
    )


def find_row_ids(offsets: Array, rows: Array) -> Array:
    """Each row's segment; the number of segments for a row outside the offsets."""
    xp = get_array_module(offsets)
    ids = xp.searchsorted(offsets[1:], rows, side="right")
    xp.copyto(ids, len(offsets) - 1, where=rows < offsets[:1])
    return ids


# The checks read their result on the host, which a CUDA graph cannot do.
CHECK_OFFSETS = Primitive(
    "check_offsets", _infer_offsets, is_capturable=False, generic_planner=_plan_offsets
)
CHECK_LENGTHS = Primitive(
    "check_lengths", _infer_lengths, is_capturable=False, generic_planner=_plan_lengths
)
# A dropped row gets the id `num_segments`. `start` is the index of the first id, for errors.
CHECK_IDS = Primitive("check_ids", _infer_ids, is_capturable=False, generic_planner=_plan_ids)
# `CHECK_IDS` without the check, and so without a synchronization.
CLAMP_IDS = Primitive("clamp_ids", _infer_ids, generic_planner=_plan_clamped_ids)
# An `IdSummary` and, unless `num_segments` is None, the result of `CLAMP_IDS`.
SUMMARIZE_IDS = Primitive("summarize_ids", _infer_summary, generic_planner=_plan_summary)
# The running maximum of any integers, from 0: partial offsets, which may exceed the row count.
CLAMP_OFFSETS = Primitive(
    "clamp_offsets", _infer_clamped_offsets, generic_planner=_plan_clamped_offsets
)
# The `offsets` and `order` of partial offsets. `order` rotates the leading dropped rows to the end.
PARTIAL_LAYOUT = Primitive(
    "partial_layout",
    lambda offsets, rows: (Spec(offsets.shape, int64), Spec((rows,), int64)),
    generic_planner=_plan_partial_layout,
)
# Passes x through. In a program, it checks a row count that was unknown while tracing.
CHECK_ROWS = Primitive(
    "check_rows",
    _infer_rows,
    vjp=lambda context, rows: context.grads,
    generic_planner=plan_alias,
    may_alias=True,
)
# Each row's segment, from the offsets, for rows that are chunked like the first operand.
OFFSETS_TO_IDS = Primitive(
    "offsets_to_ids",
    lambda like, offsets, rows: (Spec((rows,), int64),),
    generic_planner=(
        lambda xp, like, layout, rows: lambda _, offsets: (find_row_ids(offsets, xp.arange(rows)),)
    ),
)
# The offsets of sorted ids.
SORTED_IDS_TO_OFFSETS = Primitive(
    "sorted_ids_to_offsets",
    lambda ids, num_segments: (Spec((num_segments + 1,), int64),),
    generic_planner=_plan_sorted_ids_to_offsets,
)
