"""The rows of the segmented scans and the log-softmax."""

from functools import partial

import cuops
from tests.op_table.basic import GROUPINGS, ROW_COUNT, Op
from tests.segment import scan_reference
from tests.support import FLOATS, REALS, assert_close, assert_equal


def make_row(name, grouping, shape, compare, dtypes=REALS, **options):
    build, groups = GROUPINGS[grouping]
    return Op(
        "-".join(filter(None, [name.replace("_", "-"), options.get("reduce"), grouping])),
        lambda x: getattr(cuops, name)(x, build(), **options),
        partial(getattr(scan_reference, name), groups=groups, **options),
        [shape],
        compare,
        dtypes,
        lazy=False,
    )


OPS = [
    make_row("segment_scan", "offsets", (ROW_COUNT,), assert_close, reduce="sum"),
    make_row("segment_scan", "ids", (ROW_COUNT,), assert_close, reduce="prod"),
    make_row("segment_scan", "offsets", (2, ROW_COUNT), assert_equal, reduce="amax", axis=-1),
    make_row("segment_log_softmax", "ids", (3, ROW_COUNT), assert_close, FLOATS, axis=1),
]
