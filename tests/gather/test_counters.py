"""Limits on the simulator's counters for the gather family."""

import numpy as np
import pytest

from cuops.ops.gather import scatter_unique
from tests.scatter.support import trace_call
from tests.support import (
    make_sample,
)


@pytest.mark.parametrize(
    ("shape", "axis"), [((16, 8192), 1), ((8192, 16), 1), ((512, 256), 0), ((4, 2**15), 0)]
)
def test_scatter_unique_of_one_value_per_slice_writes_the_result_about_once(gpusim, shape, axis):
    index = np.argmax(make_sample(shape), axis, keepdims=True)
    arrays = make_sample(index.shape), index
    _, traffic = trace_call(gpusim, lambda *a: scatter_unique(*a, axis, shape[axis]), *arrays)
    assert traffic <= 1.1
