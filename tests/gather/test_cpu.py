"""The NumPy path of the gather family."""

import numpy as np
import pytest

import cuops
from cuops.ops.gather import scatter_unique
from tests.cpu_support import call_checked
from tests.support import assert_identical, make_sample

pytestmark = [pytest.mark.usefixtures("thresholds"), pytest.mark.filterwarnings("error")]


@pytest.mark.parametrize("dtype", ["bool", "float16", "complex128"])
@pytest.mark.parametrize(("shape", "axis"), [((6,), 0), ((30, 70), 1), ((50, 4, 9), 0)])
def test_scatter_unique_inverts_a_gather(dtype, shape, axis):
    x, index = make_sample(shape, dtype), make_sample(shape).argsort(axis)
    taken = call_checked(cuops.take_along_axis, x, index, axis)
    assert_identical(
        call_checked(scatter_unique, taken, index, axis, shape[axis], is_permutation=True), x
    )
    kept = np.indices(shape)[axis] < 3
    partial = call_checked(scatter_unique, taken, np.where(index < 3, index, -1), axis, shape[axis])
    assert_identical(partial, np.where(kept, x, x.dtype.type(0)))
