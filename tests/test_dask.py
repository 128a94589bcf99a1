"""Dask arrays, on a real cluster of worker processes."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cuops
from cuops import Segments
from cuops.core.spec import replace_extent
from tests import reference
from tests.dask_support import compute_results, da, dask, make_lazy, raise_on_compute
from tests.op_table import OPS, as_tuple
from tests.support import BFLOAT16, assert_close, assert_equal, assert_identical, make_sample

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def cluster():
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with (
        distributed.LocalCluster(host="127.0.0.1", processes=True, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        for run in (client.run, lambda function: function()):
            run(pickle_cupy_chunks)
        yield client


def pickle_cupy_chunks():
    """Dask's own way to send a CuPy array needs RMM or Numba. Without it, Dask pickles."""
    distributed.protocol.dask_serialize._lazy.pop("cupy", None)


@pytest.mark.parametrize("op", [op for op in OPS if op.lazy], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "int8", BFLOAT16], ids=str)
def test_chunked_results_equal_the_reference(op, dtype):
    inputs = op.inputs(dtype if dtype in op.dtypes else "float64")
    with dask.config.set(scheduler=raise_on_compute):
        results = op.call(*(da.from_array(x, (2, 3, 4)[: x.ndim]) for x in inputs))
    op.compare(compute_results(results), as_tuple(op.expected(*inputs)))


@pytest.mark.parametrize("op", [op for op in OPS if not op.lazy], ids=str)
def test_all_axes_but_one_may_be_chunked(op):
    host_x, *others = op.inputs("float32")
    expected = as_tuple(op.expected(host_x, *others))
    others = [da.from_array(x, 2) for x in others]
    chunks = [2] * host_x.ndim
    for axis in range(host_x.ndim):
        try:
            op.call(da.from_array(host_x, replace_extent((-1,) * host_x.ndim, axis, 2)), *others)
        except ValueError as error:
            assert "call x.rechunk(" in str(error)
            chunks[axis] = -1
    assert chunks.count(-1) <= 1
    with dask.config.set(scheduler=raise_on_compute):
        results = op.call(da.from_array(host_x, tuple(chunks)), *others)
    op.compare(compute_results(results), expected)


def test_on_a_cluster(cluster, device):
    rng = np.random.default_rng(0)
    host_x, host_ids = rng.integers(0, 9, (60, 10)).astype("float32"), rng.integers(0, 7, 60)
    x, ids = make_lazy(host_x, ((7, 0, 13, 40), (4, 6)), device), make_lazy(host_ids, 25, device)
    segments, groups = Segments.from_ids(ids, 8), reference.group_by_ids(host_ids, 8)
    index = np.broadcast_to(host_ids[:, None], host_x.shape)
    for results, expected, compare in [
        (cuops.mean(x, 0), reference.reduce(host_x, "mean", 0), assert_close),
        (cuops.max_with_index(x), reference.arg_reduce(host_x, True), assert_identical),
        (cuops.topk(x, 9, 0), reference.topk(host_x, 9, 0), assert_identical),
        (cuops.compat.sort(x.rechunk({1: -1})), reference.sort(host_x), assert_identical),
        (
            cuops.scatter_reduce(x[:8], 0, cuops.broadcast_to(ids[:, None], x.shape), x, "amin"),
            reference.scatter_reduce(host_x[:8], 0, index, host_x, "amin"),
            assert_equal,
        ),
        (
            cuops.segment_reduce(x, segments, "sum"),
            reference.segment_reduce(host_x, groups, "sum"),
            assert_close,
        ),
        (
            cuops.segment_reduce(x, Segments.from_ids(host_ids, 8), "sum"),
            reference.segment_reduce(host_x, groups, "sum"),
            assert_close,
        ),
        (
            cuops.segment_min_with_index(x, segments),
            reference.segment_arg_reduce(host_x, groups, False),
            assert_identical,
        ),
    ]:
        compare(compute_results(results, cluster), as_tuple(expected))


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_complex_scatter_without_wrapping(reduction, device):
    host_x, src = make_sample((5, 3), "complex64"), make_sample((9, 3), "complex64", 1)
    index = np.random.default_rng(0).integers(-2, 5, src.shape)
    operands = [make_lazy(array, 2, device) for array in (host_x, index, src)]
    result = cuops.scatter_reduce(
        operands[0], 0, *operands[1:], reduction, mode="drop", wrap_negative=False
    )
    expected, counts = host_x.copy(), np.ones(host_x.shape, "float32")
    rows, columns = np.nonzero(index >= 0)
    np.add.at(expected, (index[rows, columns], columns), src[rows, columns])
    np.add.at(counts, (index[rows, columns], columns), reduction == "mean")
    assert result.chunks == operands[0].chunks
    assert_close(compute_results(result), (expected / counts,))


def test_negative_index_raises_without_wrapping():
    index = da.from_array(np.array([0, 1, -1, 1]), 2)
    for result in [
        cuops.take_along_axis(np.zeros(2), index, 0, wrap_negative=False),
        cuops.scatter_reduce(np.zeros(2), 0, index, 1, "sum", wrap_negative=False),
    ]:
        with pytest.raises(IndexError, match="index -1"):
            compute_results(result)


def test_concat():
    x = make_sample((4, 6))
    result = cuops.concat([da.from_array(x, 3), x[:, :2], da.from_array(x, 2)], 1)
    assert_identical(compute_results(result), (np.hstack([x, x[:, :2], x]),))


def test_task_names_do_not_depend_on_cached_plans():
    x = da.from_array(make_sample((4, 6)), 2)
    before = cuops.aminmax(x).min.name
    cuops.aminmax(make_sample((3, 17, 2)))
    assert cuops.aminmax(x).min.name == before


def test_errors():
    x = da.from_array(make_sample((4, 6)), 2)
    with pytest.raises(ValueError, match=r"x\.rechunk\(\{1: -1\}\)"):
        cuops.sort(x)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        cuops.sum(x.map_blocks(np.copy, chunks=((np.nan,) * 2, (2, 2, 2))))
    with pytest.raises(TypeError, match="no rule for Dask"):
        cuops.matmul(x, x.T)
    with pytest.raises(TypeError, match="mixed with a Tensor"):
        cuops.maximum(x, cuops.as_tensor(np.ones(6, "float32")))
    ids = da.from_array(np.array([0, 1, 0, 5]), 2)
    with pytest.raises(IndexError, match=r"ids\[3\] is 5"):
        compute_results(cuops.segment_reduce(x, Segments.from_ids(ids, 2), "sum"))
    with pytest.raises(IndexError, match="index 5"):
        compute_results(cuops.scatter_reduce(np.zeros(2), 0, ids, 1, "sum"))


@pytest.mark.parametrize(
    "shape, new_shape",
    [
        ((4, 6), (24,)),
        ((24,), (2, 1, 3, 4)),
        ((4, 6), (6, 4)),
        ((1, 5, 1, 6, 2), (5, 3, -1, 1)),
        ((1, 1), ()),
        ((4, 0), (0, 3)),
    ],
    ids=str,
)
def test_reshape(shape, new_shape):
    x = make_sample(shape)
    result = cuops.reshape(da.from_array(x, 3), new_shape)
    assert_identical(compute_results(result), (x.reshape(new_shape),))


@pytest.mark.parametrize("chunks", [((0, 0, 0),), ((0, 0), (0, 0)), ((0, 0), (2, 0, 1))], ids=str)
def test_empty_array_with_several_chunks(chunks):
    host_x = np.zeros(tuple(map(sum, chunks)), "float32")
    x = da.from_array(host_x, chunks)
    no_ids = np.zeros(0, int)
    for call in [
        lambda x: cuops.minimum(x, x),
        lambda x: cuops.maximum(x, 1),
        lambda x: cuops.sum(x, 0),
        lambda x: cuops.aminmax(x, 0),
        lambda x: cuops.compat.sort(x, 0),
        lambda x: cuops.topk(x, 0, 0),
        lambda x: cuops.segment_reduce(x, [0, 0, 0], "mean"),
        lambda x: cuops.segment_max_with_index(x, [0]),
        lambda x: cuops.segment_max_with_index(x, Segments.from_ids(no_ids, 2)),
        lambda x: cuops.segment_expand(x, Segments.from_ids([-1, -1], 0, mode="drop")),
    ]:
        assert_equal(compute_results(call(x)), as_tuple(call(host_x)))


@pytest.mark.skipif(da.array_expr_enabled(), reason="query planning is already on")
def test_with_query_planning():
    """Dask reads the setting once, when `dask.array` is imported."""
    modules = sorted(map(str, Path(__file__).parent.glob("test_dask*.py")))
    environment = {**os.environ, "DASK_ARRAY__QUERY_PLANNING": "True", "CUOPS_DEVICE": "cpu"}
    options = [
        "-q",
        "-x",
        "-p",
        "no:cacheprovider",
        "-k",
        "not (int8 or bfloat16 or cluster or dtypes or cancel or memory)",
    ]
    command = [sys.executable, "-m", "pytest", *options, *modules]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "query planning is already on" in run.stdout
