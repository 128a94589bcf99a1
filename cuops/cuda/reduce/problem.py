"""A reduction with its axes merged, from which every kernel of `reduce/reduce.cu` is planned."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from numpy import int64, void

from cuops.core.dtypes import DType
from cuops.core.spec import Array, Layout, get_reduced_shape
from cuops.cuda.axes import (
    DEFAULT_RANK,
    VECTOR_BYTES,
    Axis,
    choose_vector_width,
    count_elements,
    get_indexer_struct,
    merge_axes,
    pack_indexer,
    sort_axes_by_stride,
)
from cuops.cuda.compiler import Kernel, load_kernel
from cuops.cuda.params import Struct, mirror_constant
from cuops.cuda.reduce.launch_config import REDUCE_FILE
from cuops.cuda.tuning import reduce as tuning

# Launches the kernels on x and the two results, either of which may be None.
type Launch = Callable[[Array, Array, Array], None]


@functools.cache
def get_axes_struct(array_count: int = 2, rank: int = DEFAULT_RANK) -> Struct:
    return Struct(
        REDUCE_FILE,
        f"ReduceAxes<{array_count}, {rank}>",
        input_offset=int64,
        column_count=int64,
        kept=get_indexer_struct(array_count, rank),
        reduced_size=int64,
        reduced=get_indexer_struct(1, rank),
    )


class Reducer(NamedTuple):
    cpp_type: str  # in thread/reducers.cuh
    output_type: DType | str  # of the first result
    state_bytes: int


class ReduceProblem:
    """Each list of axes runs from the innermost to the outermost."""

    def __init__(
        self,
        x: Layout,
        axes: tuple[int, ...],
        reducer: Reducer,
        *,
        keepdim: bool,
        needs_indices: bool = False,
    ) -> None:
        self.x = x
        self.axes = axes
        self.reducer = reducer
        self.result_shape = get_reduced_shape(x.shape, axes, keepdim)
        self.itemsize = x.dtype.itemsize
        self.full_width = VECTOR_BYTES // self.itemsize
        mirror_constant(REDUCE_FILE, f"sizeof({reducer.cpp_type}::State)", reducer.state_bytes)
        # The fewest items that justify a state in the workspace.
        self.min_split_size = tuning.MIN_INPUT_TO_STATE_RATIO * reducer.state_bytes // self.itemsize

        self.input_offset = 0  # of the element of x from which the strides below count
        kept: list[Axis] = []
        reduced: list[Axis] = []
        for k in reversed(range(x.ndim)):
            extent = x.shape[k]
            stride = x.strides[k]
            if k not in axes:
                kept.append(Axis(extent, (stride, count_elements(kept))))
            elif needs_indices:
                reduced.append(Axis(extent, (stride, count_elements(reduced))))
            else:  # the order is free, so a reversed axis is read forwards
                self.input_offset += min(stride, 0) * (extent - 1)
                reduced.append(Axis(extent, (abs(stride), 0)))
        # In memory order, with the strides in x and in the results.
        self.kept = sort_axes_by_stride(kept or [Axis(1, (0, 0))])
        # In memory order, with the strides in x and in the reduced index.
        self.reduced = sort_axes_by_stride(reduced)
        self.reduced_by_index = merge_axes(reduced) if needs_indices else self.reduced
        self.output_count = count_elements(kept)
        self.reduced_size = count_elements(reduced)

    def choose_width(self, max_width: int, other_axes: Sequence[Axis], *extents: int) -> int:
        """The widest vector that stays aligned along `other_axes` and divides `extents`."""
        offset = self.x.misalignment // self.itemsize + self.input_offset
        strides = (axis.strides[0] for axis in other_axes)
        return choose_vector_width(max_width, offset, *extents, *strides)

    def load_kernel(self, name: str, *arguments: int) -> Kernel:
        cpp_type, output_type, _ = self.reducer
        return load_kernel(REDUCE_FILE, name, cpp_type, output_type, *arguments)

    def pack_axes(self, kept: list[Axis], reduced: list[Axis], rank: int = DEFAULT_RANK) -> void:
        array_count = len(kept[0].strides)
        return get_axes_struct(array_count, rank).pack(
            input_offset=self.input_offset,
            column_count=count_elements(kept),
            kept=pack_indexer(kept, array_count, rank),
            reduced_size=count_elements(reduced),
            reduced=pack_indexer(reduced, 1, rank),
        )
