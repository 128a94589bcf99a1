"""NumPy's and CuPy's own functions. The first for each case is also the reference."""

import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.baselines import Baseline, expand_to_rows, pack_keys
from benchmarks.cases import Case
from benchmarks.inputs import Inputs
from cuops.core.arrays import get_array_module
from cuops.core.dtypes import widen_dtype
from cuops.core.spec import Array


def compute_reference(case: Case, data: Inputs) -> Any:
    return next(iterate_baselines(case, data)).call()


def iterate_baselines(case: Case, data: Inputs) -> Iterator[Baseline]:
    x, variant, axis, xp = data.x, case.variant, case.axis, get_array_module(data.x)

    sort_axis = -1 if axis is None else axis

    def gather_by_order(order: Array) -> tuple[Array, Array]:
        return xp.take_along_axis(x, order, sort_axis), order

    def get_keys() -> Array:  # CuPy's sorts take no bfloat16
        return x.astype(np.float32) if xp is not np and x.itemsize == 2 else x

    match case.kind:
        case "reduce" if variant == "aminmax":
            yield Baseline("min, max", lambda: (x.min(axis), x.max(axis)))
            if xp is np:
                yield Baseline("minmax", lambda: np.minmax(x, axis))
        case "reduce" if variant in ("amin", "amax"):
            yield Baseline(variant, lambda: getattr(x, variant[1:])(axis))
        case "argmax":
            yield Baseline("argmax", lambda: x.argmax(axis))
        case "maximum":
            yield Baseline("maximum", lambda: xp.maximum(x, data.base))
        case "gather":
            yield Baseline("take_along_axis", lambda: xp.take_along_axis(x, data.index, axis))
        case "reduce" if x.itemsize == 2:  # a 16-bit total would stall
            yield Baseline(variant, lambda: getattr(x, variant)(axis, np.float32).astype(x.dtype))
        case "reduce":
            yield Baseline(variant, lambda: getattr(x, variant)(axis))
        case "arg_reduce":
            extremum, find = getattr(x, variant), getattr(x, f"arg{variant}")
            yield Baseline(f"{variant}, arg{variant}", lambda: (extremum(axis), find(axis)))

            def find_and_take() -> tuple[Array, Array]:
                index = find(axis, keepdims=True)
                return xp.take_along_axis(x, index, axis).squeeze(axis), index.squeeze(axis)

            yield Baseline(f"arg{variant}, take", find_and_take)
        case "segment" | "segment_arg_reduce":
            yield _make_segment_baseline(case, data)
        case "sort" if variant == "keys only":
            yield Baseline("sort", lambda: xp.sort(get_keys(), sort_axis))
        case "sort" if variant == "descending":
            yield Baseline(
                "argsort", lambda: gather_by_order(xp.argsort(-get_keys(), sort_axis, "stable"))
            )
            options: dict[str, Any] = {"kind": "stable"} if xp is not np else {"stable": True}
            yield Baseline(
                "argsort descending",
                lambda: gather_by_order(
                    xp.argsort(get_keys(), sort_axis, descending=True, **options)
                ),
            )
        case "sort":
            yield Baseline(
                "argsort", lambda: gather_by_order(xp.argsort(get_keys(), sort_axis, "stable"))
            )
        case "segment_sort":
            yield Baseline("lexsort", lambda: gather_by_order(xp.lexsort(xp.stack([x, data.ids]))))
            if xp is not np:
                high, bits = data.ids.astype(np.int64) << 32, x.view(np.int32)
                yield Baseline(
                    "packed argsort", lambda: gather_by_order(pack_keys(high, bits).argsort())
                )
        case "topk":

            def partition_and_sort() -> tuple[Array, Array]:
                descending = -get_keys()
                index = xp.argpartition(descending, case.k - 1)[..., : case.k]
                order = xp.take_along_axis(descending, index, -1).argsort()
                return gather_by_order(xp.take_along_axis(index, order, -1))

            yield Baseline("argpartition", partition_and_sort)
            if xp is np:
                # It has no bfloat16 loop.
                yield Baseline(
                    "top_k", lambda: np.top_k(x.astype(widen_dtype(x.dtype), copy=False), case.k)
                )
        case "scatter":
            yield from _iterate_scatter_baselines(case, data)
        case "backward":
            rows = xp.arange(len(x))

            def assign_into_zeros() -> Array:
                result = xp.zeros(x.shape, x.dtype)
                result[rows, data.index] = data.grad
                return result

            yield Baseline("zeros, assign", assign_into_zeros)


def iterate_sparse_baselines(case: Case, data: Inputs) -> Iterator[Baseline]:
    """cuSPARSE's SpMV, with segments as the rows of a matrix. On the host, SciPy stands in."""
    x, xp = data.x, get_array_module(data.x)
    if case.kind == "segment" and x.ndim == 1:
        sparse = importlib.import_module("scipy.sparse" if xp is np else "cupyx.scipy.sparse")
        offsets, columns, ones = make_sparse_layout(data)
        matrix = sparse.csr_matrix((x, columns, offsets), shape=(case.groups, len(ones)))
        lengths = xp.diff(offsets).astype(x.dtype)
        mean = case.variant == "mean"
        yield Baseline("SpMV", lambda: matrix @ ones / lengths if mean else matrix @ ones)


def make_sparse_layout(data: Inputs) -> tuple[Array, Array, Array]:
    """CSR offsets and columns for `x` as a matrix's values, and the ones to multiply it by."""
    xp, offsets = get_array_module(data.x), data.offsets.astype(np.int32)
    columns = xp.arange(len(data.x), dtype=np.int32) - offsets[data.ids]
    return offsets, columns, xp.ones(int(columns.max()) + 1, data.x.dtype)


def _make_segment_baseline(case: Case, data: Inputs) -> Baseline:
    x, ids, xp = data.x, data.ids, get_array_module(data.x)
    starts, counts = data.offsets[:-1], xp.diff(data.offsets)

    def reduce_rows(ufunc: Any, items: Array, identity: float) -> Array:
        if xp is np:
            return ufunc.reduceat(items, starts)
        # CuPy's only reduceat subtracts running totals, which cancel.
        items = items.astype(np.float32) if items.itemsize == 2 else items
        result = xp.full((case.groups, *x.shape[1:]), identity, items.dtype)
        ufunc.at(result, ids, items)
        return result

    name = "reduceat" if xp is np else "ufunc.at"
    if case.variant == "sum":
        return Baseline(name, lambda: reduce_rows(xp.add, x, 0))
    if case.variant == "mean":
        lengths = expand_to_rows(counts.astype(x.dtype), x)
        return Baseline(name, lambda: reduce_rows(xp.add, x, 0) / lengths)
    ufunc, identity = (xp.maximum, -np.inf) if case.variant == "max" else (xp.minimum, np.inf)
    rows = expand_to_rows(xp.arange(len(x), dtype=np.int32), x)

    def find_extrema() -> tuple[Array, Array]:
        extremum = reduce_rows(ufunc, x, identity).astype(x.dtype, copy=False)
        candidates = xp.where(x == extremum.take(ids, axis=0), rows, np.int32(len(x)))
        return extremum, reduce_rows(xp.minimum, candidates, len(x))

    return Baseline(f"two {name} passes", find_extrema)


def _iterate_scatter_baselines(case: Case, data: Inputs) -> Iterator[Baseline]:
    x, index, base, xp = data.x, data.index, data.base, get_array_module(data.x)

    def scatter_items() -> Array:
        result = base.copy()
        (xp.maximum if case.variant == "amax" else xp.add).at(result, index, x)
        if case.variant == "mean":
            result = result / expand_to_rows(
                xp.bincount(index, minlength=case.groups).clip(1, None), x
            )
        return result

    yield Baseline("ufunc.at", scatter_items)
    if case.variant == "sum":
        yield Baseline("bincount", lambda: base + xp.bincount(index, x, case.groups))
