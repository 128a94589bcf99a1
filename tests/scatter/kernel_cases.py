import numpy as np

import cuops
from cuops.core.dispatch import apply
from cuops.cuda.tuning import scatter as tuning
from cuops.ops.scatter import SCATTER_EXTREMUM_GRAD
from cuops.ops.segment.prod_grad import SCATTER_PROD_GRAD
from tests import reference
from tests.scatter.support import make_indices
from tests.support import BFLOAT16, assert_close, make_sample


def _check_scatter(copy_to_device, x, index, src, reduction, include_self=True, **options):
    result = cuops.scatter_reduce(
        copy_to_device(x),
        0,
        copy_to_device(index),
        copy_to_device(src),
        reduction,
        include_self=include_self,
        **options,
    )
    assert_close(result, reference.scatter_reduce(x, 0, index, src, reduction, include_self), 10)


def case_block_exclusive_scatter(copy_to_device, override_tuning):
    _check_scatter(
        copy_to_device,
        make_sample(50, BFLOAT16),
        make_indices(100, 50),
        make_sample(100, BFLOAT16, 1),
        "amin",
    )


def case_scatter_of_rows_in_place(copy_to_device, override_tuning):
    index = np.broadcast_to(make_indices((3000, 1), 2000), (3000, 8))
    _check_scatter(
        copy_to_device, make_sample((2000, 8)), index, make_sample((3000, 8), seed=1), "sum"
    )


def case_scatter_into_few_targets(copy_to_device, override_tuning):
    _check_scatter(
        copy_to_device,
        make_sample(9, "int16"),
        make_indices(9000, 9),
        make_sample(9000, "int16"),
        "mean",
        False,
    )


def case_scatter_of_few_items(copy_to_device, override_tuning):
    _check_scatter(
        copy_to_device,
        make_sample(20_000),
        make_indices(99, 20_000),
        make_sample(99, seed=1),
        "prod",
        False,
    )
    _check_scatter(
        copy_to_device,
        make_sample(20_001, "int8"),
        make_indices(99, 20_001),
        make_sample(99, "int8"),
        "amax",
    )


def case_deterministic_scatter(copy_to_device, override_tuning):
    _check_scatter(
        copy_to_device,
        make_sample(9),
        make_indices(60, 9),
        make_sample(60, seed=1),
        "sum",
        deterministic=True,
    )


def case_scatter_extremum_grad(copy_to_device, override_tuning):
    x, src, extrema, grad = np.float32([[5, 1, 7], [5, 5, 2], [5, 2, 7], [6, 4, 1]])
    operands = [copy_to_device(a) for a in (x, np.array([0, 0, 1]), src, extrema, grad)]
    expected = np.float32([2, 0, 1]), np.float32([2, 2, 4])
    assert_close(apply(SCATTER_EXTREMUM_GRAD, operands, (0, True)), expected)


def case_scatter_prod_grad(copy_to_device, override_tuning):
    grad, src, x = np.float32([[1, 2, 3], [5, 0, 4], [2, 3, 7]])
    operands = [copy_to_device(a) for a in (grad, np.array([0, 0, 1]), src, x)]
    expected = np.float32([0, 10, 6]), np.float32([0, 8, 3])
    assert_close(apply(SCATTER_PROD_GRAD, operands, (0, False)), expected)


def case_sparse_narrow_sum_without_wrapping(copy_to_device, override_tuning):
    x, src = make_sample(20_001, "int8"), make_sample(99, "int8")
    _check_scatter(copy_to_device, x, make_indices(99, 20_001), src, "sum", wrap_negative=False)


def case_scatter_without_a_cache(copy_to_device, override_tuning):
    override_tuning(tuning, MIN_CACHE_ENTRIES=0)
    index = make_indices(9000, 3000, "zipf")
    _check_scatter(copy_to_device, make_sample(3000), index, make_sample(9000, seed=1), "sum")
