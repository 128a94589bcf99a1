"""Reductions of high rank, by `cupy.ReductionKernel` and `reduce/high_rank.cuh`."""

import functools

import cupy
from numpy import uint8

from cuops.core.dtypes import get_unsigned_dtype, is_complex
from cuops.core.integer_math import ceil_div
from cuops.core.spec import Array
from cuops.cuda.axes import Axis
from cuops.cuda.compiler import Kernel
from cuops.cuda.reduce.partials import plan_two_passes
from cuops.cuda.reduce.problem import Launch, ReduceProblem
from cuops.cuda.source import read_source
from cuops.cuda.tuning import reduce as tuning


def plan_high_rank_reduce(problem: ReduceProblem) -> Launch:
    """For more than `DEFAULT_RANK` kept or reduced axes after merging.

    CuPy sizes the grid by the output count, so each partial state is one of its outputs.
    """
    x = problem.x
    order = [*(k for k in range(x.ndim) if k not in problem.axes), *problem.axes]
    shape = tuple(x.shape[k] for k in order)
    byte_strides = tuple(x.strides[k] * problem.itemsize for k in order)
    storage_dtype = x.dtype if is_complex(x.dtype) else get_unsigned_dtype(x.dtype)
    split_count = ceil_div(problem.reduced_size, tuning.MAX_HIGH_RANK_SPLIT_ITEMS)
    split_size = ceil_div(problem.reduced_size, split_count)
    partial_count = split_count * problem.output_count
    sizes = (problem.output_count, split_size, problem.reduced_size)
    reducer_type, _, state_bytes = problem.reducer
    kernel = _make_reduction_kernel(reducer_type)

    def write_partials(array: Array, partials: cupy.cuda.MemoryPointer) -> None:
        items = cupy.ndarray(shape, storage_dtype, array.data, byte_strides)
        # Only the shape of this operand matters: it defines CuPy's loops.
        index_space = cupy.ndarray((split_size, partial_count), uint8, array.data, (0, 0))
        states = cupy.ndarray((partial_count,), uint8, partials, (state_bytes,))
        kernel(index_space, items, *sizes, states, axis=0)

    kept = [Axis(extent, (*strides, strides[1])) for extent, strides in problem.kept]
    return plan_two_passes(problem, write_partials, split_count, kept)


@functools.cache
def _make_reduction_kernel(reducer_type: str) -> Kernel:
    # In CuPy's loop, `_i` is the 64-bit output index and `_J` the index of the item within it.
    # With more than one input CuPy never dispatches to CUB, whose loop differs.
    return cupy.ReductionKernel(
        "uint8 index_space, raw X x, int64 output_count, int64 split_size, int64 reduced_size",
        "uint8 state",
        "load_item_state<Reducer>(x, _i, _J, output_count, split_size, reduced_size)",
        "Reducer::merge_states(a, b)",
        "reinterpret_cast<Reducer::State&>(state) = a",
        "Reducer::get_identity()",
        "reduce_high_rank",
        "Reducer::State",
        reduce_dims=False,
        preamble=f"{read_source('reduce/high_rank.cuh')}using Reducer = {reducer_type};\n",
    )
