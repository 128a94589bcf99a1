"""Constants, broadcasting and reshaping, which Dask's query planning lacks."""

import itertools
import math
from collections.abc import Sequence
from functools import partial

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array

from cuops.core.arrays import collapse_broadcast, is_cupy
from cuops.core.devices import move_to_device, resolve_device
from cuops.core.spec import Array, Shape
from cuops.interop.dask.chunks import (
    Chunks,
    make_chunk_vector,
    map_chunks,
    rechunk_array,
    remove_empty_chunks,
    split_extent,
)
from cuops.ops.shape import broadcast_to, reshape


def as_lazy(x: Array) -> Array:
    """A Dask array in which only an axis of extent 0 has an empty chunk."""
    if not isinstance(x, da.Array):  # name=False skips hashing the values
        return broadcast_array(da.from_array(collapse_broadcast(x), -1, name=False), x.shape)
    if any(map(math.isnan, x.shape)):
        raise ValueError("cuops needs known chunk sizes; call compute_chunk_sizes() first")
    if 0 in x.shape:  # `rechunk` ignores an array whose extents are all 0
        chunks = tuple(tuple(filter(None, sizes)) or (0,) for sizes in x.chunks)
        return make_constant(x.dtype.type(0), chunks, x)
    return remove_empty_chunks(x)


def make_constant(value: np.generic, chunks: Chunks, like: Array) -> Array:
    """An array of `value` whose chunks are broadcast views, with the array type of `like`'s."""
    sizes = [(make_chunk_vector(sizes), (k,)) for k, sizes in enumerate(chunks)]
    fill = partial(_fill_chunk, value, is_cupy(meta_from_array(like)))
    return map_chunks(fill, chunks, *sizes, dtype=value.dtype, like=like)


def broadcast_array(x: Array, shape: Shape) -> Array:
    """`x` as `shape`, with each broadcast axis in one chunk."""
    if x.shape == shape:
        return x
    axes = range(len(shape) - x.ndim, len(shape))
    kept = {k: sizes for k, sizes in zip(axes, x.chunks, strict=True) if sum(sizes) == shape[k]}
    chunks = tuple(kept.get(k, (extent,)) for k, extent in enumerate(shape))
    extents = tuple(None if k in kept else extent for k, extent in enumerate(shape))
    return map_chunks(partial(_broadcast_chunk, extents), chunks, (x, axes))


def reshape_array(x: Array, shape: Shape) -> Array:
    """A nonempty `x` as `shape`.

    The axes fall into groups that have equally many elements in both shapes. Only the first axis
    of each group stays in several chunks.
    """
    source_axes, target_axes = _index_by_outer_size(x.shape), _index_by_outer_size(shape)
    outer_sizes = sorted(source_axes.keys() & target_axes.keys())
    source_chunks = [(extent,) for extent in x.shape]
    target_chunks = [(extent,) for extent in shape]
    labels = [-1 - k for k in range(x.ndim)]
    scales = []
    for outer_size, next_size in itertools.pairwise([*outer_sizes, x.size]):
        source, target = source_axes[outer_size], target_axes[outer_size]
        sizes = x.chunks[source]
        step = x.shape[source] // math.gcd(x.shape[source], shape[target])
        merged_count = math.prod(x.numblocks[source + 1 : source_axes.get(next_size, x.ndim)])
        if step > 1 or merged_count > 1:
            sizes = split_extent(x.shape[source], max(max(sizes) // merged_count // step, 1) * step)
        source_chunks[source] = sizes
        target_chunks[target] = tuple(n * shape[target] // x.shape[source] for n in sizes)
        labels[source] = target
        scales.append((source, target, x.shape[source]))
    x = rechunk_array(x, tuple(source_chunks))
    return map_chunks(partial(_reshape_chunk, shape, scales), tuple(target_chunks), (x, labels))


def _index_by_outer_size(shape: Shape) -> dict[int, int]:
    """Each axis of extent above 1, by the product of the extents before it."""
    return {math.prod(shape[:k]): k for k, extent in enumerate(shape) if extent > 1}


def _fill_chunk(value: np.generic, on_gpu: bool, *sizes: Array) -> Array:
    element = move_to_device(np.asarray(value), resolve_device("cuda" if on_gpu else "cpu"))
    return broadcast_to(element, [size.item() for size in sizes])


def _broadcast_chunk(extents: Sequence[int | None], chunk: Array) -> Array:
    pairs = enumerate(extents, -len(extents))
    return broadcast_to(chunk, [chunk.shape[k] if n is None else n for k, n in pairs])


def _reshape_chunk(shape: Shape, scales: Sequence[tuple[int, int, int]], chunk: Array) -> Array:
    extents = list(shape)
    for source, target, source_extent in scales:
        extents[target] = chunk.shape[source] * shape[target] // source_extent
    return reshape(chunk, extents)
