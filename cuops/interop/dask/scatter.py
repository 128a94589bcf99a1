"""The rule for scatters: each chunk of items is reduced into targets of its own."""

from collections.abc import Sequence
from functools import partial

import dask.array as da

from cuops.core import dtypes
from cuops.core.dispatch import apply
from cuops.core.primitive import Primitive
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Spec, replace_extent
from cuops.interop.dask.chunks import align_chunks, map_chunks, rechunk_array, with_axes
from cuops.interop.dask.reduce import BINARY_OPS, merge_fields
from cuops.interop.dask.tree import MAX_FAN_IN, Partial, merge_partials
from cuops.ops.cast import astype
from cuops.ops.elementwise.arithmetic import where
from cuops.ops.elementwise.min_max import maximum
from cuops.ops.fill import broadcast_scalar
from cuops.ops.scatter import count_items


def reduce_scatter(
    primitive: Primitive,
    specs: Sequence[Spec],
    x: Array,
    index: Array,
    src: Array,
    axis: int,
    reduction: Reduction,
    include_self: bool,
    check: bool,
) -> list[Array]:
    if 0 in index.shape:
        return [x]
    extent = x.shape[axis]
    chunks, (index, src) = align_chunks([index, src], index.shape)
    scatter_chunk = partial(_scatter_chunk, primitive, extent, axis, reduction, check)
    partials = map_chunks(scatter_chunk, chunks, with_axes(src), with_axes(index))
    merge = partial(merge_fields, [reduction, Reduction.SUM])
    merged = merge_partials(merge, partials, (axis,), MAX_FAN_IN)
    chunks = replace_extent(chunks, axis, (extent,))
    targets = rechunk_array(x[tuple(slice(sum(sizes)) for sizes in chunks)], chunks)
    finalize = partial(_finalize_targets, reduction, include_self)
    result = map_chunks(finalize, chunks, with_axes(merged), with_axes(targets))
    result = _append_unreached_targets(result, x)
    return [rechunk_array(result, replace_extent(result.chunks, axis, x.chunks[axis]))]


def _append_unreached_targets(result: Array, x: Array) -> Array:
    """Off the scattered axis, `index` may be smaller than `x`."""
    for axis, extent in enumerate(x.shape):
        if result.shape[axis] < extent:
            key = tuple(map(slice, result.shape))
            remainder = x[replace_extent(key, axis, slice(result.shape[axis], None))]
            remainder_chunks = replace_extent(result.chunks, axis, remainder.chunks[axis])
            result = da.concatenate([result, rechunk_array(remainder, remainder_chunks)], axis)
    return result


def _scatter_chunk(
    primitive: Primitive,
    extent: int,
    axis: int,
    reduction: Reduction,
    check: bool,
    src: Array,
    index: Array,
) -> Partial:
    if reduction is Reduction.MEAN:
        reduction = Reduction.SUM
    if not reduction.is_extremum:
        src = astype(src, dtypes.widen_dtype(dtypes.get_sum_dtype(src.dtype)))
    shape = replace_extent(src.shape, axis, extent)
    identity = broadcast_scalar(reduction.get_identity(src.dtype), shape, src)
    (values,) = apply(primitive, (identity, index, src), (axis, reduction, True, check))
    return values, count_items(shape, index, axis, src)


def _finalize_targets(reduction: Reduction, include_self: bool, merged: Partial, x: Array) -> Array:
    values, counts = merged
    if include_self:
        values = BINARY_OPS[reduction](values, astype(x, values.dtype))
    if reduction is Reduction.MEAN:
        divisors = maximum(counts + 1 if include_self else counts, 1).astype(values.dtype)
        values = values / divisors if dtypes.is_inexact(x.dtype) else values // divisors
    return where(counts > 0, astype(values, x.dtype), x)
