"""`segment_scan` and the recurrence behind its gradients, on both devices."""

import numpy as np
import pytest

import cuops
from cuops import Segments
from cuops.core.dispatch import apply
from cuops.core.reduction import Reduction
from cuops.cpu import tuning
from cuops.ops.segment.scan import SEGMENT_RECURRENCE, SEGMENT_SCAN
from tests import reference
from tests.segment import scan_reference
from tests.segment.support import make_grouping, make_groupings
from tests.support import (
    BFLOAT16,
    assert_close,
    assert_equal,
    assert_identical,
    copy_to_host,
    make_sample,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
REDUCTIONS = ["sum", "prod", "amin", "amax"]


def iterate_tunings(device, override_tuning):
    """The real thresholds, and on the CPU then tiny ones, which give many tiles and levels."""
    yield
    if device == "cpu":
        override_tuning(
            tuning,
            SCAN_TILE_BYTES=2048,
            SCAN_CHUNK_BYTES=256,
            SCAN_BLOCK_ROWS=3,
            MAX_DOUBLING_SCAN_ELEMENTS=4,
        )
        yield


def make_scan_input(shape, dtype, reduce, skipna):
    """Sums and products of these floats are exact in any order."""
    if reduce in ("amin", "amax"):
        x = make_sample(shape, dtype)
    elif np.dtype(dtype).kind in "iub":
        return make_sample(shape, dtype) | np.ones((), dtype)  # odd factors keep a product nonzero
    else:
        x = np.random.default_rng(0).choice([-1, 1], shape).astype(dtype)
    if x.dtype.kind not in "iub":
        x[np.random.default_rng(1).random(shape) < (0.3 if skipna else 0.001)] = np.nan
    return x


@pytest.mark.parametrize(
    ("reduce", "dtype", "row_shape", "indirect", "skipna", "reverse"),
    [
        ("sum", "float32", (), False, False, False),
        ("sum", "float32", (), False, False, True),
        ("sum", "float16", (3,), False, True, False),
        ("sum", "int8", (), False, False, False),
        ("sum", "float64", (5,), True, False, True),
        ("prod", "uint64", (2,), True, False, False),
        ("prod", "float32", (2, 70), False, True, True),
        ("amin", BFLOAT16, (), True, True, False),
        ("amin", "int16", (8,), False, False, False),
        ("amax", "float64", (), False, False, False),
    ],
    ids=str,
)
def test_scans_at_every_skew(
    device, copy_to_device, override_tuning, reduce, dtype, row_shape, indirect, skipna, reverse
):
    for _ in iterate_tunings(device, override_tuning):
        for grouping in make_groupings(row_shape, indirect=indirect):
            x = make_scan_input((grouping.row_count, *row_shape), dtype, reduce, skipna)
            operands = list(map(copy_to_device, (x, grouping.offsets, grouping.order)))
            groups = [rows[::-1] if reverse else rows for rows in grouping.groups]
            for exclusive in (False, True):
                params = (Reduction(reduce), exclusive, skipna, reverse)
                expected = scan_reference.segment_scan(
                    x, groups, reduce, exclusive=exclusive, skipna=skipna
                )
                assert_equal(apply(SEGMENT_SCAN, operands, params), (expected,))


@pytest.mark.parametrize(
    ("row_shape", "indirect", "reverse"),
    [((), False, False), ((), True, True), ((6,), False, True)],
)
def test_recurrences_at_every_skew(
    device, copy_to_device, override_tuning, row_shape, indirect, reverse
):
    rng = np.random.default_rng(0)
    for _ in iterate_tunings(device, override_tuning):
        for grouping in make_groupings(row_shape, indirect=indirect):
            shape = (grouping.row_count, *row_shape)
            terms, factors = rng.choice(np.array([-1, 1], "float32"), (2, *shape))
            operands = map(copy_to_device, (terms, grouping.offsets, grouping.order, factors))
            expected = scan_reference.solve_recurrence(
                terms, factors, grouping.groups, reverse=reverse
            )
            assert_equal(apply(SEGMENT_RECURRENCE, list(operands), (reverse,)), (expected,))


def test_a_segment_that_spans_several_blocks_of_carries(cupy, override_tuning):
    from cuops.cuda.tuning import segment as cuda_tuning

    override_tuning(
        cuda_tuning, MIN_PARTITION_TILES=1, MAX_PARTITION_TILES=1, MIN_READ_BYTES_PER_CARRY_BYTE=1
    )
    grouping = make_grouping([700, 3, 2500, 40])
    terms, factors = np.random.default_rng(0).choice([-1.0, 1.0], (2, grouping.row_count, 34))
    operands = [cupy.asarray(terms), grouping.offsets, None, cupy.asarray(factors)]
    expected = scan_reference.solve_recurrence(terms, factors, grouping.groups)
    assert_equal(apply(SEGMENT_RECURRENCE, operands, (False,)), (expected,))


@pytest.mark.parametrize("reduce", ["sum", "prod", "min", "max"])
def test_results_equal_those_of_pandas(reduce):
    pandas = pytest.importorskip("pandas")
    rng = np.random.default_rng(5)
    ids = np.minimum(rng.pareto(0.6, 20_000), 300).astype(int) * 2
    x = rng.normal(1, 0.01, (len(ids), 2))
    x[rng.random(x.shape) < 0.1] = np.nan
    expected = getattr(pandas.DataFrame(x).groupby(ids), f"cum{reduce}")().to_numpy()
    actual = cuops.segment_scan(x, Segments.from_ids(ids), reduce, skipna=True)
    # pandas leaves NaN in the rows that it skips.
    assert_close(np.where(np.isnan(x), np.nan, actual), expected)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_no_segment_changes_the_bits_of_another(copy_to_device, value):
    offsets = np.cumsum([0, 5, 3001, 7, 1500, 2])
    x = make_sample(offsets[-1])
    expected = copy_to_host(cuops.segment_scan(copy_to_device(x), offsets))
    x[5:3006] = value
    actual = copy_to_host(cuops.segment_scan(copy_to_device(x), offsets))
    assert_identical((actual[:5], actual[3006:]), (expected[:5], expected[3006:]))


def test_a_float32_sum_stays_accurate(copy_to_device):
    x = np.ones(5001, "float32")
    x[0] = 2**24
    actual = copy_to_host(cuops.segment_scan(copy_to_device(x), [0, len(x)]))
    np.testing.assert_allclose(actual, 2**24 + np.arange(len(x)), rtol=0, atol=16)


def test_twenty_million_ones_sum_exactly():
    x = np.broadcast_to(np.float32(1), 20_000_000)
    assert cuops.segment_scan(x, [0, len(x)])[-1] == len(x)


def test_a_complex_sum_skips_a_nan_in_either_part(copy_to_device):
    x = copy_to_device(np.array([1 + 2j, complex(4, np.nan), 3j, 5], "complex64"))
    expected = np.array([1 + 2j, 1 + 2j, 1 + 5j, 5], "complex64")
    assert_equal(cuops.segment_scan(x, [0, 3, 4], skipna=True), expected)


def test_empty_inputs_and_dropped_rows(copy_to_device):
    x = copy_to_device(np.ones((3, 2), "float32"))
    for num_segments in (0, 2):
        segments = Segments.from_ids([-1, 5, -1], num_segments, mode="drop")
        assert_equal(cuops.segment_scan(x, segments, "min"), np.full((3, 2), np.inf, "float32"))
    assert cuops.segment_scan(x[:0], [0, 0]).shape == (0, 2)
    assert cuops.segment_scan(x[:, :0], [0, 3]).shape == (3, 0)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("skipna", [False, True])
def test_gradients_at_ties_zeros_and_nans(copy_to_device, reduce, skipna):
    rng = np.random.default_rng(3)
    ids = rng.integers(-1, 8, 90)
    segments, groups = Segments.from_ids(ids, 9, mode="drop"), reference.group_by_ids(ids, 9)
    values = [0.0, 1, 1, -1, 2, -2] + ([np.inf, -np.inf] if reduce.startswith("a") else [])
    x = rng.choice(values + [np.nan] * (skipna or reduce != "prod"), len(ids))
    grad = rng.normal(size=len(ids))
    for exclusive in (False, True):
        options = {"exclusive": exclusive, "skipna": skipna}
        tensor = cuops.as_tensor(copy_to_device(x), stop_gradient=False)
        result = cuops.segment_scan(tensor, segments, reduce, **options)
        (actual,) = cuops.grad(result, tensor, cuops.as_tensor(copy_to_device(grad)))
        expected = scan_reference.compute_scan_gradient(x, grad, groups, reduce, **options)
        assert_close(actual, expected, 10)


def test_gradients_distinguish_subnormals(copy_to_device):
    x = np.array([0, 1e-45, 0, 1e-45], "float32")
    tensor = cuops.as_tensor(copy_to_device(x), stop_gradient=False)
    (actual,) = cuops.grad(cuops.segment_scan(tensor, [0, 4], "max"), tensor)
    assert_equal(actual, np.array([1, 2.5, 0, 0.5], "float32"))


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (np.ones(3), {"reduce": "mean"}, ValueError, "reduce must be one of .* not 'mean'"),
        (np.ones(3), {"axis": 1}, ValueError, "axis 1 is out of range"),
        (np.ones((3, 4)), {"axis": 1}, ValueError, "offsets"),
        (np.ones(3, complex), {"reduce": "max"}, TypeError, "needs real values"),
    ],
)
def test_bad_arguments_raise(x, options, error, message):
    with pytest.raises(error, match=message):
        cuops.segment_scan(x, [0, 3], **options)
