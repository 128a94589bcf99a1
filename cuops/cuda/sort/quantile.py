"""Quantiles within segments: the segmented sort, and then `sort/quantile.cu`."""

import functools
import itertools

import cupy
import numpy as np

from cuops.core.dtypes import int64
from cuops.core.integer_math import ceil_div
from cuops.core.primitive import Primitive, register_planner
from cuops.core.spec import Array, Layout, Plan
from cuops.cuda.compiler import load_kernel
from cuops.cuda.device_properties import make_grid
from cuops.cuda.params import ArrayField, Struct, mirror_constant
from cuops.cuda.sort.segmented import plan_adjacent_sort
from cuops.ops.sort.columns import gather_rows, get_gathered_layout
from cuops.ops.sort.quantile import SEGMENT_QUANTILE, SEGMENT_QUANTILE_TERMS, Quantiles

_FILE = "sort/quantile.cu"
_THREADS = 256
_MAX_QUANTILES = mirror_constant(_FILE, "MAX_QUANTILES", 32)
_QUANTILE_PARAMS = Struct(
    _FILE,
    "QuantileParams",
    row_count=np.int64,
    column_count=np.int64,
    segment_count=np.int64,
    skipna=np.int64,
    first=np.int64,
    count=np.int64,
    total_count=np.int64,
    quantiles=ArrayField(np.float64, _MAX_QUANTILES),
)


def _plan_quantile(
    primitive: Primitive,
    x: Layout,
    offsets: Layout,
    order: Layout | None,
    q: Quantiles,
    skipna: bool,
) -> Plan:
    """Only the terms need indices, so the quantiles take a sort of the values alone."""
    returns_terms = primitive is SEGMENT_QUANTILE_TERMS
    shape, dtype = primitive.infer(x, offsets, order, q, skipna)[-1]
    row_count, segment_count = x.shape[0], offsets.size - 1
    column_count = x.size // row_count
    items = x if order is None else get_gathered_layout(x, row_count)
    sort_segments = plan_adjacent_sort(items, segment_count, with_indices=returns_terms)
    read_quantiles = load_kernel(_FILE, "read_quantiles", x.dtype, dtype)
    grid = make_grid(ceil_div(segment_count * column_count, _THREADS))
    launch_params = [
        _QUANTILE_PARAMS.pack(
            row_count=row_count,
            column_count=column_count,
            segment_count=segment_count,
            skipna=skipna,
            first=index * _MAX_QUANTILES,
            count=len(batch),
            total_count=len(q),
            quantiles=np.resize(batch, _MAX_QUANTILES),
        )
        for index, batch in enumerate(itertools.batched(q, _MAX_QUANTILES))
    ]

    def run_quantile(x: Array, offsets: Array, order: Array) -> tuple[Array, ...]:
        values, indices = sort_segments(x if order is None else gather_rows(x, order), offsets)
        results = cupy.ndarray(shape, dtype)
        rows = cupy.ndarray(shape, int64) if returns_terms else None
        arrays = (values, indices, offsets, order, results, rows)
        for params in launch_params:
            read_quantiles(grid, (_THREADS,), (*arrays, params))
        return (rows, results) if returns_terms else (results,)

    return run_quantile


for _primitive in (SEGMENT_QUANTILE, SEGMENT_QUANTILE_TERMS):
    register_planner(_primitive, "cuda")(functools.partial(_plan_quantile, _primitive))
