"""Planners for sums, means, extrema and their indices over any axes."""

import math

import cupy

from cuops.core import dtypes
from cuops.core.dtypes import DType
from cuops.core.primitive import register_planner
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Layout, Plan
from cuops.cuda.compiler import format_template
from cuops.cuda.reduce.kernels import plan_kernels
from cuops.cuda.reduce.problem import ReduceProblem, Reducer
from cuops.ops.reduce.arg_reduce import ARG_REDUCE
from cuops.ops.reduce.values import AMINMAX, REDUCE_EXTREMUM, REDUCE_SUM

# The largest reduced size for 32-bit indices, whose last value is the identity's.
MAX_32_BIT_REDUCED_SIZE = 2**32 - 1


@register_planner(REDUCE_SUM, "cuda")
@register_planner(REDUCE_EXTREMUM, "cuda")
def plan_reduce(
    x: Layout, reduction: Reduction, axes: tuple[int, ...], keepdim: bool, dtype: DType
) -> Plan:
    name = "Mean" if reduction == Reduction.MEAN else "Sum"
    if reduction.is_extremum:
        cpp_type = format_template("Extremum", x.dtype, reduction == Reduction.AMAX)
        reducer = Reducer(cpp_type, x.dtype, _get_key_bytes(x))
    elif dtypes.is_complex(dtype):
        real_dtype = dtypes.get_real_dtype(dtype)
        output_type = format_template("Complex", real_dtype)
        reducer = Reducer(
            format_template(f"Complex{name}", real_dtype), output_type, dtype.itemsize
        )
    elif dtypes.is_float(x.dtype):
        state_dtype = dtypes.widen_dtype(dtype)
        reducer = Reducer(format_template(name, x.dtype, state_dtype), dtype, state_dtype.itemsize)
    else:
        reducer = Reducer(format_template(name, x.dtype), dtype, 8)
    return _plan_results(ReduceProblem(x, axes, reducer, keepdim=keepdim), dtype, None)


@register_planner(AMINMAX, "cuda")
def plan_aminmax(x: Layout, axes: tuple[int, ...], keepdim: bool) -> Plan:
    reducer = Reducer(format_template("MinAndMax", x.dtype), x.dtype, 2 * _get_key_bytes(x))
    return _plan_results(ReduceProblem(x, axes, reducer, keepdim=keepdim), x.dtype, x.dtype)


@register_planner(ARG_REDUCE, "cuda")
def plan_arg_reduce(
    x: Layout, largest: bool, axes: tuple[int, ...], keepdim: bool, with_values: bool
) -> Plan:
    index_bytes = 4 if math.prod(x.shape[k] for k in axes) <= MAX_32_BIT_REDUCED_SIZE else 8
    cpp_type = format_template("ArgReduce", x.dtype, largest, f"u{8 * index_bytes}")
    reducer = Reducer(cpp_type, x.dtype, 2 * max(index_bytes, _get_key_bytes(x)))
    problem = ReduceProblem(x, axes, reducer, keepdim=keepdim, needs_indices=True)
    return _plan_results(problem, x.dtype if with_values else None, dtypes.int64)


def _get_key_bytes(x: Layout) -> int:
    return max(x.dtype.itemsize, 4)


def _plan_results(
    problem: ReduceProblem, first_dtype: DType | None, second_dtype: DType | None
) -> Plan:
    """The plan that allocates and computes each result whose dtype is not None."""
    launch_kernels = plan_kernels(problem)
    shape = problem.result_shape

    def run_plan(x: Array) -> tuple[Array, ...]:
        first = None if first_dtype is None else cupy.ndarray(shape, first_dtype)
        second = None if second_dtype is None else cupy.ndarray(shape, second_dtype)
        launch_kernels(x, first, second)
        return (first,) if second is None else (second,) if first is None else (first, second)

    return run_plan
