import numpy as np

import cuops
from tests import reference
from tests.segment.exact import reduce_groups
from tests.segment.scan_kernel_cases import (  # noqa: F401
    case_log_softmax,
    case_product_scan_gradient,
    case_scan_wide_rows,
)
from tests.segment.support import make_sample_with_nans
from tests.segment.validation_kernel_cases import (  # noqa: F401
    case_clamp_offsets,
    case_validate_sorted_ids,
)
from tests.support import BFLOAT16, assert_close, assert_identical, make_sample

# Long enough to cross partitions, so that the fix-up kernels run too.
OFFSETS = np.cumsum([0, 3, 0, 2600, 1, 0, 40])
GROUPS = reference.group_by_offsets(OFFSETS)


def case_reduce_contiguous(copy_to_device, override_tuning):
    x = make_sample(OFFSETS[-1])
    actual = cuops.segment_reduce(copy_to_device(x), OFFSETS, "sum")
    assert_close(actual, reference.segment_reduce(x, GROUPS, "sum"), 50)


def case_arg_reduce_wide_rows(copy_to_device, override_tuning):
    x = make_sample((OFFSETS[-1], 8), BFLOAT16, specials=True)
    actual = cuops.segment_max_with_index(copy_to_device(x), OFFSETS)
    assert_identical(tuple(actual), reference.segment_arg_reduce(x, GROUPS, True))


def case_softmax(copy_to_device, override_tuning):
    x = make_sample(OFFSETS[-1])
    assert_close(
        cuops.segment_softmax(copy_to_device(x), OFFSETS), reference.segment_softmax(x, GROUPS), 0
    )


def case_expand(copy_to_device, override_tuning):
    values = make_sample((len(GROUPS), 5), "int16")
    actual = cuops.segment_expand(copy_to_device(values), OFFSETS)
    assert_identical(actual, reference.segment_expand(values, GROUPS, OFFSETS[-1]))


def case_product_gradient(copy_to_device, override_tuning):
    x = cuops.as_tensor(copy_to_device(np.full(OFFSETS[-1], -1, "float32")), stop_gradient=False)
    (gradient,) = cuops.grad(cuops.segment_reduce(x, OFFSETS, "prod"), x)
    signs = np.array([(-1) ** (len(rows) + 1) for rows in GROUPS], "float32")
    assert_identical(gradient, reference.segment_expand(signs, GROUPS, OFFSETS[-1]))


def case_statistics(copy_to_device, override_tuning):
    x = make_sample_with_nans(OFFSETS[-1])
    for name, skipna in [("var", True), ("mean", True), ("last", True), ("first", False)]:
        actual = cuops.segment_reduce(copy_to_device(x), OFFSETS, name, skipna=skipna)
        assert_close(actual, reduce_groups(x, GROUPS, name, skipna=skipna))


def case_unsorted_ids(copy_to_device, override_tuning):
    x, segments = make_sample(3), cuops.Segments.from_ids([2, 0, 2])
    actual = cuops.segment_reduce(copy_to_device(x), segments, "amax")
    assert_identical(actual, reduce_groups(x, [[1], [], [0, 2]], "amax"))


def case_gathered_rows(copy_to_device, override_tuning):
    x, index = make_sample((7, 8)), np.arange(OFFSETS[-1]) % 7
    weights = cuops.as_tensor(copy_to_device(np.ones(len(index), "float32")), stop_gradient=False)
    actual = cuops.segment_reduce(copy_to_device(x), OFFSETS, "sum", index=index, weights=weights)
    assert_close(actual, reduce_groups(x[index], GROUPS, "sum"), 500)
    assert_close(cuops.grad(actual, weights)[0], x[index].sum(1))
