"""Reference statistics, one column of one group at a time, in float64 or Python integers."""

import math
import statistics

import numpy as np

from cuops.core.dtypes import is_float

STATISTICS = ["sum", "prod", "mean", "amin", "amax", "count", "var", "std", "first", "last"]


def get_default_empty_value(name, dtype):
    is_inexact = is_float(dtype)
    if name in ("mean", "var", "std"):
        return (dtype if is_inexact else np.dtype("float64")).type(math.nan)
    if name in ("sum", "prod"):
        wide = dtype if is_inexact or dtype == np.uint64 else np.dtype("int64")
        return wide.type(name == "prod")
    if name in ("first", "last"):
        return dtype.type(math.nan if is_inexact else 0)
    if name == "count":
        return np.int64(0)
    if is_inexact or dtype.kind == "b":
        limits = (-math.inf, math.inf) if is_inexact else (False, True)
    else:
        limits = np.iinfo(dtype).min, np.iinfo(dtype).max
    return dtype.type(limits[name == "amin"])


def reduce_column(column, name, correction):
    if name == "count":
        return len(column)
    if name in ("first", "last"):
        return column[0 if name == "first" else -1]
    if name in ("mean", "var", "std") or is_float(column.dtype):
        column = column.astype("float64")
    if name not in ("var", "std"):
        return getattr(np, name)(column)
    if len(column) <= correction or not np.isfinite(column).all():
        return math.nan
    mean = statistics.fmean(column)
    variance = math.fsum((column - mean) ** 2) / (len(column) - correction)
    return variance if name == "var" else math.sqrt(variance)


@np.errstate(all="ignore")
def reduce_groups(x, groups, name, *, skipna=False, correction=0, empty=None):
    fill = get_default_empty_value(name, x.dtype)
    result = np.full((len(groups), *x.shape[1:]), fill if empty is None else empty, fill.dtype)
    for segment, *column_index in np.ndindex(result.shape):
        column = x[(np.asarray(groups[segment], int), *column_index)]
        column = column[column == column] if skipna else column
        if len(column):
            result[segment, *column_index] = reduce_column(column, name, correction)
    return result


@np.errstate(all="ignore")
def compute_nan_arg_reduce(x, groups, largest):
    """Each group's first extremum that is not NaN, and its row."""
    fill = get_default_empty_value("amax" if largest else "amin", x.dtype)
    values = np.full((len(groups), *x.shape[1:]), fill)
    indices = np.full(values.shape, -1, "int64")
    for segment, *column_index in np.ndindex(values.shape):
        column = x[:, *column_index]
        if rows := [row for row in groups[segment] if column[row] == column[row]]:
            row = (max if largest else min)(rows, key=lambda row: float(column[row]))
            values[segment, *column_index], indices[segment, *column_index] = column[row], row
    return values, indices
