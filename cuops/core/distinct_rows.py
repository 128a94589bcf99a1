"""Sorting or selecting along an axis without materializing a broadcast operand."""

from collections.abc import Callable

from cuops.core.arrays import get_array_module
from cuops.core.dtypes import get_unsigned_dtype
from cuops.core.spec import Array, Layout, Plan, replace_extent


def plan_distinct_rows(
    x: Layout, axis: int, k: int, planner: Callable[[Layout], Plan]
) -> Plan | None:
    """Run `planner`'s plan on the distinct rows of `x` and broadcast its `k` results per row.

    If `axis` is broadcast, all of a row's elements tie, so only the first `k` are read. Returns
    None if no element can be skipped.
    """
    minimal_shape = replace_extent((1,) * x.ndim, axis, k)
    shape = tuple(x.shape[d] if x.strides[d] else minimal_shape[d] for d in range(x.ndim))
    if shape == x.shape:
        return None
    plan = planner(x._replace(shape=shape))
    result_shape = replace_extent(x.shape, axis, k)

    def run_distinct(array: Array) -> tuple[Array, ...]:
        results = plan(array[tuple(map(slice, shape))])
        outputs = tuple(get_array_module(array).empty(result_shape, r.dtype) for r in results)
        for output, result in zip(outputs, results, strict=True):
            bits = get_unsigned_dtype(result.dtype)  # preserves NaN payloads
            output.view(bits)[...] = result.view(bits)
        return outputs

    return run_distinct
