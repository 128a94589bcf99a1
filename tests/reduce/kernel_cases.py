"""Small calls that launch every kernel of the reduce family."""

import numpy as np

import cuops
from cuops.core.dispatch import apply
from cuops.cuda.tuning import reduce as tuning
from cuops.ops.reduce.values import EXTREMUM_GRAD
from tests import reference
from tests.support import BFLOAT16, assert_close, assert_equal, assert_identical, make_sample


def case_short_rows(copy_to_device, override_tuning):
    x = make_sample((40, 64), BFLOAT16, specials=True)
    assert_identical(
        tuple(cuops.max_with_index(copy_to_device(x), 1)), reference.arg_reduce(x, True, 1)
    )


def case_one_long_row(copy_to_device, override_tuning):
    x = make_sample(70_001)
    assert_identical(tuple(cuops.min_with_index(copy_to_device(x))), reference.arg_reduce(x, False))


def case_several_runs(copy_to_device, override_tuning):
    x = make_sample((6, 3, 7, 7), "int8")
    assert_equal(cuops.sum(copy_to_device(x), (0, 2, 3)), reference.reduce(x, "sum", (0, 2, 3)))


def case_columns(copy_to_device, override_tuning):
    x = make_sample((50, 64), "int8", specials=True)
    assert_identical(
        tuple(cuops.min_with_index(copy_to_device(x), 0)), reference.arg_reduce(x, False, 0)
    )


def case_tiles(copy_to_device, override_tuning):
    x = make_sample((500, 5), "float16", specials=True)
    expected = reference.reduce(x, "amin", 1), reference.reduce(x, "amax", 1)
    assert_equal(tuple(cuops.aminmax(copy_to_device(x), 1)), expected)


def case_strided_outputs(copy_to_device, override_tuning):
    override_tuning(tuning, TARGET_BYTES_IN_FLIGHT=1)
    x = make_sample((3, 1001), specials=True)
    assert_identical(
        tuple(cuops.max_with_index(copy_to_device(x), 0)), reference.arg_reduce(x, True, 0)
    )


def case_float64(copy_to_device, override_tuning):
    x = make_sample((50, 3, 5), "float64", specials=True)
    assert_identical(
        tuple(cuops.min_with_index(copy_to_device(x), 1)), reference.arg_reduce(x, False, 1)
    )


def case_complex_mean(copy_to_device, override_tuning):
    x = make_sample((9, 40), "complex64")
    assert_close(cuops.mean(copy_to_device(x), 1), reference.reduce(x, "mean", 1))


def case_extremum_grad(copy_to_device, override_tuning):
    for length in (64, 5):  # in vectors, and in tiles
        x = make_sample((20, length), "float16", specials=True)
        extremum, grad = reference.reduce(x, "amax", 1, True), make_sample((20, 1), "float16")
        ties = reference.find_ties(x, extremum)
        (actual,) = apply(
            EXTREMUM_GRAD,
            (copy_to_device(x), copy_to_device(extremum), copy_to_device(grad), None, None),
            ((1,),),
        )
        assert_close(actual, (ties * grad / ties.sum(1, keepdims=True)).astype(np.float16))
