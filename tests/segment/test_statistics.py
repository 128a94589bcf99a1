"""Counts, variances, endpoints, `skipna` and `axis`, on both devices."""

import numpy as np
import pytest

import cuops
from cuops import Segments
from cuops.core.dispatch import apply
from cuops.core.reduction import Reduction
from cuops.ops.segment.by_id import SEGMENT_REDUCE_BY_ID
from cuops.testing import check_gradients
from tests.segment.exact import STATISTICS, compute_nan_arg_reduce, reduce_groups
from tests.segment.support import (
    SKEWS,
    build_segments,
    make_grouping,
    make_sample_with_nans,
    make_skewed_grouping,
)
from tests.support import BFLOAT16, assert_close, assert_identical, copy_to_host, make_sample

NAN, INF = np.nan, np.inf
# Each case compiles its own kernels, so the layouts and dtypes are spread over the operators.
CASES = [
    ("sum", True, "float16", (4,), False),
    ("prod", True, "float64", (), True),
    ("mean", True, "float32", (), False),
    ("amin", True, BFLOAT16, (), False),
    ("amax", True, "float32", (2, 6), True),
    ("count", True, "float32", (), False),
    ("count", False, "uint8", (2, 6), True),
    ("var", True, "float32", (), False),
    ("var", False, "int8", (3,), False),
    ("std", True, "float16", (2, 6), True),
    ("first", True, "float32", (3,), False),
    ("first", False, "bool", (), True),
    ("last", True, "float64", (), True),
    ("last", False, "float32", (2, 6), False),
]


def check_statistic(copy_to_device, name, skipna, dtype, row_shape, indirect, skews=SKEWS):
    for skew, empty in zip(skews, [None, 1, None, 1], strict=False):
        row_count = 500 if row_shape or skew == "mostly empty" else 5000
        grouping = make_skewed_grouping(skew, row_count, indirect=indirect)
        x = make_sample_with_nans((grouping.row_count, *row_shape), dtype)
        correction = int(name == "var")
        options = {"skipna": skipna, "empty": empty, "correction": correction}
        actual = cuops.segment_reduce(copy_to_device(x), build_segments(grouping), name, **options)
        assert_close(actual, reduce_groups(x, grouping.groups, name, **options), 10)


@pytest.mark.parametrize(("name", "skipna", "dtype", "row_shape", "indirect"), CASES, ids=str)
def test_statistics_equal_the_reference(copy_to_device, name, skipna, dtype, row_shape, indirect):
    check_statistic(copy_to_device, name, skipna, dtype, row_shape, indirect)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", STATISTICS)
def test_every_batch_form_of_the_numpy_path(thresholds, name):
    for dtype, row_shape, indirect in [
        ("float32", (), True),
        ("float16", (2, 4), False),
        (BFLOAT16, (8,), True),
        ("int16", (8,), False),
    ]:
        if name != "prod" or dtype == "int16":  # a half product underflows
            check_statistic(np.asarray, name, True, dtype, row_shape, indirect, ["one long"])


@pytest.mark.parametrize(
    ("largest", "dtype", "row_shape"), [(True, "float32", ()), (False, BFLOAT16, (8,))], ids=str
)
def test_extrema_with_index_skip_nan(copy_to_device, largest, dtype, row_shape):
    op = cuops.segment_max_with_index if largest else cuops.segment_min_with_index
    grouping = make_skewed_grouping("one long", 600 if row_shape else 6000, indirect=not largest)
    x = make_sample((grouping.row_count, *row_shape), dtype, specials=True)
    x[:40], x[5:40:7] = NAN, -INF if largest else INF
    actual = op(copy_to_device(x), build_segments(grouping), skipna=True)
    assert_identical(tuple(actual), compute_nan_arg_reduce(x, grouping.groups, largest))


@pytest.mark.parametrize("name", ["first", "last"])
def test_the_only_number_of_a_long_segment_is_found(copy_to_device, name):
    x = np.full((3000, 3), NAN, "float32")
    x[1234, 0], x[2990, 1] = 5, 6
    actual = cuops.segment_reduce(copy_to_device(x), [0, 3000], name, skipna=True)
    np.testing.assert_equal(copy_to_host(actual), [[5, 6, NAN]])


def test_results_equal_those_of_pandas():
    pandas = pytest.importorskip("pandas")
    ids = np.random.default_rng(0).zipf(1.5, 3000) % 200
    x = make_sample_with_nans((len(ids), 2), "float64")
    groups = pandas.DataFrame(x).groupby(ids)
    for name in ("count", "mean", "var", "std", "min", "max", "first", "last"):
        correction = int(name in ("var", "std"))
        options = {"skipna": True, "correction": correction, "empty": 0 if name == "count" else NAN}
        actual = cuops.segment_reduce(x, Segments.from_ids(ids), name, **options)
        np.testing.assert_allclose(actual[np.unique(ids)], groups.agg(name))


def test_a_variance_does_not_cancel(copy_to_device):
    grouping = make_grouping([50, 100_000, 3000, 3000])
    x = make_sample(grouping.row_count) + np.float32(1e4)
    x[100_050], x[-3000:] = 0, 0.1  # an outlier in a segment's first row, and a constant
    actual = cuops.segment_reduce(copy_to_device(x), grouping.offsets, "var", skipna=True)
    expected = reduce_groups(x, grouping.groups, "var")
    np.testing.assert_allclose(copy_to_host(actual), expected, 5e-4)


def test_a_variance_without_degrees_of_freedom_is_nan(copy_to_device):
    x = copy_to_device(np.array([1, 2, 4, INF, 1, 3], "float32"))
    actual = cuops.segment_reduce(x, [0, 1, 1, 3, 6], "var", correction=1.5, empty=-1, skipna=True)
    np.testing.assert_equal(copy_to_host(actual), [NAN, -1, 4, NAN])


@pytest.mark.parametrize("axis", [1, -1])
def test_every_op_takes_an_axis(axis):
    x = make_sample_with_nans((9, 9, 9))
    segments, rows = Segments.from_ids([2, 0, 2, 2, 0, 3, 3, 0, 2]), np.moveaxis(x, axis, 0)
    for name in STATISTICS:
        expected = cuops.segment_reduce(rows, segments, name)
        actual = cuops.segment_reduce(x, segments, name, axis=axis)
        assert_close(np.moveaxis(actual, axis, 0), expected)
    values, indices = cuops.segment_min_with_index(x, segments, axis=axis, skipna=True)
    expected = cuops.segment_min_with_index(rows, segments, skipna=True)
    assert_identical(tuple(np.moveaxis(a, axis, 0) for a in (values, indices)), tuple(expected))
    expanded = cuops.segment_expand(values, segments, axis=axis)
    assert_identical(expanded, values.take([2, 0, 2, 2, 0, 3, 3, 0, 2], axis))


def test_a_nan_in_either_part_skips_a_complex_value():
    x = np.array([1 + 2j, complex(5, NAN), 3, complex(NAN, 1)], "complex64")
    for name, expected in [("sum", [4 + 2j, 7]), ("mean", [2 + 1j, 7]), ("count", [2, 7])]:
        assert cuops.segment_reduce(x, [0, 3, 4], name, skipna=True, empty=7).tolist() == expected
    assert cuops.segment_reduce(x, [0, 3, 4], "count").tolist() == [3, 1]


@pytest.mark.parametrize("name", [name for name in STATISTICS if name != "count"])
def test_gradients_with_nans_match_finite_differences(name):
    grouping = make_grouping([4, 0, 1, 7, 2], indirect=True)
    is_nan = np.isnan(make_sample_with_nans((grouping.row_count, 2)))
    is_nan[grouping.groups[-1]] = True
    nans, segments = np.where(is_nan, NAN, 0), build_segments(grouping)

    def reduce(x):
        return cuops.segment_reduce(x + nans, segments, name, skipna=True, empty=0)

    check_gradients(reduce, [make_sample(nans.shape, "float64")], 3, directions=1)


@pytest.mark.parametrize("empty", [None, NAN, INF])
def test_a_skipped_nan_does_not_tie(copy_to_device, empty):
    values = np.array([NAN, -INF, -INF, 3, NAN, 3, 1, NAN], "float32")
    x = cuops.as_tensor(copy_to_device(values), stop_gradient=False)
    cuops.segment_reduce(x, [0, 3, 7, 8], "max", skipna=True, empty=empty).backward()
    assert x.grad.numpy().tolist() == [0, 0.5, 0.5, 0.5, 0, 0.5, 0, 0]


@pytest.mark.parametrize(
    ("name", "options", "kind", "message"),
    [
        ("median", {}, ValueError, "one of sum, .* not 'median'"),
        ("mean", {"correction": 1}, ValueError, 'correction applies .* not to "mean"'),
        ("var", {"correction": NAN}, ValueError, "correction is nan"),
        ("var", {"correction": "1"}, TypeError, "correction must be a real number"),
        ("count", {"empty": 0.5}, ValueError, "empty is 0.5"),
        ("sum", {"axis": 1}, ValueError, "axis 1 is out of range"),
    ],
)
def test_invalid_options_are_named(name, options, kind, message):
    with pytest.raises(kind, match=message):
        cuops.segment_reduce(np.ones(3), [0, 3], name, **options)


@pytest.mark.parametrize("name", ["sum", "mean", "amax", "prod"])
def test_the_gradient_of_the_primitive_for_unsorted_ids(name):
    ids, params = np.array([2, 0, 3, 2, 0, 2], "int32"), (3, Reduction(name))  # 3 is dropped
    check_gradients(
        lambda x: apply(SEGMENT_REDUCE_BY_ID, (x, ids, np.float64(7)), params)[0],
        [make_sample((6, 2), "float64")],
        2,
    )


def test_64_bit_counts_and_rows(cupy, override_tuning):
    from cuops.cuda.segment import merge_path

    override_tuning(merge_path, MIN_64_BIT_INDEX=0)
    for name in ("var", "first"):
        check_statistic(cupy.asarray, name, True, "float32", (), False, ["one long"])
