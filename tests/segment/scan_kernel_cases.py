import numpy as np

import cuops
from tests import reference
from tests.segment import scan_reference
from tests.support import BFLOAT16, assert_close, assert_equal, make_sample

# Long enough to cross partitions, so that the carry kernels run too.
OFFSETS = np.cumsum([0, 3, 0, 2600, 1, 0, 40])
GROUPS = reference.group_by_offsets(OFFSETS)


def case_scan_wide_rows(copy_to_device, override_tuning):
    x = make_sample((OFFSETS[-1], 8), BFLOAT16, specials=True)
    actual = cuops.segment_scan(copy_to_device(x), OFFSETS, "max", skipna=True)
    assert_equal(actual, scan_reference.segment_scan(x, GROUPS, "amax", skipna=True))


def case_product_scan_gradient(copy_to_device, override_tuning):
    x = cuops.as_tensor(copy_to_device(np.ones(OFFSETS[-1], "float32")), stop_gradient=False)
    (gradient,) = cuops.grad(cuops.segment_scan(x, OFFSETS, "prod"), x)
    expected = np.concatenate([np.arange(len(rows), 0, -1, "float32") for rows in GROUPS])
    assert_equal(gradient, expected)


def case_log_softmax(copy_to_device, override_tuning):
    x = make_sample(OFFSETS[-1])
    actual = cuops.segment_log_softmax(copy_to_device(x), OFFSETS)
    assert_close(actual, scan_reference.segment_log_softmax(x, GROUPS))
