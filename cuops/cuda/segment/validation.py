"""The launches of `segment/validation.cu`."""

from collections.abc import Callable

import cupy

from cuops.core.dtypes import int64, uint64
from cuops.core.integer_math import ceil_div
from cuops.core.primitive import register_planner
from cuops.core.spec import Array, Layout, Plan
from cuops.cuda.compiler import load_kernel
from cuops.cuda.device_properties import get_device_properties, make_grid
from cuops.cuda.memory import allocate_zeros
from cuops.cuda.params import mirror_constant
from cuops.ops.segment.validation import (
    CLAMP_IDS,
    CLAMP_OFFSETS,
    SORTED_IDS_TO_OFFSETS,
    SUMMARIZE_IDS,
    SUMMARY_SHAPE,
    get_id_dtype,
)

_FILE = "segment/validation.cu"
_THREADS = mirror_constant(_FILE, "segment::THREADS", 256)
_RESIDENT_BLOCKS = 2048 // _THREADS
mirror_constant(_FILE, "sizeof(segment::IdSummary)", uint64.itemsize * SUMMARY_SHAPE[0])


@register_planner(CLAMP_IDS, "cuda")
def plan_clamp_ids(source: Layout, num_segments: int) -> Plan:
    validate_ids = _plan_id_validation(source, num_segments)
    return lambda source: validate_ids(source, None)


@register_planner(SUMMARIZE_IDS, "cuda")
def plan_summarize_ids(source: Layout, num_segments: int | None) -> Plan:
    validate_ids = _plan_id_validation(source, num_segments)

    def summarize_ids(source: Array) -> tuple[Array, ...]:
        summary = allocate_zeros(SUMMARY_SHAPE, uint64)
        return summary, *validate_ids(source, summary)

    return summarize_ids


@register_planner(SORTED_IDS_TO_OFFSETS, "cuda")
def plan_find_offsets(ids: Layout, num_segments: int) -> Plan:
    kernel = load_kernel(_FILE, "find_offsets", ids.dtype)
    grid = make_grid(ceil_div(num_segments + 1, _THREADS))
    constants = (ids.strides[0], ids.size, num_segments)

    def find_offsets(ids: Array) -> tuple[Array]:
        offsets = cupy.ndarray(num_segments + 1, int64)
        kernel(grid, (_THREADS,), (ids, offsets, *constants))
        return (offsets,)

    return find_offsets


@register_planner(CLAMP_OFFSETS, "cuda")
def plan_clamp_offsets(source: Layout) -> Plan:
    kernel = load_kernel(_FILE, "clamp_offsets", source.dtype)
    count = source.size
    chunk_size = ceil_div(count, _THREADS**2) * _THREADS
    chunk_count = ceil_div(count, chunk_size)
    constants = (source.strides[0], count, chunk_size)

    def clamp_offsets(source: Array) -> tuple[Array]:
        offsets = cupy.ndarray(count, int64)
        chunk_maxima = None
        if chunk_count > 1:
            chunk_maxima = cupy.ndarray(chunk_count, uint64)
            kernel((chunk_count - 1,), (_THREADS,), (source, None, chunk_maxima, *constants))
        kernel((chunk_count,), (_THREADS,), (source, offsets, chunk_maxima, *constants))
        return (offsets,)

    return clamp_offsets


def _plan_id_validation(
    source: Layout, num_segments: int | None
) -> Callable[[Array, Array], tuple[Array, ...]]:
    """The function takes the ids and a summary or None. Given `num_segments`, it returns a copy."""
    row_count = source.size
    dtype = get_id_dtype(num_segments or 0)
    kernel = load_kernel(_FILE, "validate_ids", source.dtype, dtype)
    max_blocks = get_device_properties().multiprocessors * _RESIDENT_BLOCKS
    grid = (min(ceil_div(row_count, _THREADS) or 1, max_blocks),)
    constants = (source.strides[0], row_count, -1 if num_segments is None else num_segments)

    def validate_ids(source: Array, summary: Array) -> tuple[Array, ...]:
        ids = None if num_segments is None else cupy.ndarray(row_count, dtype)
        kernel(grid, (_THREADS,), (source, ids, summary, *constants))
        return () if ids is None else (ids,)

    return validate_ids
