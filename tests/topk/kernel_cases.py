import numpy as np

import cuops
from tests import reference
from tests.support import BFLOAT16, assert_identical, make_sample


def check_topk(copy_to_device, shape, dtype, k, axis=-1, largest=True):
    x = make_sample(shape, dtype, specials=True)
    assert_identical(
        tuple(cuops.topk(copy_to_device(x), k, axis, largest)), reference.topk(x, k, axis, largest)
    )


def case_topk_of_short_rows(copy_to_device, override_tuning):
    check_topk(copy_to_device, (40, 64), "float32", 8)


def case_topk_of_summarized_rows(copy_to_device, override_tuning):
    check_topk(copy_to_device, (1, 70001), "float32", 50, largest=False)


def case_topk_of_summarized_columns(copy_to_device, override_tuning):
    check_topk(copy_to_device, (1500, 3), BFLOAT16, 2, axis=0)


def case_topk_with_k_above_block_capacity(copy_to_device, override_tuning):
    check_topk(copy_to_device, (17000,), "float32", 4100)


def check_segments(copy_to_device, lengths, k):
    offsets = np.cumsum([0, *lengths])
    x = make_sample(offsets[-1], "float32", specials=True)
    assert_identical(
        tuple(
            cuops.segment_topk(
                copy_to_device(x), k, cuops.Segments.from_offsets(copy_to_device(offsets))
            )
        ),
        reference.segment_topk(x, k, reference.group_by_offsets(offsets)),
    )


def case_segment_topk(copy_to_device, override_tuning):
    check_segments(copy_to_device, [3, 0, 100, 600, 5000, *[2] * 200], 8)


def case_segment_topk_with_k_above_block_capacity(copy_to_device, override_tuning):
    check_segments(copy_to_device, [100, 0, 35000], 4100)
