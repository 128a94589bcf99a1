"""The segment ops that span chunks. Their rows lie along axis 0 of a Dask array."""

from typing import Any

import numpy as np

from cuops.core.dispatch import is_lazy
from cuops.core.reduction import Reduction
from cuops.core.spec import Array
from cuops.interop.dask.segment_expand import expand_by_lazy_ids, expand_by_segments
from cuops.interop.dask.segment_reduce import reduce_by_lazy_ids, reduce_by_segments
from cuops.interop.dask.segment_reducers import REDUCERS, ArgReducer, SegmentReducer
from cuops.interop.dask.shape import as_lazy
from cuops.ops.segment.descriptor import Segments


def reduce_segments(
    x: Array, segments: Segments, reduce: str, fill: np.generic, **options: Any
) -> Array:
    return _run_reducer(REDUCERS[reduce](reduce, fill, **options), x, segments)[0]


def arg_reduce_segments(
    x: Array, segments: Segments, fill: np.generic, *, largest: bool, skipna: bool
) -> list[Array]:
    return _run_reducer(ArgReducer(Reduction.from_direction(largest), fill, skipna), x, segments)


def expand_segments(values: Array, segments: Segments) -> Array:
    if is_lazy(segments._ids):
        return expand_by_lazy_ids(values, as_lazy(segments._ids))
    return expand_by_segments(values, segments)


def _run_reducer(reducer: SegmentReducer, x: Array, segments: Segments) -> list[Array]:
    if is_lazy(segments._ids):
        return reduce_by_lazy_ids(reducer, x, as_lazy(segments._ids), segments.num_segments)
    return reduce_by_segments(reducer, x, segments)
