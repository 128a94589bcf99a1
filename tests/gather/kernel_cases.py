import numpy as np

import cuops
from cuops.ops.gather import scatter_unique
from tests import reference
from tests.support import assert_close, assert_identical, make_sample


def case_gather_and_scatter_unique(copy_to_device, override_tuning):
    x = make_sample((5, 40))
    order = np.argsort(x)
    taken = cuops.take_along_axis(copy_to_device(x), copy_to_device(order), 1)
    assert_identical(taken, np.sort(x))
    assert_identical(scatter_unique(taken, copy_to_device(order), 1, 40, is_permutation=True), x)


def case_flatten_indices(copy_to_device, override_tuning):
    x, index, src = make_sample(9), np.arange(60) % 9, make_sample(60, seed=1)
    operands = [copy_to_device(array) for array in (x, index, src)]
    result = cuops.scatter_reduce(operands[0], 0, *operands[1:], "sum", deterministic=True)
    assert_close(result, reference.scatter_reduce(x, 0, index, src, "sum"), 10)
