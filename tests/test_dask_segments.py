"""Segment ops whose segments span Dask chunks: values, chunk sizes, graph sizes and memory."""

import math
import tracemalloc
from functools import partial

import numpy as np
import pytest

import cuops
from cuops import Segments
from tests import reference
from tests.dask_support import compute_results, da, dask, make_lazy, raise_on_compute
from tests.op_table import as_tuple
from tests.segment.exact import STATISTICS, compute_nan_arg_reduce, reduce_groups
from tests.support import assert_close, assert_identical, make_sample

ROW_COUNT = 60
SEGMENT_COUNT = 14
ID_CHUNK_ROWS = 20
CHUNKS = ((3, 0, 5, *[2] * 18, 7, 9), (2, 1))
_rng = np.random.default_rng(0)
# Each pattern exercises a different merge strategy. -1 is dropped.
IDS = {
    "sorted": np.repeat([0, 1, 4, 5, 6, 12], [1, 2, 44, 3, 1, 9]),
    "aligned": np.repeat([2, 3, 9, 10], [3, 2, 3, 52]),
    "few": _rng.choice([-1, 3, 3, 3, 8, 13], ROW_COUNT),
    "cyclic": np.arange(ROW_COUNT) % SEGMENT_COUNT,
    "dropped-chunks": np.repeat([-1, 7, -1, 2, 7, -1], [10, 5, 20, 4, 6, 15]),
    "all-dropped": np.full(ROW_COUNT, -1),
}
PARTIAL_OFFSETS = [9, 9, 10, 13, 13, 13, 14, 40, 41, 42, 42, 43, 45, 46, 46]
GROUPINGS = [*IDS, "partial-offsets", "lazy"]
REANALYSIS_SHAPE = (14600, 721, 1440)  # ten years of global fields, four times a day


def make_grouping(name, device="cpu"):
    if name == "partial-offsets":
        segments = Segments.from_offsets(PARTIAL_OFFSETS, mode="drop", num_rows=ROW_COUNT)
        return segments, reference.group_by_offsets(PARTIAL_OFFSETS)
    ids = IDS["few" if name == "lazy" else name]
    source = make_lazy(ids, ID_CHUNK_ROWS, device) if name == "lazy" else ids
    segments = Segments.from_ids(source, SEGMENT_COUNT, mode="drop")
    return segments, reference.group_by_ids(ids, SEGMENT_COUNT)


def make_values_with_nans():
    """Ties and infinities throughout, NaN in half of column 1, and only NaN in column 2."""
    rng = np.random.default_rng(1)
    x = rng.choice(np.float32([-2, -1, 0.5, 1, 2]), (ROW_COUNT, 3))
    x[[0, 1, 2, 30], 0] = -np.inf
    x[rng.random(ROW_COUNT) < 0.5, 1] = np.nan
    x[:, 2] = np.nan
    return x


def count_tasks(x):
    return len(x.__dask_graph__())


@pytest.mark.parametrize("grouping", GROUPINGS)
@pytest.mark.parametrize("skipna", [False, True])
def test_reductions_equal_the_reference(grouping, skipna):
    host_x = make_values_with_nans()
    x, (segments, groups) = da.from_array(host_x, CHUNKS), make_grouping(grouping)
    for name in STATISTICS if grouping == "few" else ["mean", "std", "last"]:
        options = {"skipna": skipna, "correction": int(name == "std"), "empty": 7}
        with dask.config.set(scheduler=raise_on_compute):
            result = cuops.segment_reduce(x, segments, name, **options)
        assert max(result.chunks[0]) <= max(CHUNKS[0])
        assert_close(compute_results(result), (reduce_groups(host_x, groups, name, **options),))
    if skipna:
        expected = compute_nan_arg_reduce(host_x, groups, True)
    else:
        expected = reference.segment_arg_reduce(host_x, groups, True)
    results = cuops.segment_max_with_index(x, segments, skipna=skipna)
    assert_identical(compute_results(results), expected)


@pytest.mark.parametrize("grouping", GROUPINGS)
@pytest.mark.parametrize("chunk_rows", [4, SEGMENT_COUNT])
def test_expand_equals_the_reference(grouping, chunk_rows):
    host_x, (segments, groups) = make_sample((SEGMENT_COUNT, 3)), make_grouping(grouping)
    result = cuops.segment_expand(da.from_array(host_x.T, (2, chunk_rows)), segments, axis=1)
    id_chunk_size = ID_CHUNK_ROWS if grouping == "lazy" else 0
    assert math.prod(map(max, result.chunks)) <= max(2 * chunk_rows, id_chunk_size)
    expected = reference.segment_expand(host_x, groups, ROW_COUNT).T
    assert_identical(compute_results(result), (expected,))


@pytest.mark.parametrize("grouping", ["sorted", "cyclic", "lazy"])
def test_chunks_stay_on_their_device(grouping, device, copy_to_device):
    host_x = make_values_with_nans()
    x, (segments, groups) = make_lazy(host_x, (11, 3), device), make_grouping(grouping, device)
    means = cuops.segment_reduce(x, segments, "mean", skipna=True)
    expected_means = reduce_groups(host_x, groups, "mean", skipna=True)
    results = compute_results(
        [
            cuops.segment_expand(means, segments),
            cuops.segment_reduce(x, segments, "std", skipna=True),
            *cuops.segment_min_with_index(x, segments, skipna=True),
        ]
    )
    assert {type(result) for result in results} == {type(copy_to_device(host_x))}
    expected = (
        reference.segment_expand(expected_means, groups, ROW_COUNT),
        reduce_groups(host_x, groups, "std", skipna=True),
        *compute_nan_arg_reduce(host_x, groups, False),
    )
    assert_close(results, expected)


@pytest.mark.parametrize(
    "call",
    [
        cuops.segment_softmax,
        cuops.segment_log_softmax,
        cuops.segment_logsumexp,
        cuops.segment_scan,
        cuops.segment_sort,
        cuops.segment_median,
        partial(cuops.segment_quantile, q=[0.1, 0.7]),
        partial(cuops.segment_topk, k=2),
    ],
    ids=lambda call: getattr(call, "func", call).__name__,
)
def test_whole_segments_need_the_axis_in_one_chunk(call):
    host_x = make_sample((3, ROW_COUNT, 2))
    x, (segments, _) = da.from_array(host_x, (2, 25, 1)), make_grouping("few")
    with pytest.raises(ValueError, match=r"60 rows .* 3 chunks; call x\.rechunk\(\{axis: -1\}\)"):
        call(x, segments=segments, axis=1)
    x = x.rechunk({1: -1})
    expected = as_tuple(call(host_x, segments=segments, axis=1))
    assert_close(compute_results(call(x, segments=segments, axis=1)), expected)
    with pytest.raises(TypeError, match="ids cannot be lazy"):
        call(x, segments=make_grouping("lazy")[0], axis=1)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16"])
def test_result_dtypes(dtype):
    host_x, (segments, groups) = make_sample((ROW_COUNT,), dtype), make_grouping("few")
    for name in STATISTICS:
        result = cuops.segment_reduce(da.from_array(host_x, 25), segments, name)
        assert_close(compute_results(result), (reduce_groups(host_x, groups, name),))


@pytest.mark.filterwarnings("error")
def test_complex_mean():
    host_x, (segments, groups) = make_sample((ROW_COUNT,), "complex64"), make_grouping("few")
    result = cuops.segment_reduce(da.from_array(host_x, 25), segments, "mean", empty=0)
    assert_close(compute_results(result), (reference.segment_reduce(host_x, groups, "mean", 0),))


@pytest.mark.parametrize("pattern", ["sorted", "cyclic"])
@pytest.mark.parametrize("is_index_lazy", [False, True])
def test_index_gathers_across_chunks(pattern, is_index_lazy):
    host_x, index = make_sample((3, SEGMENT_COUNT)), IDS[pattern]
    segments, groups = make_grouping("few")
    result = cuops.segment_reduce(
        da.from_array(host_x, (3, 5)),
        segments,
        "sum",
        axis=1,
        index=da.from_array(index, 30) if is_index_lazy else index,
    )
    assert_close(compute_results(result), (reduce_groups(host_x.T[index], groups, "sum").T,))


def test_only_the_ids_are_lazy():
    segments = Segments.from_ids(da.from_array(np.array([2, 0, 2, 3, 0]), 2))
    assert len(segments) == 4
    results = [
        cuops.segment_expand(np.array([5, 6, 7, 8]), segments),
        cuops.segment_reduce(np.arange(5), segments, "last"),
        segments.lengths,
        segments.offsets,
        segments.ids,
    ]
    expected = [[7, 5, 7, 8, 5], [4, 0, 2, 3], [2, 0, 2, 1], [0, 2, 2, 4, 5], [2, 0, 2, 3, 0]]
    assert [result.tolist() for result in compute_results(results)] == expected


@pytest.mark.parametrize("dtype, mean", [("float32", 1e4), ("float64", 1e9)])
@pytest.mark.parametrize("grouping", ["sorted", "few", "lazy"])
def test_variance_does_not_cancel(dtype, mean, grouping):
    host_x = (mean + np.random.default_rng(2).normal(size=ROW_COUNT)).astype(dtype)
    segments, groups = make_grouping(grouping)
    (actual,) = compute_results(cuops.segment_reduce(da.from_array(host_x, 2), segments, "var"))
    np.testing.assert_allclose(actual, reduce_groups(host_x, groups, "var"), rtol=1e-6)


def test_a_long_segment_merges_in_a_tree():
    result = cuops.segment_reduce(da.ones(256, chunks=1), [0, 256], "var")
    dependencies, _ = dask.core.get_deps(dict(result.__dask_graph__()))
    assert max(map(len, dependencies.values())) <= 5
    assert compute_results(result)[0].tolist() == [0]


@pytest.mark.parametrize("period", [3650, 365, 12], ids=["day", "day-of-year", "twelve"])
def test_chunk_and_graph_sizes_of_a_reanalysis(period):
    x = da.zeros(REANALYSIS_SHAPE, dtype="float32", chunks=(50, -1, -1))
    segments = Segments.from_ids(np.arange(len(x)) // 4 % period)
    means = cuops.segment_reduce(x, segments, "mean")
    expanded = cuops.segment_expand(means, segments)
    for result in (means, expanded):
        assert max(result.chunks[0]) == min(50, period)
    assert count_tasks(means) < 45 * x.numblocks[0]


def test_results_for_lazy_ids_are_chunked_like_the_input():
    x = da.zeros(REANALYSIS_SHAPE, dtype="float32", chunks=(200, -1, -1))
    segments = Segments.from_ids(da.arange(len(x), chunks=-1) // 4, 3650)
    means = cuops.segment_reduce(x, segments, "mean")
    assert max(means.chunks[0]) == max(cuops.segment_expand(means, segments).chunks[0]) == 200


def test_a_few_values_expand_into_a_bounded_number_of_chunks():
    expanded = cuops.segment_expand(da.ones(2), [0, 1, 10**10])
    assert max(expanded.chunks[0]) == 2**20
    assert cuops.segment_expand(da.ones(2), [0, 1, 10**6]).numblocks[0] == 256


def test_a_daily_mean_needs_memory_for_a_few_chunks():
    chunk_shape, chunk_count = (26, 100, 200), 60
    shape = (chunk_shape[0] * chunk_count, *chunk_shape[1:])
    x = da.ones(shape, dtype="float32", chunks=chunk_shape).map_blocks(np.copy)
    means = cuops.segment_reduce(x, np.arange(0, len(x) + 1, 4), "mean", skipna=True)
    minimum = cuops.amin(means)
    tracemalloc.start()
    try:
        assert minimum.compute(scheduler="synchronous") == 1
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 6 * math.prod(chunk_shape) * x.dtype.itemsize
