"""Group-by jobs on NumPy arrays, against pandas, flox and PyTorch's sparse product.

Every timed call starts from the labels, so each library does its own grouping. The exception is the
fused gather, where both sides get a prebuilt CSR structure.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import flox
import numpy as np
import pandas as pd
import torch

import cuops
from benchmarks.checks import TOLERANCE, WrongResult
from benchmarks.tables import format_mean, format_table
from benchmarks.timing import Call, Machine
from cuops.core.spec import Array

NAN_FRACTION = 0.05
EDGES_PER_NODE = 16
FLOX_ENGINES = ("flox", "numpy")  # the others need a compiler at run time


class GroupByCase(NamedTuple):
    operation: str  # a statistic, "cumsum", "median", "keys" or "gather"
    shape: tuple[int, ...]  # of the rows; for "gather", the edges and the features
    group_count: int
    is_sorted: bool = False
    has_nans: bool = False

    @property
    def name(self) -> str:
        operation = {"keys": "sum by two keys", "gather": "weighted gather and sum"}
        details = [
            operation.get(self.operation, self.operation),
            " x ".join(f"{extent:,}" for extent in self.shape),
            f"{self.group_count:,} {'sorted' if self.is_sorted else 'unsorted'} groups",
        ]
        return ", ".join(details + ["NaNs"] * self.has_nans)


CASES = (
    GroupByCase("sum", (2_000,), 50),
    GroupByCase("var", (2_000,), 50, has_nans=True),
    GroupByCase("count", (1_000_000,), 1_000, has_nans=True),
    GroupByCase("mean", (1_000_000,), 1_000, has_nans=True),
    GroupByCase("var", (1_000_000,), 1_000),
    GroupByCase("max", (1_000_000,), 50_000, has_nans=True),
    GroupByCase("mean", (1_000_000,), 1_000, is_sorted=True, has_nans=True),
    GroupByCase("mean", (3_650, 512), 365, has_nans=True),
    GroupByCase("std", (30_000, 64), 1_000, is_sorted=True),
    GroupByCase("cumsum", (1_000_000,), 1_000, is_sorted=True),
    GroupByCase("cumsum", (500_000,), 1_000),
    GroupByCase("median", (500_000,), 1_000, has_nans=True),
    GroupByCase("median", (3_650, 128), 12),
    GroupByCase("keys", (1_000_000,), 10_000),
    GroupByCase("gather", (500_000, 16), 500_000 // EDGES_PER_NODE, is_sorted=True),
    GroupByCase("gather", (100_000, 128), 100_000 // EDGES_PER_NODE, is_sorted=True),
)


def print_groupby_times(machine: Machine, seed: int) -> None:
    rows, speedups = [], []
    for case in CASES:
        calls = make_calls(case, np.random.default_rng(seed))
        check_results(case, calls)
        times = {name: machine.time_call(call) for name, call in calls.items()}
        seconds = times.pop("cuops")
        peer = min(times, key=times.__getitem__)
        speedups.append(times[peer] / seconds)
        cells = [f"{seconds * 1e3:.3f}", peer, f"{times[peer] * 1e3:.3f}", f"{speedups[-1]:.2f}x"]
        rows.append([case.name, *cells])
    print(format_table(["Case", "cuops, ms", "Fastest peer", "Its ms", "Speedup"], rows))
    print(f"\nGeometric mean of {len(rows)} cases: {format_mean(speedups)}")


def make_calls(case: GroupByCase, rng: np.random.Generator) -> dict[str, Call]:
    """The call of cuops and of each peer. No group is empty, since pandas would omit it."""
    ids = np.arange(case.shape[0]) % case.group_count
    ids[case.group_count :] = rng.integers(case.group_count, size=len(ids) - case.group_count)
    ids = np.sort(ids) if case.is_sorted else rng.permutation(ids)
    if case.operation == "gather":
        return dict(_iterate_gather_calls(case, ids, rng))
    x = rng.standard_normal(case.shape, np.float64 if len(case.shape) == 1 else np.float32)
    if case.has_nans:
        x[rng.random(case.shape) < NAN_FRACTION] = np.nan
    if case.operation == "keys":
        return dict(_iterate_key_calls(x, ids // 100 * 7, ids % 100 - 50))
    return dict(_iterate_id_calls(case, x, ids))


def check_results(case: GroupByCase, calls: dict[str, Call]) -> None:
    """Run each call once, which also warms it up, and compare it with that of cuops."""
    results = {name: np.asarray(call()) for name, call in calls.items()}
    actual = results.pop("cuops")
    for peer, expected in results.items():
        is_close = functools.partial(np.allclose, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True)
        if actual.shape != expected.shape or not is_close(actual, expected):
            raise WrongResult(f"{case.name}: the results of cuops and {peer} differ")


def _iterate_id_calls(case: GroupByCase, x: Array, ids: Array) -> Iterator[tuple[str, Call]]:
    operation, skipna = case.operation, case.has_nans
    run_op: Callable[..., Any] = {"cumsum": cuops.segment_scan, "median": cuops.segment_median}.get(
        operation, functools.partial(cuops.segment_reduce, reduce=operation)
    )
    yield "cuops", lambda: run_op(x, cuops.Segments.from_ids(ids, case.group_count), skipna=skipna)

    table = pd.Series(x) if x.ndim == 1 else pd.DataFrame(x)
    options = {"ddof": 0} if operation in ("var", "std") else {}
    yield "pandas", lambda: getattr(table.groupby(ids), operation)(**options)

    columns = np.ascontiguousarray(x.T)  # flox groups the last axis
    function = f"nan{operation}" if skipna and operation != "count" else operation
    groups = pd.RangeIndex(case.group_count)

    def reduce_with_flox(engine: Any) -> Array:
        settings = {"func": function, "expected_groups": groups, "engine": engine}
        return flox.groupby_reduce(columns, ids, **settings)[0].T

    if operation == "cumsum":
        yield "flox", lambda: flox.groupby_scan(columns, ids, func="nancumsum").T
    else:
        for engine in FLOX_ENGINES:
            yield f"flox ({engine} engine)", functools.partial(reduce_with_flox, engine)


def _iterate_key_calls(x: Array, *keys: Array) -> Iterator[tuple[str, Call]]:
    yield "cuops", lambda: cuops.segment_reduce(x, cuops.Segments.from_keys(*keys), "sum")
    series = pd.Series(x)
    yield "pandas", lambda: series.groupby(list(keys)).sum()
    yield "flox", lambda: flox.groupby_reduce(x, *keys, func="sum", engine="numpy")[0].ravel()


def _iterate_gather_calls(
    case: GroupByCase, targets: Array, rng: np.random.Generator
) -> Iterator[tuple[str, Call]]:
    (edge_count, feature_count), node_count = case.shape, case.group_count
    x = rng.standard_normal((node_count, feature_count), np.float32)
    sources = rng.integers(node_count, size=edge_count)
    weights = rng.random(edge_count, np.float32)
    segments = cuops.Segments.from_ids(targets, node_count)
    index = cuops.Segments.from_ids(sources, node_count)
    yield "cuops", lambda: cuops.segment_reduce(x, segments, "sum", index=index, weights=weights)

    parts = map(torch.tensor, (segments.offsets, sources, weights))
    with warnings.catch_warnings(action="ignore"):  # CSR tensors are a beta feature
        matrix = torch.sparse_csr_tensor(*parts, (node_count, node_count), check_invariants=False)
    yield "torch.sparse.mm", functools.partial(torch.sparse.mm, matrix, torch.from_numpy(x))
