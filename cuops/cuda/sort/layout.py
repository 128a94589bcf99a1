"""The rows of a sort, and their layout in memory."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cuops.core.spec import Layout, replace_extent
from cuops.cuda.axes import (
    Axis,
    broadcast_axes,
    count_elements,
    get_indexer_struct,
    merge_axes,
    pack_indexer,
)
from cuops.cuda.params import Struct

_SECTOR_BYTES = 32
ROW_LAYOUT = Struct(
    "sort/row_layout.cuh", "RowLayout", stride=np.int64, indexer=get_indexer_struct(1, 2)
)


class RowLayout(NamedTuple):
    """Element i of row r is at `i * stride + r % period * row_stride + r // period * outer_stride`.

    With a `period` of 1, it is at `i * stride + r * row_stride`.
    """

    stride: int
    row_stride: int = 0
    period: int = 1
    outer_stride: int = 0

    def pack(self) -> np.void:
        axes = [Axis(self.period, (self.row_stride,))]
        if self.period > 1:
            axes.append(Axis(1, (self.outer_stride,)))
        return ROW_LAYOUT.pack(stride=self.stride, indexer=pack_indexer(axes, 1, 2))

    def count_sector_rows(self, itemsize: int) -> int:
        """How many consecutive rows must be accessed together to use whole sectors."""
        if abs(self.row_stride) >= abs(self.stride):
            return 1
        return max(_SECTOR_BYTES // (itemsize * max(abs(self.row_stride), 1)), 1)


def get_row_layout(x: Layout, axis: int) -> RowLayout | None:
    """The layout of the rows along `axis`, or None if the other axes do not merge into two."""
    axes = broadcast_axes(x.shape, x)
    length, (stride,) = axes.pop(axis)
    stride = stride if length > 1 else 1
    if count_elements(axes) == 1:
        return RowLayout(stride, length)
    match merge_axes(reversed(axes)):
        case [Axis(_, (row_stride,))]:
            return RowLayout(stride, row_stride)
        case [Axis(period, (row_stride,)), Axis(_, (outer_stride,))]:
            return RowLayout(stride, row_stride, period, outer_stride)
    return None


@dataclass(frozen=True)
class SortProblem:
    """`count` rows of `length`; or, if `is_listed`, at most `count` rows of `length` in total."""

    dtype: np.dtype
    count: int
    length: int
    input: RowLayout
    output: RowLayout
    descending: bool
    output_length: int  # the most results to write for a row
    with_indices: bool = True
    is_listed: bool = False  # whether a kernel appends the rows to a work list
    is_in_place: bool = False  # whether the indices overwrite the input
    is_preloaded: bool = False  # whether a kernel puts values and indices in the pass buffers
    column_length: int = 0  # nonzero if the listed rows are segments of several columns

    @classmethod
    def from_axis(
        cls, x: Layout, axis: int, output_length: int, *, descending: bool
    ) -> "SortProblem":
        """The rows of `x` or, if `get_row_layout` finds none, of a contiguous copy."""
        length = x.shape[axis]
        copy = Layout.from_shape(x.shape, x.dtype)
        result = Layout.from_shape(replace_extent(x.shape, axis, output_length), x.dtype)
        source = get_row_layout(x, axis) or get_row_layout(copy, axis)
        target = get_row_layout(result, axis)
        assert source and target
        return cls(x.dtype, x.size // length, length, source, target, descending, output_length)

    @classmethod
    def from_segments(
        cls, x: Layout, count: int, min_length: int, output_length: int, *, descending: bool
    ) -> "SortProblem":
        """Those of the `count` segments of each column that have at least `min_length` rows.

        `get_row_layout(x, 0)` must find a layout.
        """
        row_count = x.shape[0]
        column_count = x.size // row_count
        count = min(row_count // min_length, count) * column_count
        source = get_row_layout(x, 0) if column_count > 1 else RowLayout(x.strides[0])
        assert source
        layouts = source, RowLayout(column_count)
        problem = cls(x.dtype, count, x.size, *layouts, descending, output_length, is_listed=True)
        return replace(problem, column_length=row_count) if column_count > 1 else problem

    @property
    def size(self) -> int:
        return self.length if self.is_listed else self.count * self.length
