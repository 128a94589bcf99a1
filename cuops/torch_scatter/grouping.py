"""An N-D `index` or `indptr` as one `Segments`.

A batch axis is one along which the description varies. The batch axes and `dim` are flattened into
the rows, and each batch gets its own range of segments.
"""

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np

from cuops.core.dispatch import is_concrete, is_torch_tensor
from cuops.core.dtypes import get_dtype, int64
from cuops.core.spec import Array, Shape
from cuops.ops.arguments import as_indices, require_integer
from cuops.ops.cast import astype
from cuops.ops.elementwise.arithmetic import add, compare, multiply, subtract, where
from cuops.ops.elementwise.min_max import minimum
from cuops.ops.fill import broadcast_scalar, make_extent_array, make_iota
from cuops.ops.gather import take_along_axis
from cuops.ops.segment.descriptor import Segments
from cuops.ops.shape import broadcast_to, concat, reshape, slice_axis, transpose
from cuops.torch_scatter.capture import defer_range_check, is_capturing, raise_deferred_error
from cuops.torch_scatter.utils import align_shape


class Grouping(NamedTuple):
    """Segments, and the conversions between their rows and the caller's axes."""

    segments: Segments
    permutation: tuple[int, ...]  # the batch axes, `dim`, and then the other axes
    batch_shape: Shape
    item_count: Any  # along `dim`
    group_count: Any  # along `dim`
    # Whether each batch has two more segments, for the items before and after its `indptr`.
    is_padded: bool = False

    def flatten_items(self, items: Array) -> Array:
        return self._merge_batches(_permute_axes(items, self.permutation))

    def flatten_groups(self, groups: Array) -> Array:
        groups, axis = _permute_axes(groups, self.permutation), len(self.batch_shape)
        if self.is_padded:
            # The indices -1 and `group_count` give zeros.
            indices = make_iota(align_shape((self.group_count + 2,), groups.ndim, axis), groups, -1)
            groups = take_along_axis(groups, indices, axis, mode="drop", wrap_negative=False)
        return self._merge_batches(groups)

    def unflatten_items(self, rows: Array) -> Array:
        return self._restore_axes(self._split_batches(rows, self.item_count))

    def unflatten_groups(self, rows: Array) -> Array:
        if not self.is_padded:
            return self._restore_axes(self._split_batches(rows, self.group_count))
        padded = self._split_batches(rows, self.group_count + 2)
        # The operand's own indexing keeps PyTorch's symbolic sizes.
        return self._restore_axes(padded[(*[slice(None)] * len(self.batch_shape), slice(1, -1))])

    def unflatten_indices(self, row_indices: Array) -> Array:
        """Row indices, one for each segment, as indices along `dim`."""
        indices = self.unflatten_groups(row_indices)
        if not self.batch_shape:
            return indices
        shape = align_shape(self.batch_shape, indices.ndim, 0)
        starts = _make_batch_starts(shape, self.item_count, indices)
        return subtract(indices, self._restore_axes(starts))

    def _merge_batches(self, x: Array) -> Array:
        rank = len(self.batch_shape) + 1
        return reshape(x, (math.prod(x.shape[:rank]), *x.shape[rank:])) if rank > 1 else x

    def _split_batches(self, rows: Array, extent: Any) -> Array:
        shape = (*self.batch_shape, extent, *rows.shape[1:])
        return reshape(rows, shape) if self.batch_shape else rows

    def _restore_axes(self, x: Array) -> Array:
        x = _permute_axes(x, tuple(map(self.permutation.index, range(x.ndim))))
        return x.contiguous() if is_torch_tensor(x) else x  # callers rely on `Tensor.view`


def validate_description(description: Any, name: str) -> Array:
    """`index` or `indptr` as an integer operand."""
    description = as_indices(description, name)
    require_integer(get_dtype(description), name)
    return description


def group_by_index(index: Array, item_shape: Shape, axis: int, group_count: Any) -> Grouping:
    """Group the items along `axis` of an array of `item_shape`."""
    index, permutation, batch_shape = _arrange_description(index, "index", item_shape, axis)
    item_count, batch_count = item_shape[axis], math.prod(batch_shape)
    shape = (*batch_shape, item_count)
    if tuple(index.shape) != shape:
        index = broadcast_to(index, shape)
    ids = reshape(index, (batch_count * item_count,)) if batch_shape else index
    if is_capturing(index):
        defer_range_check(index, group_count - 1)
        segments = Segments.from_ids(ids, group_count, mode="drop")
    else:
        raise_deferred_error(index)
        segments = Segments.from_ids(ids, group_count)
    if batch_shape:
        ids = reshape(segments.ids, shape)
        starts = _make_batch_starts((*batch_shape, 1), group_count, ids)
        ids = reshape(where(compare("less", ids, 0), ids, add(ids, starts)), (math.prod(shape),))
        segments = Segments.from_ids(ids, batch_count * group_count, mode="drop")
    return Grouping(segments, permutation, batch_shape, item_count, group_count)


def group_by_indptr(indptr: Array, item_shape: Shape) -> Grouping:
    """Group the items along axis `indptr.ndim - 1` of an array of `item_shape`."""
    axis = indptr.ndim - 1
    item_count, group_count = item_shape[axis], max(indptr.shape[axis] - 1, 0)
    shape = (*item_shape[:axis], indptr.shape[axis], *item_shape[axis + 1 :])
    indptr, permutation, batch_shape = _arrange_description(indptr, "indptr", shape, axis)
    layout = (permutation, batch_shape, item_count, group_count)
    if not indptr.shape[-1]:
        indptr = broadcast_scalar(np.int64(0), (*batch_shape, 1), indptr)
    row_count = math.prod(batch_shape) * item_count
    if is_capturing(indptr):
        defer_range_check(indptr, item_count, is_ascending=True)
        # Without this bound, an invalid value would take items from the next batch.
        offsets = _pad_offsets(minimum(astype(indptr, int64), item_count), item_count)
        segments = Segments.from_offsets(offsets, mode="drop", num_rows=row_count)
        return Grouping(segments, *layout, is_padded=True)
    raise_deferred_error(indptr)
    if not batch_shape and is_concrete(indptr):
        with contextlib.suppress(ValueError):  # it is invalid, or covers only some of the items
            return Grouping(Segments.from_offsets(indptr, num_rows=row_count), *layout)
    offsets = _pad_offsets(astype(indptr, int64), item_count)
    try:
        segments = Segments.from_offsets(offsets, num_rows=row_count)
    except ValueError:
        raise ValueError(
            f"indptr must never decrease and must be in 0..{item_count}, but is {indptr}"
        ) from None
    return Grouping(segments, *layout, is_padded=True)


def _arrange_description(
    description: Array, name: str, shape: Shape, axis: int
) -> tuple[Array, tuple[int, ...], Shape]:
    """The description with only its batch axes and `axis`, the permutation and the batch shape."""
    aligned_shape = align_shape(description.shape, len(shape), axis)
    if len(aligned_shape) != len(shape) or any(
        extent != expected and extent != 1
        for extent, expected in zip(aligned_shape, shape, strict=True)
    ):
        raise ValueError(
            f"{name} of shape {tuple(description.shape)} does not broadcast to {tuple(shape)} "
            f"for dim={axis}"
        )
    if description.ndim == 1:
        return description, (axis, *(k for k in range(len(shape)) if k != axis)), ()
    # An expanded 1-D description needs no batch axes.
    is_torch = is_torch_tensor(description)
    strides = description.stride() if is_torch else getattr(description, "strides", ())
    for k, stride in enumerate(strides):
        if k != axis and stride == 0 and description.shape[k] > 1:
            description = slice_axis(description, k, None, 1)
    aligned_shape = align_shape(description.shape, len(shape), axis)
    batch_axes = [k for k, extent in enumerate(aligned_shape) if k != axis and extent != 1]
    other_axes = [k for k in range(len(shape)) if k != axis and k not in batch_axes]
    permutation = (*batch_axes, axis, *other_axes)
    batch_shape = tuple(shape[k] for k in batch_axes)
    description = _permute_axes(reshape(description, aligned_shape), permutation)
    return reshape(description, (*batch_shape, aligned_shape[axis])), permutation, batch_shape


def _permute_axes(x: Array, permutation: tuple[int, ...]) -> Array:
    return x if permutation == tuple(range(x.ndim)) else transpose(x, permutation)


def _make_batch_starts(shape: Shape, batch_size: Any, like: Array) -> Array:
    return multiply(make_iota(shape, like), make_extent_array(batch_size, int64, like))


def _pad_offsets(indptr: Array, item_count: Any) -> Array:
    """1-D offsets that cover every row, and that ascend only if `indptr` is valid."""
    batch_shape = tuple(indptr.shape[:-1])
    starts = _make_batch_starts((*batch_shape, 1), item_count, indptr)
    offsets = concat([starts, add(indptr, starts)], -1)
    end = make_extent_array(math.prod(batch_shape) * item_count, int64, indptr)
    return concat([reshape(offsets, (math.prod(offsets.shape),)), reshape(end, (1,))])
