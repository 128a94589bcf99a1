"""The sort, top-k and quantiles of the segments of N-D operands."""

import numpy as np
import pytest

import cuops
from cuops import Segments
from tests import reference
from tests.sort import column_reference
from tests.support import assert_close, assert_identical, make_sample

# The shape, the axis of the rows, and the segment lengths.
LAYOUTS = [
    ((1, 3), 0, [0, 1]),
    ((30, 1), 0, [10, 20]),
    ((37, 250), 0, [0, 5, 1, 0, 31]),  # several groups of columns, the last one partial
    ((2, 2500, 2), 1, [3, 2000, 0, 497]),
    ((3, 9500), 1, [40, 4200, 0, 5000, 260]),  # long segments
    ((9500, 2), 0, [4200, 300, 5000]),
    ((2, 3, 2, 3, 11), 4, [4, 7]),
]


def make_operands(shape, axis, lengths, drops_rows, copy_to_device, specials=True):
    """A host array, the same as a strided device view, a `Segments` and its groups of rows."""
    base = make_sample((*shape[:-1], 2 * shape[-1]), specials=specials)
    x, view = base[..., ::-2], copy_to_device(base)[..., ::-2]
    if len(shape) > 3:  # the other axes do not merge into two
        x, view = x.transpose(3, 2, 1, 0, 4), view.transpose(3, 2, 1, 0, 4)
    ids = np.repeat(np.arange(len(lengths)), lengths)
    if drops_rows:
        np.random.default_rng(0).shuffle(ids)
        ids[1::50] = -1
    segments = Segments.from_ids(copy_to_device(ids), len(lengths), mode="drop")
    if not drops_rows:
        segments = Segments.from_lengths(lengths)
    return x, view, segments, reference.group_by_ids(ids, len(lengths))


@pytest.mark.parametrize("drops_rows", [False, True])
@pytest.mark.parametrize(("shape", "axis", "lengths"), LAYOUTS)
def test_sort_and_topk_of_columns(shape, axis, lengths, drops_rows, copy_to_device):
    x, view, segments, groups = make_operands(shape, axis, lengths, drops_rows, copy_to_device)
    expected = column_reference.sort_columns(x, groups, axis, drops_rows)
    assert_identical(tuple(cuops.segment_sort(view, segments, drops_rows, axis=axis)), expected)
    expected = column_reference.select_topk(x, 3, groups, axis)
    assert_identical(tuple(cuops.segment_topk(view, 3, segments, axis=axis)), expected)


@pytest.mark.parametrize("drops_rows", [False, True])
@pytest.mark.parametrize(("shape", "axis", "lengths"), LAYOUTS)
def test_quantiles_of_columns(shape, axis, lengths, drops_rows, copy_to_device):
    x, view, segments, groups = make_operands(
        shape, axis, lengths, drops_rows, copy_to_device, specials=False
    )
    x = np.where(np.random.default_rng(1).random(x.shape) < 3 / x.shape[axis] ** 1.2, np.nan, x)
    view[...] = copy_to_device(x)
    q = np.linspace(0, 1, 35 if len(shape) == 3 else 4)
    for skipna in (False, True):
        expected = column_reference.compute_quantiles(x, groups, q, axis, skipna)
        assert_close(cuops.segment_quantile(view, segments, q, axis=axis, skipna=skipna), expected)


def test_quantiles_match_pandas(copy_to_device):
    pandas = pytest.importorskip("pandas")
    generator = np.random.default_rng(0)
    keys = generator.zipf(1.5, 3000).astype("float32")
    x = generator.normal(size=3000)
    keys[::17] = x[::5] = np.nan
    groups = pandas.Series(x).groupby(keys)
    segments = Segments.from_keys(copy_to_device(keys))
    assert segments.keys[0].tolist() == groups.size().index.tolist()
    assert_close(
        cuops.segment_median(copy_to_device(x), segments, skipna=True), groups.median().to_numpy()
    )
    actual = cuops.segment_quantile(copy_to_device(x), segments, 0.9, skipna=True)
    assert_close(actual, groups.quantile(0.9).to_numpy())


def test_medians_of_extreme_values(copy_to_device):
    inf, large, subnormal = np.inf, 1.5e308, 5e-324
    x = np.array([1, inf, inf, inf, -inf, inf, 0, 2, inf, -large, large, subnormal])
    actual = cuops.segment_median(copy_to_device(x), [0, 2, 4, 6, 9, 11, 12])
    np.testing.assert_equal(actual.tolist(), [inf, inf, np.nan, 2, 0, subnormal])


@pytest.mark.parametrize(
    ("skipna", "expected"), [(True, [0.25, 0, 0.75, 0, 0]), (False, [0, 1, 0, 1, 0])]
)
def test_quantile_gradient_with_nan_and_empty_segments(skipna, expected, copy_to_device):
    x = cuops.as_tensor(copy_to_device(np.array([4, np.nan, 2, np.nan, 7])), stop_gradient=False)
    segments = Segments.from_ids([0, 0, 0, 2, -1], 3, mode="drop")
    cuops.segment_quantile(x, segments, 0.25, skipna=skipna).backward()
    assert x.grad.tolist() == expected


def test_quantiles_of_empty_operands(copy_to_device):
    x = cuops.as_tensor(copy_to_device(np.zeros((0, 2))), stop_gradient=False)
    medians = cuops.segment_median(x, [0, 0])
    np.testing.assert_equal(medians.numpy(), [[np.nan, np.nan]])
    assert cuops.grad(medians, x)[0].shape == (0, 2)
    assert cuops.segment_quantile(copy_to_device(np.ones(3)), [0, 3], []).shape == (0, 1)


@pytest.mark.parametrize(
    ("q", "error"),
    [(1.5, ValueError), ([np.nan], ValueError), ([[0.5]], TypeError), ("a", TypeError)],
)
def test_invalid_quantiles_are_named(q, error):
    with pytest.raises(error, match="q must be"):
        cuops.segment_quantile(np.ones(2), [0, 2], q)


def test_topk_accepts_traced_ids_that_drop_rows(copy_to_device):
    def select_indices(x, ids):
        return cuops.segment_topk(x, 2, Segments.from_ids(ids, 2, mode="drop")).indices

    x, ids = copy_to_device(np.array([1, 9, 3, 2], "float32")), np.array([1, 7, 0, 1])
    indices = cuops.jit.to_static(select_indices)(x, copy_to_device(ids))
    assert indices.tolist() == [[2, -1], [3, 0]]


@pytest.mark.parametrize("lengths", [[30] * 400, [100, 11_000, 900]], ids=["short", "long"])
@pytest.mark.parametrize("axis", [0, 1])
def test_columns_move_no_more_bytes_than_a_flat_sort(lengths, axis, cupy, gpusim):
    def count_bytes(function, *arguments, **options):
        with gpusim.trace() as trace:
            function(*arguments, **options)
        assert trace.syncs == 0
        return trace.memory_bytes

    x = cupy.asarray(make_sample((4, 12_000) if axis else (12_000, 4)))
    segments = Segments.from_lengths(cupy.array(lengths))
    flat_segments = Segments.from_lengths(cupy.array(lengths * 4))
    limit = count_bytes(cuops.segment_sort, x.ravel(), flat_segments)
    counts = [
        count_bytes(cuops.segment_sort, x, segments, axis=axis),
        count_bytes(cuops.segment_topk, x, 2, segments, axis=axis),
        count_bytes(cuops.segment_quantile, x, segments, [0.1, 0.5, 0.9], axis=axis),
    ]
    assert max(counts) <= limit
