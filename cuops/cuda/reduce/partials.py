"""Launching a reduction kernel, followed by `reduce_partials` if it writes partial states."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import cupy
from numpy import int64, void

from cuops.core.integer_math import ceil_div, round_up_to_power_of_two
from cuops.core.spec import Array
from cuops.cuda.axes import Axis, choose_compiled_rank
from cuops.cuda.compiler import Kernel
from cuops.cuda.device_properties import make_grid
from cuops.cuda.params import Struct
from cuops.cuda.reduce.launch_config import MAX_BLOCK_THREADS, REDUCE_FILE, LaunchConfig
from cuops.cuda.reduce.problem import Launch, ReduceProblem, get_axes_struct


class DeferredAxis(NamedTuple):
    """A short reduced axis that the first kernel keeps; see the C++ struct of this name."""

    extent: int = 1
    state_stride: int = 1
    index_scale: int = 1
    index_stride: int = 0
    remainder: int = 0


NO_DEFERRED_AXIS = DeferredAxis()
_DEFERRED_AXIS = Struct(REDUCE_FILE, "DeferredAxis", **dict.fromkeys(DeferredAxis._fields, int64))


@functools.cache
def _get_params_struct(rank: int) -> Struct:
    return Struct(
        REDUCE_FILE,
        f"PartialParams<{rank}>",
        axes=get_axes_struct(3, rank),
        state_count=int64,
        deferred=_DEFERRED_AXIS,
    )


def plan_launch(
    problem: ReduceProblem,
    kernel: Kernel,
    config: LaunchConfig,
    params: void,
    deferred: DeferredAxis = NO_DEFERRED_AXIS,
) -> Launch:
    grid, block, _ = config
    if config.split_count * deferred.extent == 1:
        return lambda x, first, second: kernel(grid, block, (x, first, second, None, params))

    def write_partials(x: Array, partials: cupy.cuda.MemoryPointer) -> None:
        kernel(grid, block, (x, None, None, partials.ptr, params))

    # A split stores its states in the order of the kernel's columns.
    kept = []
    state_stride = 1
    for extent, strides in problem.kept:
        kept.append(Axis(extent, (*strides, state_stride)))
        state_stride *= extent * (deferred.extent if state_stride == 1 else 1)
    return plan_two_passes(problem, write_partials, config.split_count, kept, deferred)


def plan_two_passes(
    problem: ReduceProblem,
    write_partials: Callable[[Array, cupy.cuda.MemoryPointer], None],
    split_count: int,
    kept: list[Axis],
    deferred: DeferredAxis = NO_DEFERRED_AXIS,
) -> Launch:
    """`kept` has the strides in x, in the results and in the states of one split."""
    state_count = split_count * deferred.extent
    if state_count >= 2**31:  # the kernel's loop counter has 32 bits
        raise ValueError(f"reduction too large: {state_count=} per output must be below 2**31")
    workspace_bytes = state_count * problem.output_count * problem.reducer.state_bytes
    # The merge is latency-bound, so each thread loads only a few states.
    group_size = min(round_up_to_power_of_two(ceil_div(state_count, 4)), MAX_BLOCK_THREADS)
    block = (MAX_BLOCK_THREADS // group_size, group_size)
    grid = make_grid(ceil_div(problem.output_count, block[0]))
    rank = choose_compiled_rank(kept, problem.reduced_by_index)
    kernel = problem.load_kernel("reduce_partials", rank)
    params = _get_params_struct(rank).pack(
        axes=problem.pack_axes(kept, problem.reduced_by_index, rank),
        state_count=state_count,
        deferred=_DEFERRED_AXIS.pack(**deferred._asdict()),
    )

    def launch_kernels(x: Array, first: Array, second: Array) -> None:
        partials = cupy.cuda.alloc(workspace_bytes)
        write_partials(x, partials)
        kernel(grid, block, (x, first, second, partials.ptr, params))

    return launch_kernels
