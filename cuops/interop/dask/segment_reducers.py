"""Segment reductions as three steps on concrete arrays, so that they can span chunks.

`reduce_chunk` gives a partial result for each segment: a tuple of fields with one row per segment.
`merge` reduces rows of partial results by segment, and `finalize` turns them into results.
The rows that `merge` gets are in the order of their chunks, and each stands for at least one row.
"""

import math
from dataclasses import dataclass

import numpy as np

from cuops.core import dtypes
from cuops.core.reduction import Reduction
from cuops.core.spec import Array
from cuops.interop.dask.tree import Partial
from cuops.ops.cast import astype
from cuops.ops.elementwise.arithmetic import compare, divide_by_count, sqrt, where
from cuops.ops.elementwise.min_max import maximum
from cuops.ops.gather import gather
from cuops.ops.segment.descriptor import Segments
from cuops.ops.segment.reduce import (
    segment_expand,
    segment_max_with_index,
    segment_min_with_index,
    segment_reduce,
)


@dataclass(frozen=True)
class SegmentReducer:
    reduce: str
    fill: np.generic  # the result for an empty segment
    skipna: bool
    correction: float = 0
    deterministic: bool = False

    def get_fills(self) -> tuple[np.generic, ...]:
        """The value of each result for an empty segment."""
        return (self.fill,)

    def reduce_chunk(self, x: Array, segments: Segments, first_row: int) -> Partial:
        raise NotImplementedError

    def merge(self, fields: Partial, segments: Segments) -> Partial:
        raise NotImplementedError

    def finalize(self, fields: Partial) -> tuple[Array, ...]:
        raise NotImplementedError

    def _reduce_rows(self, x: Array, segments: Segments, reduce: str, empty: int | None) -> Array:
        return segment_reduce(
            x, segments, reduce, empty=empty, skipna=self.skipna, deterministic=self.deterministic
        )


class CountReducer(SegmentReducer):
    """The field is the count."""

    def reduce_chunk(self, x: Array, segments: Segments, first_row: int) -> Partial:
        return (self._reduce_rows(x, segments, "count", 0),)

    def merge(self, fields: Partial, segments: Segments) -> Partial:
        return (_sum_partials(fields[0], segments),)

    def finalize(self, fields: Partial) -> tuple[Array, ...]:
        return (where(fields[0] > 0, fields[0], self.fill),)


class ArithmeticReducer(SegmentReducer):
    """The fields are the sum or product and, for a mean or with `skipna`, the count."""

    def reduce_chunk(self, x: Array, segments: Segments, first_row: int) -> Partial:
        is_mean = self.reduce == Reduction.MEAN
        may_overflow = is_mean and dtypes.is_integer(x.dtype) and x.dtype.itemsize == 8
        x = astype(x, dtypes.float64 if may_overflow else dtypes.widen_dtype(x.dtype))
        values = self._reduce_rows(x, segments, self._get_operator(), None)
        if is_mean or self.skipna:
            return values, self._reduce_rows(x, segments, "count", 0)
        return (values,)

    def merge(self, fields: Partial, segments: Segments) -> Partial:
        values, *counts = fields
        merged = segment_reduce(values, segments, self._get_operator(), deterministic=True)
        return merged, *[_sum_partials(count, segments) for count in counts]

    def finalize(self, fields: Partial) -> tuple[Array, ...]:
        values, *counts = fields
        if self.reduce == Reduction.MEAN:
            values = astype(values, dtypes.get_mean_dtype(values.dtype))
            values = divide_by_count(values, maximum(counts[0], 1))
        values = astype(values, self.fill.dtype)
        return (where(counts[0] > 0, values, self.fill) if counts else values,)

    def _get_operator(self) -> Reduction:
        return Reduction.PROD if self.reduce == Reduction.PROD else Reduction.SUM


class VarianceReducer(SegmentReducer):
    """The fields are the count, and the float64 mean and sum of squared deviations from it."""

    def reduce_chunk(self, x: Array, segments: Segments, first_row: int) -> Partial:
        x = astype(x, dtypes.float64)
        counts = self._reduce_rows(x, segments, "count", 0)
        means = self._reduce_rows(x, segments, Reduction.MEAN, 0)
        return counts, means, self._reduce_rows(x, segments, "var", 0) * counts

    def merge(self, fields: Partial, segments: Segments) -> Partial:
        counts, means, squares = fields
        merged_counts = _sum_partials(counts, segments)
        merged_means = _sum_partials(counts * means, segments) / maximum(merged_counts, 1)
        # Every term is a square about the merged mean, so none cancels another.
        deviations = where(counts > 0, means - segment_expand(merged_means, segments), 0)
        squares = squares + counts * deviations * deviations
        return merged_counts, merged_means, _sum_partials(squares, segments)

    def finalize(self, fields: Partial) -> tuple[Array, ...]:
        counts, _, squares = fields
        divisors = astype(counts, dtypes.float64) - self.correction
        variances = squares / where(divisors > 0, divisors, math.nan)
        values = astype(sqrt(variances) if self.reduce == "std" else variances, self.fill.dtype)
        return (where(counts > 0, values, self.fill),)


class SelectionReducer(SegmentReducer):
    """The field is the selected element. With `skipna`, NaN marks a column that has none."""

    def reduce_chunk(self, x: Array, segments: Segments, first_row: int) -> Partial:
        return SelectionReducer.merge(self, (x,), segments)

    def merge(self, fields: Partial, segments: Segments) -> Partial:
        empty = math.nan if self.skipna else None
        return (segment_reduce(fields[0], segments, self.reduce, empty=empty, skipna=self.skipna),)

    def finalize(self, fields: Partial) -> tuple[Array, ...]:
        values, *others = fields
        if self.skipna:
            values = where(compare("equal", values, values), values, self.fill)
        return values, *others


class ArgReducer(SelectionReducer):
    """The fields are the extremum, as for `SelectionReducer`, and its row or -1."""

    def get_fills(self) -> tuple[np.generic, ...]:
        return self.fill, np.int64(-1)

    def reduce_chunk(self, x: Array, segments: Segments, first_row: int) -> Partial:
        values, rows = self._find_extrema(x, segments)
        return values, where(rows < 0, -1, rows + first_row)

    def merge(self, fields: Partial, segments: Segments) -> Partial:
        values, selected = self._find_extrema(fields[0], segments)
        return values, where(selected < 0, -1, gather(fields[1], selected, 0))

    def _find_extrema(self, x: Array, segments: Segments) -> tuple[Array, Array]:
        find = segment_max_with_index if self.reduce == Reduction.AMAX else segment_min_with_index
        return find(x, segments, empty=math.nan if self.skipna else None, skipna=self.skipna)


REDUCERS: dict[str, type[SegmentReducer]] = {
    "count": CountReducer,
    **dict.fromkeys([Reduction.SUM, Reduction.PROD, Reduction.MEAN], ArithmeticReducer),
    **dict.fromkeys(["var", "std"], VarianceReducer),
    **dict.fromkeys([Reduction.AMIN, Reduction.AMAX, "first", "last"], SelectionReducer),
}


def _sum_partials(field: Array, segments: Segments) -> Array:
    return segment_reduce(field, segments, Reduction.SUM, deterministic=True)
