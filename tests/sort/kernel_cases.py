import numpy as np

import cuops
from cuops.cuda.tuning import sort as tuning
from tests import reference
from tests.support import assert_close, assert_identical, make_sample


def case_short_rows(copy_to_device, override_tuning):
    x = make_sample((5, 300), specials=True)
    assert_identical(tuple(cuops.compat.sort(copy_to_device(x))), reference.sort(x))


def case_two_levels_of_sample_sort(copy_to_device, override_tuning):
    override_tuning(
        tuning,
        MAX_SHARED_SORT_LENGTH=4096,
        MAX_BUCKET_TILE_ITEMS=4096,
        MAX_BUCKETS=4,
        LEVEL_COST_PASSES=1.0,
    )
    x = make_sample((2, 7001), specials=True)
    assert_identical(
        tuple(cuops.compat.sort(copy_to_device(x), -1, True)), reference.sort(x, -1, True)
    )


def case_short_and_long_segments(copy_to_device, override_tuning):
    offsets = np.cumsum([0, 3, 0, 700, 7001, 1, 40])
    x = make_sample(offsets[-1], specials=True)
    expected = reference.segment_sort(x, reference.group_by_offsets(offsets))
    assert_identical(
        tuple(cuops.segment_sort(copy_to_device(x), copy_to_device(offsets))), expected
    )


def case_median_of_columns(copy_to_device, override_tuning):
    x = make_sample((41, 3))
    expected = np.stack([np.median(x[:10], 0), np.median(x[10:], 0)])
    assert_close(cuops.segment_median(copy_to_device(x), [0, 10, 41]), expected)
