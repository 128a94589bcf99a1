"""The NumPy path of the reduce family."""

import numpy as np
import pytest

import cuops
from cuops.core.dispatch import apply
from cuops.cpu import keys
from cuops.ops.reduce.values import EXTREMUM_GRAD
from tests import reference
from tests.cpu_support import (
    AXIS_CASES,
    call_checked,
    check_sort_and_topk,
    iterate_layouts,
    iterate_patterns,
    make_special_sample,
)
from tests.support import (
    BFLOAT16,
    FLOATS,
    REALS,
    assert_close,
    assert_equal,
    assert_identical,
    make_sample,
)

pytestmark = [pytest.mark.usefixtures("thresholds"), pytest.mark.filterwarnings("error")]
AXIS_CASES += [((150, 67), 0), ((6, 70, 3), 1), ((1100, 1), 1), ((2, 141, 50), 1)]


def check_extrema(x, axes, *, keepdim=False):
    low, high = (reference.reduce(x, reduction, axes, keepdim) for reduction in ("amin", "amax"))
    assert_equal(call_checked(cuops.aminmax, x, axes, keepdim), (low, high))
    assert_equal(call_checked(cuops.amax, x, axes, keepdim), high)


def check_sums(x, axes, *, keepdim=False):
    scale = abs(x.astype("complex128")).max()
    mean, expected_sum = (
        reference.reduce(x, reduction, axes, keepdim) for reduction in ("mean", "sum")
    )
    assert_close(call_checked(cuops.mean, x, axes, keepdim), mean, scale)
    assert_close(
        call_checked(cuops.sum, x, axes, keepdim=keepdim), expected_sum, scale * x.size**0.5
    )


def check_arg_reduce(x, axis):
    assert_identical(
        call_checked(cuops.max_with_index, x, axis), reference.arg_reduce(x, True, axis)
    )
    assert_identical(
        call_checked(cuops.min_with_index, x, axis), reference.arg_reduce(x, False, axis)
    )
    assert_identical(call_checked(cuops.argmax, x, axis), reference.arg_reduce(x, True, axis)[1])


@pytest.mark.parametrize("dtype", REALS, ids=str)
def test_extrema_and_their_indices(dtype):
    for shape, axis in AXIS_CASES:
        for x in iterate_patterns(shape, dtype):
            check_extrema(x, axis)
            check_arg_reduce(x, axis)


@pytest.mark.parametrize("dtype", [*REALS, "complex64", "complex128"], ids=str)
def test_sums_and_means(dtype):
    for shape, axis in AXIS_CASES:
        check_sums(make_sample(shape, dtype), axis)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
@pytest.mark.parametrize("length", [2, 128, 129, 256, 257, 2**15, 2**15 + 1, 2**16, 2**16 + 1])
def test_narrow_integer_sums_at_their_limits(dtype, length):
    limits = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max])
    x = np.tile(limits.astype(dtype), (length, 1))
    for view, axis in [(x, 0), (x.T.copy(), 1)]:
        assert call_checked(cuops.sum, view, axis).tolist() == (limits * length).tolist()
        assert call_checked(cuops.mean, view, axis).tolist() == limits.tolist()


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_every_layout_and_set_of_axes(dtype):
    shape = (13, 3, 50)
    for x, finite in zip(
        iterate_layouts(make_special_sample(shape, dtype)),
        iterate_layouts(make_sample(shape, dtype)),
        strict=True,
    ):
        for axes in [(0,), (1,), (2,), (0, 2), (1, 2), (0, 1, 2)]:
            check_extrema(x, axes, keepdim=len(axes) == 2)
            check_sums(finite, axes, keepdim=len(axes) == 1)
        for axis in (None, 0, 1, 2):
            check_arg_reduce(x, axis)
        check_sort_and_topk(x, 0, False)
        check_sort_and_topk(x, 2, True)


def test_columns_that_lie_in_short_runs():
    x = make_sample((300, 5, 7))[..., :3]
    check_extrema(x, 0)
    check_sums(x, 0)
    check_arg_reduce(x, 0)


@pytest.mark.parametrize("n", [5, 900])
def test_more_dimensions_than_numpy_can_sort(n):
    flat, shape = make_sample((n, 6)), (n, *[1] * 48, 2, 3)
    x, index = flat.reshape(shape), reference.sort(flat, 0)[1]
    check_extrema(x, (0, 7, 50))
    assert_identical(cuops.argmax(x), np.int64(flat.argmax()))
    assert_identical(cuops.argsort(x, 0), index.reshape(shape))
    ascending = cuops.take_along_axis(x, index.reshape(shape), 0)
    assert_identical(cuops.topk(x, 2, 0, False).values, ascending[:2])
    assert_identical(cuops.scatter_reduce(x, 0, index.reshape(shape), ascending, "sum"), 2 * x)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("nan", [np.nan, -np.nan])
def test_a_single_nan_of_either_sign_is_found(dtype, nan):
    x = make_sample((3, 2000), dtype)
    x[1, 1999] = nan
    check_extrema(x, 1)
    check_arg_reduce(x, 1)
    check_sort_and_topk(x, 1, True)
    check_sort_and_topk(x, 1, False)
    assert np.isnan(call_checked(cuops.mean, x, 1).astype("float32")).tolist() == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize("dtype", ["float16", BFLOAT16], ids=str)
def test_half_extrema_of_slices_that_have_one_sign(dtype):
    x = abs(make_sample((90, 120), dtype))
    x[::3] *= -1
    x[1::3, ::2] *= -1
    check_extrema(x, 1)
    check_extrema(x.T.copy(), 0)


@pytest.mark.parametrize("dtype", ["float16", BFLOAT16], ids=str)
def test_widening_is_exact_for_every_half_value(dtype):
    all_values = np.arange(2**16, dtype="uint16").view(dtype)
    with np.errstate(invalid="ignore"):
        for x in (all_values, all_values[np.isfinite(all_values)], all_values[::3]):
            assert_equal(keys.widen_half(x), x.astype("float32"))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_extremum_grad_is_divided_among_ties(dtype):
    for shape, axis in AXIS_CASES:
        x, operands, expected = make_special_sample(shape, dtype), [], 0
        for seed, reduction in enumerate(("amin", "amax")):
            extremum = reference.reduce(x, reduction, axis, True)
            grad, tied = make_sample(extremum.shape, dtype, seed), reference.find_ties(x, extremum)
            expected = expected + tied * reference.to_exact(grad) / tied.sum(axis, keepdims=True)
            operands += [extremum, grad]
            actual = call_checked(apply, EXTREMUM_GRAD, (x, *operands, None, None)[:5], ((axis,),))
            assert_close(actual, (expected.astype(dtype),))
