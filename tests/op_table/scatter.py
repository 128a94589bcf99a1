"""Rows for `wrap_negative=False`, and for a scatter whose `src` needs no gradient."""

import numpy as np

import cuops
from tests import reference
from tests.op_table.basic import INDEX, SHAPE_3D, Op
from tests.support import assert_equal

NARROW_INDEX = INDEX.astype("int32")
MASKED_INDEX = np.where(INDEX < 0, SHAPE_3D[1], INDEX)
OPTIONS = {"mode": "drop", "wrap_negative": False}

OPS = [
    Op(
        "take_along_axis-no-wrap",
        lambda x: cuops.take_along_axis(x, NARROW_INDEX, 1, **OPTIONS),
        lambda x: reference.take_along_axis(x, MASKED_INDEX, 1),
        [(1, 7, 4)],
        lazy=False,
    ),
    Op(
        "scatter-amax-scalar-no-wrap",
        lambda x: cuops.scatter_reduce(x, 1, INDEX, True, "amax", **OPTIONS),
        lambda x: reference.scatter_reduce(x, 1, MASKED_INDEX, np.ones(INDEX.shape), "amax"),
        [SHAPE_3D],
        assert_equal,
    ),
]
