"""PyTorch: eager, sparse and compiled."""

import functools
import importlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from benchmarks.baselines import Baseline, expand_to_rows, pack_keys
from benchmarks.baselines.arrays import make_sparse_layout
from benchmarks.cases import Case
from benchmarks.inputs import Inputs
from cuops.core.dtypes import is_bfloat16
from cuops.core.spec import Array

# For longer rows Inductor calls the eager sort.
MAX_COMPILED_SORT_LENGTH = 512

# A name, the call, and whether compiling it can give anything but the eager kernels.
Implementation = tuple[str, Callable[[], Any], bool]


def iterate_baselines(case: Case, data: Inputs) -> Iterator[Baseline]:
    return iterate_tensor_baselines(case, data.map_arrays(convert_to_tensor))


def iterate_tensor_baselines(case: Case, tensors: Inputs) -> Iterator[Baseline]:
    for name, call, _ in _iterate_implementations(case, tensors):
        yield Baseline(name, call, convert_to_array)


def iterate_compiled_baselines(case: Case, data: Inputs) -> Iterator[Baseline]:
    for name, call, compiles in _iterate_implementations(case, data.map_arrays(convert_to_tensor)):
        if compiles:
            torch.compiler.reset()  # or its limit on recompiling one function would be reached
            yield Baseline(
                name, torch.compile(call, fullgraph=True, dynamic=False), convert_to_array
            )


def iterate_sparse_baselines(case: Case, data: Inputs) -> Iterator[Baseline]:
    """cuSPARSE's SpMV and SpMM."""
    if case.kind != "segment":
        return
    x, (offsets, columns, ones) = (
        convert_to_tensor(data.x),
        map(convert_to_tensor, make_sparse_layout(data)),
    )
    lengths = expand_to_rows(offsets.diff().to(x.dtype), x)
    if x.ndim == 1:
        values, dense = x, ones
    else:
        columns = torch.arange(len(x), dtype=torch.int32, device=x.device)
        values, dense = x.new_ones(len(x)), x
    with warnings.catch_warnings(action="ignore"):  # that CSR support is in beta
        matrix = torch.sparse_csr_tensor(offsets, columns, values, (case.groups, len(dense)))
    mean, name = case.variant == "mean", "SpMV" if x.ndim == 1 else "SpMM"
    yield Baseline(
        name, lambda: matrix @ dense / lengths if mean else matrix @ dense, convert_to_array
    )


def convert_to_tensor(array: Array) -> Any:
    if is_bfloat16(array.dtype):
        return torch.from_dlpack(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_dlpack(array)


def convert_to_array(tensor: Any) -> Array:
    tensor = tensor.detach()
    tensor = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
    return importlib.import_module("cupy" if tensor.is_cuda else "numpy").from_dlpack(tensor)


def _iterate_implementations(case: Case, data: Inputs) -> Iterator[Implementation]:
    x, variant, axis = data.x, case.variant, case.axis
    match case.kind:
        case "reduce" if variant == "aminmax":
            yield variant, lambda: torch.aminmax(x, dim=axis), True
        case "argmax":
            yield "argmax", lambda: torch.argmax(x, axis), True
        case "maximum":
            yield "maximum", lambda: torch.maximum(x, data.base), True
        case "gather":
            yield "gather", lambda: torch.gather(x, axis, data.index), True
        case "reduce" | "arg_reduce":
            op = getattr(torch, variant)
            yield variant, (lambda: op(x)) if axis is None else (lambda: op(x, axis)), True
        case "segment":
            yield from _iterate_segment_sums(case, data)
        case "segment_arg_reduce":
            yield from _iterate_segment_arg_reductions(case, data)
        case "sort" if x.dtype == torch.uint32:  # which not every build sorts
            signed, top = x.view(torch.int32), -(2**31)
            yield "sort", lambda: ((signed ^ top).sort().values ^ top).view(x.dtype), False
        case "sort" if variant == "keys only":
            yield "sort", lambda: torch.sort(x, -1 if axis is None else axis).values, False
        case "sort":
            descending, short = variant == "descending", x.shape[-1] <= MAX_COMPILED_SORT_LENGTH
            yield (
                "sort",
                lambda: torch.sort(
                    x, stable=True, dim=-1 if axis is None else axis, descending=descending
                ),
                short,
            )
        case "segment_sort":
            high, bits = data.ids.long() << 32, x.detach().view(torch.int32)

            def sort_packed_keys() -> tuple[Any, Any]:
                order = pack_keys(high, bits).argsort(stable=True)
                return x[order], order

            yield "packed sort", sort_packed_keys, True
        case "topk":
            yield "topk", lambda: torch.topk(x, case.k), False
        case "scatter":
            yield from _iterate_scatters(case, data)
        case "backward":
            leaf = x.detach().requires_grad_()
            extremum, grad = leaf.max(axis).values, data.grad
            yield "autograd", lambda: torch.autograd.grad(extremum, leaf, grad, True), False


def _iterate_segment_sums(case: Case, data: Inputs) -> Iterator[Implementation]:
    x, ids, shape = data.x, data.ids, (case.groups, *data.x.shape[1:])
    index, lengths = (
        expand_to_rows(ids.long(), x).expand_as(x),
        expand_to_rows(data.offsets.diff().float(), x),
    )

    def finalize_sum(total: Any) -> Any:
        return total / lengths if case.variant == "mean" else total

    yield "segment_reduce", functools.partial(_reduce_segments, data, case.variant), False
    yield "index_add_", lambda: finalize_sum(x.new_zeros(shape).index_add_(0, ids, x)), True
    yield "scatter_add_", lambda: finalize_sum(x.new_zeros(shape).scatter_add_(0, index, x)), False


def _iterate_segment_arg_reductions(case: Case, data: Inputs) -> Iterator[Implementation]:
    x, ids, shape = data.x, data.ids, (case.groups, *data.x.shape[1:])
    index, count = expand_to_rows(ids.long(), x).expand_as(x), len(x)
    rows = expand_to_rows(torch.arange(count, dtype=torch.int32, device=x.device), x)
    reduce, identity = ("amax", -torch.inf) if case.variant == "max" else ("amin", torch.inf)

    def add_first_rows(extremum: Any) -> tuple[Any, Any]:
        candidates = torch.where(x == extremum.index_select(0, ids), rows, count)
        return extremum, rows.new_full(shape, count).scatter_reduce_(0, index, candidates, "amin")

    def scatter_twice() -> tuple[Any, Any]:
        return add_first_rows(x.new_full(shape, identity).scatter_reduce_(0, index, x, reduce))

    def reduce_and_scatter() -> tuple[Any, Any]:
        return add_first_rows(_reduce_segments(data, case.variant))

    yield "two scatter_reduce passes", scatter_twice, True
    yield "segment_reduce, scatter_reduce", reduce_and_scatter, False


def _reduce_segments(data: Inputs, reduce: str) -> Any:
    return torch.segment_reduce(data.x, reduce, offsets=data.offsets, unsafe=True)


def _iterate_scatters(case: Case, data: Inputs) -> Iterator[Implementation]:
    x, ids, base = data.x, data.index, data.base
    index = expand_to_rows(ids, x).expand_as(x)

    def divide_by_counts(total: Any) -> Any:
        counts = x.new_zeros(len(base)).scatter_add_(0, ids, x.new_ones(len(x)))
        return total / expand_to_rows(counts.clamp(min=1), x)

    if case.variant == "sum":
        yield "scatter_add", lambda: base.scatter_add(0, index, x), True
        yield "index_add", lambda: base.index_add(0, ids, x), False
        yield "bincount", lambda: base + torch.bincount(ids, x, len(base)), False
    elif case.variant == "amax":
        yield "scatter_reduce", lambda: base.scatter_reduce(0, index, x, "amax"), False
    else:
        zeros = torch.zeros_like
        yield (
            "torch-geometric scatter",
            lambda: divide_by_counts(zeros(base).scatter_add_(0, index, x)),
            True,
        )
        yield "index_add_", lambda: divide_by_counts(zeros(base).index_add_(0, ids, x)), False
