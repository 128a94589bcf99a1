"""Rows for the segment statistics, `skipna`, `axis` and the fused gather."""

from functools import partial

import numpy as np

import cuops
from tests.op_table.basic import GROUPINGS, ROW_COUNT, Op
from tests.segment.exact import compute_nan_arg_reduce, reduce_groups
from tests.support import FLOATS, assert_close, assert_identical

SOURCES = np.random.default_rng(4).integers(0, 6, ROW_COUNT)


def reduce_last_axis(x, grouping, name, **options):
    return cuops.segment_reduce(x, GROUPINGS[grouping][0](), name, axis=-1, empty=0, **options)


def compute_expected(x, grouping, name, **options):
    return reduce_groups(x.T, GROUPINGS[grouping][1], name, empty=0, **options).T


def reduce_messages(x, weights):
    return cuops.segment_reduce(x, GROUPINGS["ids"][0](), "sum", index=SOURCES, weights=weights)


def compute_expected_messages(x, weights):
    rows = x[SOURCES].astype("float64") * weights[..., None].astype("float64")
    return reduce_groups(rows, GROUPINGS["ids"][1], "sum").astype(x.dtype)


OPS = [
    *(
        Op(
            f"segment_reduce-{name}-last-axis",
            partial(reduce_last_axis, grouping=grouping, name=name, **options),
            partial(compute_expected, grouping=grouping, name=name, **options),
            [(3, ROW_COUNT)],
            compare,
        )
        for name, grouping, options, compare in [
            ("std", "ids", {}, assert_close),
            ("last", "offsets", {"skipna": True}, assert_identical),
        ]
    ),
    Op(
        "segment_max_with_index-skipna",
        lambda x: cuops.segment_max_with_index(x, GROUPINGS["offsets"][0](), skipna=True),
        lambda x: compute_nan_arg_reduce(x, GROUPINGS["offsets"][1], True),
        [(ROW_COUNT, 3)],
        dtypes=FLOATS,
    ),
    Op(
        "segment_reduce-index-weights",
        reduce_messages,
        compute_expected_messages,
        [(6, 2, 4), (ROW_COUNT, 2)],
        assert_close,
        FLOATS,
    ),
]
