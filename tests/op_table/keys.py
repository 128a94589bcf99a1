"""Rows for partial offsets, keys, quantiles, and the sort and top-k of N-D segments."""

import numpy as np

import cuops
from cuops import Segments
from tests import reference
from tests.op_table.basic import GROUPINGS, ROW_COUNT, Op
from tests.sort import column_reference
from tests.support import assert_close

BUILD_IDS, ID_GROUPS = GROUPINGS["ids"]
PARTIAL_GROUPS = reference.group_by_ids(np.repeat([-1, 0, 2, -1], [3, 5, 12, 3]), 3)
QUANTILES = [0.3, 0.5, 1]
KEY_SEGMENTS = Segments.from_keys(np.arange(ROW_COUNT) % 4)


def _build_partial_segments():
    return Segments.from_offsets([3, 8, 6, 20], mode="drop", num_rows=ROW_COUNT)


OPS = [
    Op(
        "segment-sort-columns-partial",
        lambda x: cuops.segment_sort(x, _build_partial_segments(), axis=1),
        lambda x: column_reference.sort_columns(x, PARTIAL_GROUPS, 1),
        [(2, ROW_COUNT, 3)],
        lazy=False,
    ),
    Op(
        "segment-topk-columns-ids",
        lambda x: cuops.segment_topk(x, 3, BUILD_IDS(), axis=-1),
        lambda x: column_reference.select_topk(x, 3, ID_GROUPS, 1),
        [(2, ROW_COUNT)],
        lazy=False,
    ),
    Op(
        "segment-quantile-keys",
        lambda x: cuops.segment_quantile(x, KEY_SEGMENTS, QUANTILES),
        lambda x: column_reference.compute_quantiles(
            x, reference.group_by_ids(np.arange(ROW_COUNT) % 4, 4), QUANTILES, 0
        ),
        [(ROW_COUNT, 3)],
        assert_close,
        lazy=False,
    ),
]
