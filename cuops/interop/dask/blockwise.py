"""Rules for the primitives that run on each chunk independently."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from cuops.core.dispatch import apply
from cuops.core.primitive import Primitive
from cuops.core.spec import Array, Spec, replace_extent
from cuops.interop.dask.chunks import (
    align_chunks,
    map_chunks,
    rechunk_array,
    split_results,
    with_axes,
)
from cuops.interop.dask.shape import broadcast_array
from cuops.interop.dask.tree import map_with_origin

_OPERAND_TYPES = (da.Array, np.generic, type(None))


def map_elementwise(primitive: Primitive, specs: Sequence[Spec], *args: Any) -> list[Array]:
    ndim = specs[0].ndim
    chunks, arrays = align_chunks(_select_lazy(args), specs[0].shape)
    operands = [(x, range(ndim - x.ndim, ndim)) for x in arrays]
    tuples = map_chunks(_bind_constants(primitive, args), chunks, *operands)
    return split_results(tuples, [spec.dtype for spec in specs])


def map_sort(primitive: Primitive, specs: Sequence[Spec], x: Array, *params: Any) -> list[Array]:
    _require_one_chunk(x, params[0], "a sort")
    return map_elementwise(primitive, specs, x, *params)


def map_gather(
    primitive: Primitive, specs: Sequence[Spec], x: Array, index: Array, axis: int, *params: Any
) -> list[Array]:
    _require_one_chunk(x, axis, "a gather")
    x = x[tuple(map(slice, replace_extent(index.shape, axis, None)))]
    x = broadcast_array(x, replace_extent(index.shape, axis, x.shape[axis]))
    chunks, _ = align_chunks([index, x], index.shape)
    x = rechunk_array(x, replace_extent(chunks, axis, x.chunks[axis]))
    gather_chunk = _bind_constants(primitive, (x, index, axis, *params))
    tuples = map_chunks(gather_chunk, chunks, with_axes(x), with_axes(rechunk_array(index, chunks)))
    return split_results(tuples, [x.dtype])


def map_whole_segments(
    primitive: Primitive,
    specs: Sequence[Spec],
    x: Array,
    offsets: Array,
    order: Array,
    *others: Any,
) -> list[Array]:
    """For a primitive that treats each column on its own, and whose results end in those of `x`."""
    if x.numblocks[0] > 1:
        raise ValueError(
            f"{primitive.name} needs all the rows of a segment together, but the {len(x)} rows "
            f"along `axis` are in {x.numblocks[0]} chunks; call x.rechunk({{axis: -1}}) first"
        )
    leading_ndim = specs[0].ndim - x.ndim + 1
    chunks = (*[(extent,) for extent in specs[0].shape[:leading_ndim]], *x.chunks[1:])
    operands = [(x, (0, *range(leading_ndim, len(chunks))))]
    operands += [(vector, (0,)) for vector in _select_lazy([offsets, order])]
    tuples = map_chunks(_bind_constants(primitive, (x, offsets, order, *others)), chunks, *operands)
    return split_results(tuples, [spec.dtype for spec in specs])


def map_check_ids(
    primitive: Primitive, specs: Sequence[Spec], ids: Array, count: int, check: bool, start: int
) -> list[Array]:
    check_chunk = partial(_check_chunk_ids, primitive, count, check)
    return [map_with_origin(check_chunk, ids, dtype=specs[0].dtype)]


def _require_one_chunk(x: Array, axis: int, op_name: str) -> None:
    if x.numblocks[axis] > 1:
        raise ValueError(
            f"{op_name} needs axis {axis} in one chunk, but it has {x.numblocks[axis]}; "
            f"call x.rechunk({{{axis}: -1}}) first"
        )


def _select_lazy(args: Sequence[Any]) -> list[Array]:
    return [x for x in args if isinstance(x, da.Array)]


def _bind_constants(primitive: Primitive, args: Sequence[Any]) -> partial[tuple[Array, ...]]:
    """`primitive` as a function of one chunk of each Dask array among its operands and params."""
    operands = list(itertools.takewhile(lambda x: isinstance(x, _OPERAND_TYPES), args))
    scalars = {k: x for k, x in enumerate(operands) if not isinstance(x, da.Array)}
    return partial(_apply_to_chunks, primitive, scalars, tuple(args[len(operands) :]))


def _apply_to_chunks(
    primitive: Primitive, scalars: dict[int, Any], params: tuple[Any, ...], *chunks: Array
) -> tuple[Array, ...]:
    operands = list(chunks)
    for index, scalar in scalars.items():
        operands.insert(index, scalar)
    return apply(primitive, operands, params)


def _check_chunk_ids(
    primitive: Primitive, count: int, check: bool, origin: Sequence[int], ids: Array
) -> Array:
    return apply(primitive, (ids,), (count, check, origin[0]))[0]
