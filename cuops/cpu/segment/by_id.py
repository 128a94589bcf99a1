"""Statistics of a vector with unsorted ids by `ufunc.at`, which is faster than sorting the ids."""

from collections.abc import Iterator

import numpy as np

from cuops.core.primitive import register_planner
from cuops.core.spec import Array, Layout, Plan
from cuops.cpu import tuning
from cuops.cpu.segment.statistics import find_nans, finish_variances
from cuops.cpu.threads import ignore_float_errors
from cuops.ops.segment.operators import Statistic
from cuops.ops.segment.reduce import SEGMENT_STATISTIC_BY_ID


@register_planner(SEGMENT_STATISTIC_BY_ID, "cpu")
def plan_statistic_by_id(
    x: Layout,
    ids: Layout,
    fill: Layout,
    segment_count: int,
    statistic: Statistic,
    skipna: bool,
    correction: float,
) -> Plan:
    size = segment_count + 1  # the last entry collects the dropped rows

    def iterate_chunks(x: Array, ids: Array, drops_nans: bool) -> Iterator[tuple[Array, Array]]:
        """Intp ids and float64 values, the types for which `ufunc.at` has a fast loop."""
        for start in range(0, len(x), tuning.BY_ID_CHUNK_ELEMENTS):
            chunk = slice(start, start + tuning.BY_ID_CHUNK_ELEMENTS)
            targets, items = ids[chunk].astype(np.intp), np.require(x[chunk], np.float64, "A")
            if drops_nans and (is_nan := find_nans(items)) is not None:
                targets[is_nan.nonzero()] = segment_count
            yield targets, items

    def compute_extrema(x: Array, ids: Array) -> tuple[Array, Array]:
        ufunc = np.fmax if statistic is Statistic.AMAX else np.fmin
        extrema = np.full(size, np.nan)
        for targets, items in iterate_chunks(x, ids, False):
            ufunc.at(extrema, targets, items)
        return extrema, np.isnan(extrema)

    def compute_moments(x: Array, ids: Array) -> tuple[Array, Array]:
        counts, sums = np.zeros(size, np.int64), np.zeros(size)
        for targets, items in iterate_chunks(x, ids, skipna):
            np.add.at(counts, targets, 1)
            if statistic is not Statistic.COUNT:
                np.add.at(sums, targets, items)
        if statistic.is_dispersion:
            return compute_dispersions(x, ids, sums / counts, counts), counts == 0
        if statistic is Statistic.MEAN:
            sums /= counts
        return counts if statistic is Statistic.COUNT else sums, counts == 0

    def compute_dispersions(x: Array, ids: Array, means: Array, counts: Array) -> Array:
        residuals, squares = np.zeros(size), np.zeros(size)
        for targets, items in iterate_chunks(x, ids, skipna):
            deviations = items - means.take(targets, mode="wrap")
            np.add.at(residuals, targets, deviations)
            np.add.at(squares, targets, np.square(deviations, deviations))
        variances = finish_variances(squares, residuals, counts, correction)
        return np.sqrt(variances) if statistic is Statistic.STD else variances

    is_extremum = statistic in (Statistic.AMIN, Statistic.AMAX)

    @ignore_float_errors
    def run(x: Array, ids: Array, fill: np.generic) -> tuple[Array]:
        values, is_empty = (compute_extrema if is_extremum else compute_moments)(x, ids)
        result = values[:-1].astype(fill.dtype)
        result[is_empty[:-1]] = fill
        return (result,)

    return run
