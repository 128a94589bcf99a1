"""Dask arrays larger than the workers' memory, on a cluster of local processes."""

import time
from collections.abc import Callable
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.distributed import Client, LocalCluster

import cuops
from benchmarks.tables import format_table

WORKER_MEMORY = "1GB"
CHUNK_BYTES = 40 * 10**6
MIN_CHUNKS = 20  # so that a tenth of the size still has two, each as large
K = 100
GROUPS = 10_000

# cuops's lazy values, and Dask's own, from values and ids.
OPS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "max_with_index": (
        lambda x, ids: cuops.max_with_index(x),
        lambda x, ids: (x.max(), x.argmax()),
    ),
    f"topk, k = {K}": (lambda x, ids: cuops.topk(x, K), lambda x, ids: (x.topk(K),)),
    f"segment sum, {GROUPS} groups": (
        lambda x, ids: (cuops.segment_reduce(x, cuops.Segments.from_ids(ids, GROUPS), "sum"),),
        lambda x, ids: (da.bincount(ids, x, GROUPS),),
    ),
}


def print_cluster_times(gigabytes: float, workers: int) -> None:
    count = round(gigabytes * 1e9 / 4)
    chunk = max(min(CHUNK_BYTES // 4, count // MIN_CHUNKS), 1)
    small, large = _generate_inputs(count // 10, chunk), _generate_inputs(count, chunk)
    cluster = LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        processes=True,
        memory_limit=WORKER_MEMORY,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    )
    print(f"{workers} workers of {WORKER_MEMORY}; float32 chunks of {chunk * 4 / 1e6:g} MB.")
    print("Times include generating the chunks.\n")
    header = ["Op", f"{gigabytes / 10:g} GB, seconds", f"{gigabytes:g} GB, seconds", "Ratio"]
    with cluster, Client(cluster):
        print(format_table(header, (_measure_op(name, small, large) for name in OPS)))


def _measure_op(name: str, small: tuple[Any, Any], large: tuple[Any, Any]) -> list[str]:
    cuops_call, dask_call = OPS[name]
    # The check also warms the workers up.
    actual, expected = dask.compute(*cuops_call(*small)), dask.compute(*dask_call(*small))
    for array, reference in zip(actual, expected, strict=False):
        np.testing.assert_allclose(array, reference, rtol=1e-4 if "sum" in name else 0)
    short, long = _time_op(cuops_call, small), _time_op(cuops_call, large)
    return [name, f"{short:.2f}", f"{long:.2f}", f"{long / short:.1f}"]


def _generate_inputs(count: int, chunk: int) -> tuple[Any, Any]:
    rng = da.random.default_rng(0)
    x = rng.random(count, dtype=np.float32, chunks=chunk)
    return x, rng.integers(GROUPS, size=count, dtype=np.int32, chunks=chunk)


def _time_op(op: Callable[..., Any], data: tuple[Any, Any]) -> float:
    start = time.perf_counter()
    dask.compute(*op(*data))
    return time.perf_counter() - start
