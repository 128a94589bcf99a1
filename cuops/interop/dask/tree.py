"""Tree reduction of partial results that are tuples of arrays."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.core import flatten

from cuops.core.spec import Array
from cuops.interop.dask.chunks import get_boundaries

# The partial results that one task merges, where each may be as large as a chunk.
MAX_FAN_IN = 4

type Partial = tuple[Array, ...]


def map_with_origin(function: Callable[..., Any], *arrays: Array, dtype: Any = None) -> Array:
    """Call `function(origin, *chunks)` on equally chunked arrays.

    `origin` is the index of the chunks' first element.
    """
    boundaries = [get_boundaries(sizes) for sizes in arrays[0].chunks]
    run = partial(_call_with_origin, function, boundaries)
    return da.map_blocks(run, *arrays, meta=meta_from_array(arrays[0], dtype=dtype))


def merge_partials(
    merge: Callable[..., Partial], partials: Array, axes: Sequence[int], fan_in: int | None = None
) -> Array:
    """Merge the chunks of `partials` along `axes`, which are then declared with extent 1.

    `merge(*fields)` gets, for each item of the tuples, that item of adjacent chunks in order.
    """
    return da.reduction(
        partials,
        _return_chunk,
        partial(_merge_nested, merge),
        axis=tuple(axes),
        keepdims=True,
        dtype=partials.dtype,
        split_every=fan_in,
        name="cuops-merge",
        concatenate=False,
        meta=meta_from_array(partials),
    )


def _call_with_origin(
    function: Callable[..., Any], boundaries: Any, *chunks: Array, block_id: Any
) -> Any:
    return function([starts[k] for starts, k in zip(boundaries, block_id, strict=True)], *chunks)


def _return_chunk(chunk: Any, axis: Any, keepdims: bool) -> Any:
    return chunk


@np.errstate(all="ignore")
def _merge_nested(merge: Callable[..., Partial], nested: Any, axis: Any, keepdims: bool) -> Any:
    partials = list(flatten([nested]))
    return partials[0] if len(partials) == 1 else merge(*zip(*partials, strict=True))
