"""The NumPy path of the elementwise family."""

import numpy as np
import pytest

import cuops
from cuops.core.dispatch import apply
from cuops.ops.elementwise.min_max import ELEMENTWISE_EXTREMUM_GRAD
from tests import reference
from tests.cpu_support import call_checked, make_special_sample
from tests.support import (
    BFLOAT16,
    FLOATS,
    assert_equal,
    make_sample,
)

pytestmark = [pytest.mark.usefixtures("thresholds"), pytest.mark.filterwarnings("error")]


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", *FLOATS], ids=str)
@pytest.mark.parametrize(
    "shapes", [((), ()), ((40, 60), (40, 60)), ((60,), (40, 1)), ((2000,), ())]
)
def test_extrema_and_their_gradient(dtype, shapes):
    x, y = make_special_sample(shapes[0], dtype), make_special_sample(shapes[1], dtype, 2)
    for largest, op in [(False, cuops.minimum), (True, cuops.maximum)]:
        extremum = reference.select_extremum(x, y, largest)
        assert_equal(call_checked(op, x, y), extremum)
        if x.dtype in FLOATS:
            grad = make_sample(extremum.shape, dtype)
            expected = (
                reference.to_exact(grad)
                * reference.find_ties(x, extremum)
                / (1 + reference.find_ties(x, y))
            )
            actual = call_checked(apply, ELEMENTWISE_EXTREMUM_GRAD, (x, y, grad), (largest,))
            assert_equal(actual, (np.asarray(expected).astype(dtype),))


@pytest.mark.parametrize("dtype", ["float16", BFLOAT16], ids=str)
def test_half_extrema_for_every_pair_of_signs(dtype):
    magnitudes = np.arange(2**15, dtype="uint16")
    infinity_bits = np.array(np.inf, dtype).view("uint16")
    numbers = magnitudes[magnitudes <= infinity_bits]
    for nans in ([], [0x7FFF], [0xFFFF]):  # a NaN of the opposite sign takes another path
        bits = np.concatenate([numbers, numbers | 0x8000, np.array(nans, "uint16")])
        x, y = bits.view(dtype), np.random.default_rng(0).permutation(bits).view(dtype)
        for largest, op in [(False, cuops.minimum), (True, cuops.maximum)]:
            for other in (y, np.array(-1.5, dtype)):
                expected = reference.select_extremum(x, other, largest)
                assert_equal(call_checked(op, x, other), expected)
