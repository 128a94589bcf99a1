"""Small calls that launch every kernel of the elementwise family."""

import cuops
from tests import reference
from tests.support import assert_equal, make_sample


def case_broadcast_maximum(copy_to_device, override_tuning):
    x, y = make_sample((9, 16), specials=True), make_sample((9, 1), seed=1, specials=True)
    assert_equal(
        cuops.maximum(copy_to_device(x), copy_to_device(y)), reference.select_extremum(x, y, True)
    )
