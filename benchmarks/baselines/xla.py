"""JAX under `jax.jit`. It returns int32 indices, its default, where the others write int64."""

import functools
import importlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.baselines import Baseline, expand_to_rows, pack_keys
from benchmarks.cases import Case
from benchmarks.inputs import Inputs
from cuops.core.arrays import is_cupy
from cuops.core.dtypes import is_bfloat16
from cuops.core.spec import Array

# Read when JAX first touches a GPU, of which it would otherwise take three quarters.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
jax.config.update("jax_enable_x64", True)  # or 64-bit inputs would be narrowed

IN_BOUNDS = "promise_in_bounds"


def iterate_baselines(case: Case, data: Inputs) -> Iterator[Baseline]:
    xp = importlib.import_module("cupy" if is_cupy(data.x) else "numpy")

    def convert_to_array(array: Any) -> Array:
        array = array.astype(jnp.float32) if array.dtype == jnp.bfloat16 else array
        return xp.from_dlpack(array.block_until_ready())

    loaded = data.map_arrays(_convert_to_jax)
    for name, function, arguments in _iterate_implementations(case, loaded):
        call = functools.partial(_call_and_wait, jax.jit(function), arguments)
        yield Baseline(name, call, convert_to_array, uses_default_stream=False)


def _call_and_wait(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    results = function(*arguments)
    (results[-1] if isinstance(results, tuple | list) else results).block_until_ready()
    return results


def _convert_to_jax(array: Array) -> Any:
    if is_bfloat16(array.dtype):
        return lax.bitcast_convert_type(jnp.from_dlpack(array.view(np.uint16)), jnp.bfloat16)
    return jnp.from_dlpack(array)


def _iterate_implementations(
    case: Case, data: Inputs
) -> Iterator[tuple[str, Any, tuple[Any, ...]]]:
    """A name, a function and its arguments: an array in a closure would be compiled in."""
    x, variant, axis = data.x, case.variant, case.axis
    match case.kind:
        case "reduce" if variant == "aminmax":
            yield "min, max", lambda x: (x.min(), x.max()), (x,)
        case "reduce":
            yield variant, lambda x: getattr(x, variant)(axis), (x,)
        case "arg_reduce":
            extremum, find = getattr(jnp, variant), getattr(lax, f"arg{variant}")

            def find_and_take(x: Any) -> tuple[Any, Any]:
                index = find(x, axis, jnp.int32)
                return _take_along_axis(x, index, axis), index

            both = f"{variant}, arg{variant}"
            yield both, lambda x: (extremum(x, axis), find(x, axis, jnp.int32)), (x,)
            yield f"arg{variant}, take", find_and_take, (x,)
        case "segment" | "segment_arg_reduce":
            lengths = jnp.diff(data.offsets).astype(x.dtype)
            yield (
                f"segment_{variant}",
                functools.partial(_reduce_segments, case),
                (x, data.ids, lengths),
            )
        case "sort" if variant == "keys only":
            yield "sort", lambda x: lax.sort(x, is_stable=False), (x,)
        case "sort":
            yield "sort", _sort_descending if variant == "descending" else _sort_with_indices, (x,)
        case "segment_sort":
            yield "packed sort", _sort_packed_keys, (x, data.ids)
        case "topk":
            yield "top_k", lambda x: lax.top_k(x, case.k), (x,)
        case "scatter":
            yield (
                f"at[].{variant}",
                functools.partial(_scatter_items, variant),
                (x, data.index, data.base),
            )
        case "backward":

            def apply_vjp(x: Any, index: Any, grad: Any) -> Any:
                return jax.vjp(lambda x: _take_along_axis(x, index, axis), x)[1](grad)

            yield "vjp", apply_vjp, (x, data.index, data.grad)


def _take_along_axis(x: Any, index: Any, axis: Any) -> Any:
    return jnp.take_along_axis(x, jnp.expand_dims(index, axis), axis, mode=IN_BOUNDS).squeeze(axis)


def _reduce_segments(case: Case, x: Any, ids: Any, lengths: Any) -> Any:
    def reduce_rows(name: str, items: Any) -> Any:
        op = getattr(jax.ops, f"segment_{name}")
        return op(items, ids, case.groups, indices_are_sorted=True, mode=IN_BOUNDS)

    if case.variant == "mean":
        return reduce_rows("sum", x) / expand_to_rows(lengths, x)
    result = reduce_rows(case.variant, x)
    if case.variant == "sum":
        return result
    is_extremum = x == result.at[ids].get(indices_are_sorted=True, mode=IN_BOUNDS)
    return result, reduce_rows(
        "min", jnp.where(is_extremum, lax.broadcasted_iota("int32", x.shape, 0), len(x))
    )


def _sort_with_indices(x: Any) -> tuple[Any, Any]:
    return lax.sort((x, lax.broadcasted_iota("int32", x.shape, x.ndim - 1)), is_stable=True)


def _sort_descending(x: Any) -> tuple[Any, Any]:
    values, order = _sort_with_indices(-x)
    return -values, order


def _sort_packed_keys(x: Any, ids: Any) -> tuple[Any, Any]:
    _, order = _sort_with_indices(pack_keys(ids.astype(jnp.int64) << 32, x.view(jnp.int32)))
    return x.at[order].get(mode=IN_BOUNDS), order


def _scatter_items(reduce: str, x: Any, index: Any, base: Any) -> Any:
    if reduce == "amax":
        return base.at[index].max(x, mode=IN_BOUNDS)
    if reduce == "sum":
        return base.at[index].add(x, mode=IN_BOUNDS)
    counts = jnp.zeros(len(base), x.dtype).at[index].add(1, mode=IN_BOUNDS)
    return jnp.zeros_like(base).at[index].add(x, mode=IN_BOUNDS) / expand_to_rows(counts.clip(1), x)
