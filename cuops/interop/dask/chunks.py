"""Chunk sizes, and mapping a function over chunks."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array

from cuops.core.arrays import get_array_module
from cuops.core.dtypes import DType
from cuops.core.spec import Array

type Sizes = tuple[int, ...]  # of the chunks along one axis
type Chunks = tuple[Sizes, ...]


def get_boundaries(sizes: Iterable[int]) -> list[int]:
    """The index at which each chunk starts, followed by the extent."""
    return list(itertools.accumulate(sizes, initial=0))


def get_sizes(boundaries: Iterable[int]) -> Sizes:
    """The sizes of the nonempty chunks between `boundaries`, which include 0 and the extent."""
    pairs = itertools.pairwise(sorted(set(boundaries)))
    return tuple(int(stop - start) for start, stop in pairs) or (0,)


def split_extent(extent: int, max_size: int) -> Sizes:
    return get_sizes([*range(0, extent, max_size), extent])


def rechunk_array(x: Array, chunks: Chunks) -> Array:
    # Query planning lacks the peer-to-peer method, which Dask may otherwise choose on a cluster.
    return x if x.chunks == chunks else x.rechunk(chunks, method="tasks")


def rechunk_rows(x: Array, sizes: Sizes) -> Array:
    return rechunk_array(x, (sizes, *x.chunks[1:]))


def remove_empty_chunks(x: Array) -> Array:
    return rechunk_array(x, tuple(tuple(filter(None, sizes)) or (0,) for sizes in x.chunks))


def align_chunks(arrays: Sequence[Array], shape: Sequence[int]) -> tuple[Chunks, list[Array]]:
    """The common chunks of `shape`, and the arrays split into them.

    Axes match from the last one. An axis of another extent than in `shape` keeps its chunks.
    """
    boundaries = [{0, extent} for extent in shape]
    for x in arrays:
        for axis in range(-x.ndim, 0):
            if x.shape[axis] == shape[axis]:
                boundaries[axis].update(get_boundaries(x.chunks[axis]))
    chunks = tuple(map(get_sizes, boundaries))

    def select_chunks(x: Array) -> Chunks:
        axes = range(-x.ndim, 0)
        return tuple(chunks[k] if x.shape[k] == shape[k] else x.chunks[k] for k in axes)

    return chunks, [rechunk_array(x, select_chunks(x)) for x in arrays]


def map_chunks(
    function: Callable[..., Any],
    chunks: Chunks,
    *operands: tuple[Array, Iterable[int]],
    dtype: DType | None = None,
    like: Array = None,
) -> Array:
    """An array of `chunks`, each of which is `function` of one chunk of each operand.

    An operand comes with the result's axis for each of its own axes. A negative one marks an axis
    in one chunk that the result lacks. Along each axis, an operand has one chunk or as many as the
    result, of any sizes. `like`, by default the first operand, gives the chunks' array type.
    """
    pairs = [(x, tuple(axes)) for x, axes in operands]
    operand_axes = {axis for _, axes in pairs for axis in axes}
    meta = meta_from_array(pairs[0][0] if like is None else like)
    return da.blockwise(
        partial(_call_on_chunks, function),
        tuple(range(len(chunks))),
        *itertools.chain(*pairs),
        token=f"cuops-{getattr(function, 'func', function).__name__.strip('_')}",
        align_arrays=False,
        adjust_chunks=dict(enumerate(chunks)),
        new_axes={k: sizes for k, sizes in enumerate(chunks) if k not in operand_axes},
        # Dask hashes the value of a 0-d meta into the task names.
        meta=get_array_module(meta).zeros((0,) * len(chunks), dtype or meta.dtype),
    )


def with_axes(x: Array) -> tuple[Array, range]:
    """An operand of `map_chunks` whose axes are the result's leading axes."""
    return x, range(x.ndim)


def make_chunk_vector(values: Sequence[int]) -> Array:
    """An operand of `map_chunks` that gives one value to each chunk along an axis."""
    return da.from_array(np.array(values, np.int64), 1)


def split_results(
    tuples: Array, dtypes: Iterable[DType], chunks: Chunks | None = None
) -> list[Array]:
    """One array for each item of the tuples that are the chunks of `tuples`."""
    chunks = tuples.chunks if chunks is None else chunks
    return [
        map_chunks(partial(_get_item, index), chunks, with_axes(tuples), dtype=dtype)
        for index, dtype in enumerate(dtypes)
    ]


def _get_item(index: int, items: Sequence[Array]) -> Array:
    return items[index]


@np.errstate(all="ignore")
def _call_on_chunks(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*map(_unwrap_chunk, arguments))


def _unwrap_chunk(argument: Any) -> Any:
    # Dask nests a chunk in one list for each axis that the result lacks.
    while isinstance(argument, list):
        (argument,) = argument
    return argument
