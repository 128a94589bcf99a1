"""Walking several strided arrays together: the host side of `thread/strided_indexer.cuh`."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from cuops.core.integer_math import ceil_div
from cuops.core.spec import Layout
from cuops.cuda.params import (
    FAST_DIVISOR_64,
    ArrayField,
    Struct,
    mirror_constant,
    pack_fast_divisor,
)

_FILE = "thread/strided_indexer.cuh"
DEFAULT_RANK = mirror_constant(_FILE, "DEFAULT_RANK", 4)
VECTOR_BYTES = 16


class Axis(NamedTuple):
    """Lists of these run from the fastest axis to the slowest."""

    extent: int
    strides: tuple[int, ...]  # one per array


def broadcast_axes(shape: tuple[int, ...], *layouts: Layout | None) -> list[Axis]:
    """The axes of `shape` in its own order, with each layout's stride; 0 for an absent one."""

    def stride(layout: Layout | None, k: int) -> int:
        return layout.strides[k] if layout and -k <= layout.ndim and layout.shape[k] > 1 else 0

    return [Axis(shape[k], tuple(stride(x, k) for x in layouts)) for k in range(-len(shape), 0)]


def merge_axes(axes: Iterable[Axis]) -> list[Axis]:
    """The same walk over the fewest axes, and at least one."""
    axes = list(axes)
    result: list[Axis] = []
    for axis in (axis for axis in axes if axis.extent > 1):
        if result and axis.strides == tuple(result[-1].extent * s for s in result[-1].strides):
            result[-1] = Axis(result[-1].extent * axis.extent, result[-1].strides)
        else:
            result.append(axis)
    return result or [Axis(1, (0,) * len(axes[0].strides) if axes else ())]


def sort_axes_by_stride(axes: Iterable[Axis]) -> list[Axis]:
    """Merged axes, in the order in which the first array is best read."""
    return merge_axes(sorted(axes, key=lambda axis: abs(axis.strides[0]) or math.inf))


def is_inner_axis(axis: Axis, other: Axis, array: int = 0) -> bool:
    """Whether neighbouring threads had better go along `axis` of an array than along `other`."""
    return 0 < abs(axis.strides[array]) <= (abs(other.strides[array]) or math.inf)


def count_elements(axes: Iterable[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


def vectorize_axes(axes: Sequence[Axis], width: int) -> list[Axis]:
    """The walk that takes `width` elements of the fastest axis at a time."""
    extent, strides = axes[0]
    return merge_axes([Axis(extent // width, tuple(width * s for s in strides)), *axes[1:]])


def choose_vector_width(max_width: int, *multiples: int) -> int:
    """The largest power of two, up to `max_width`, that divides each of `multiples`."""
    return math.gcd(max_width, *multiples)


def choose_compiled_rank(*walks: Sequence[Axis]) -> int:
    """The `RANK` of the `Axes` that can hold each of these walks."""
    return ceil_div(max(map(len, walks)), DEFAULT_RANK) * DEFAULT_RANK


@functools.cache
def get_indexer_struct(array_count: int, max_rank: int = DEFAULT_RANK) -> Struct:
    strides = ArrayField(np.int64, array_count)
    axis = Struct(
        _FILE, f"IndexerAxis<{array_count}>", inner_extent=FAST_DIVISOR_64, strides=strides
    )
    name = f"StridedIndexer<{array_count}, {max_rank}>"
    return Struct(_FILE, name, rank=np.int64, axes=ArrayField(axis, max_rank))


def pack_indexer(axes: Sequence[Axis], array_count: int, max_rank: int = DEFAULT_RANK) -> np.void:
    """A `StridedIndexer` for the first `array_count` strides of each axis.

    Only the last axis may have an extent of 1, which `merge_axes` ensures.
    """
    record = np.zeros((), get_indexer_struct(array_count, max_rank).dtype)
    record["rank"] = max(len(axes), 1)
    inner = Axis(2, (0,) * array_count)
    for k, axis in enumerate(axes):
        divisor = pack_fast_divisor(inner.extent, bits=64)
        record["axes"]["inner_extent"][k] = np.frombuffer(divisor, FAST_DIVISOR_64.dtype)[0]
        record["axes"]["strides"][k] = [
            axis.strides[array] - inner.extent * inner.strides[array]
            for array in range(array_count)
        ]
        inner = axis
    return np.void(record.tobytes())
