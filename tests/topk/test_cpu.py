"""The NumPy path of the topk family."""

import numpy as np
import pytest

from cuops.core.reduction import Reduction
from cuops.cpu.tiling import split_range
from tests.cpu_support import check_sort_and_topk
from tests.support import (
    make_sample,
)

pytestmark = [pytest.mark.usefixtures("thresholds"), pytest.mark.filterwarnings("error")]


def test_the_last_split_of_a_row_is_long_enough_for_a_topk():
    assert {split.stop - split.start for split in split_range(512 * 600 + 1, 512)} == {511, 512}


def test_topk_with_ties_that_start_late_in_some_rows():
    x = np.zeros((6, 2000), "float32")
    x[1, 1200:] = x[2, ::7] = x[3, -3:] = 1
    check_sort_and_topk(x, 1, True)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float32"])
@pytest.mark.parametrize("largest", [False, True])
def test_topk_of_rows_that_mostly_equal_the_identity(dtype, largest):
    x = np.full((9, 300), Reduction.from_direction(largest).get_identity(np.dtype(dtype)))
    x[:, 1:6] = make_sample((9, 5), dtype)
    for _ in range(2):
        check_sort_and_topk(x, 1, largest)
        x[4, 2:] = x[4, 0]
