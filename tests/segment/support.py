"""Segment layouts that the tests of the CUDA kernels share."""

import math
from typing import NamedTuple

import numpy as np

from cuops import Segments
from cuops.core.dtypes import is_float
from tests import reference
from tests.support import (
    make_sample,
    move_to_test_device,
)

SKEWS = ["short", "power law", "one long", "mostly empty"]


class Grouping(NamedTuple):
    offsets: np.ndarray
    order: np.ndarray | None
    row_count: int

    @property
    def groups(self):
        groups = reference.group_by_offsets(self.offsets)
        return groups if self.order is None else [self.order[group] for group in groups]

    @property
    def segment_count(self):
        return len(self.offsets) - 1


def make_grouping(lengths, *, indirect=False):
    """With `indirect`, the rows are shuffled, and a third of them belong to no segment."""
    offsets = np.cumsum([0, *lengths])
    kept_rows = int(offsets[-1])
    if not indirect:
        return Grouping(offsets, None, kept_rows)
    ids = np.repeat(np.arange(len(lengths) + 1), [*lengths, kept_rows // 2])
    order = np.argsort(np.random.default_rng(0).permutation(ids), kind="stable")
    return Grouping(offsets, order, len(ids))


def make_skewed_grouping(skew, row_count, *, indirect=False):
    rng = np.random.default_rng(row_count)
    if skew == "power law":
        lengths = np.minimum(1 + 8 * rng.pareto(1.2, row_count // 30 + 1), row_count).astype(int)
    elif skew == "mostly empty":
        lengths = np.zeros(row_count, int)
        lengths[rng.integers(0, row_count, row_count // 40 + 1)] = 40
    else:
        lengths = rng.geometric(0.1, row_count // (18 if skew == "one long" else 9) + 1) - 1
        lengths[len(lengths) // 2] += row_count // 2 if skew == "one long" else 1
    return make_grouping(lengths, indirect=indirect)


def make_groupings(row_shape, *, indirect):
    """Every skew over several partitions, and a few rows in one partition."""
    row_count = max(6000 // math.prod(row_shape), 400)
    return [
        *(make_skewed_grouping(skew, row_count, indirect=indirect) for skew in SKEWS),
        make_grouping([0, 2, 0, 1, 0], indirect=indirect),
    ]


def copy_operands(x, grouping, *others):
    return [move_to_test_device(a, "cuda") for a in (x, grouping.offsets, grouping.order, *others)]


def build_segments(grouping):
    if grouping.order is None:
        return Segments.from_offsets(grouping.offsets)
    ids = np.full(grouping.row_count, -1)
    for segment, rows in enumerate(grouping.groups):
        ids[rows] = segment
    return Segments.from_ids(ids, grouping.segment_count, mode="drop")


def make_sample_with_nans(shape, dtype="float32", seed=0):
    """A fifth of the values are NaN, and so is a run of rows that covers whole segments."""
    x = make_sample(shape, dtype, seed)
    if is_float(x.dtype):
        x[np.random.default_rng(seed + 1).random(shape) < 0.2] = np.nan
        x[len(x) // 4 : len(x) // 3] = np.nan
    return x
