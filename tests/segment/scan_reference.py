"""Sequential float64 and integer references for the scans and the log-softmax."""

import numpy as np

from tests.reference import get_identity, get_result_dtype
from tests.support import FLOATS

UFUNCS = {"sum": np.add, "prod": np.multiply, "amin": np.minimum, "amax": np.maximum}


@np.errstate(all="ignore")
def segment_scan(x, groups, reduce="sum", *, exclusive=False, skipna=False, axis=0):
    x = np.moveaxis(x, axis, 0)
    dtype = get_result_dtype(reduce, x.dtype)
    items = x.astype("float64" if dtype in FLOATS else dtype)
    identity = np.array(get_identity(reduce, dtype)).astype(items.dtype)
    if skipna:
        items[items != items] = identity
    result = np.full_like(items, identity)
    for rows in groups:
        running = UFUNCS[reduce].accumulate(items[rows], 0, items.dtype)
        result[rows[1:] if exclusive else rows] = running[:-1] if exclusive else running
    return np.moveaxis(result.astype(dtype), 0, axis)


@np.errstate(all="ignore")
def segment_log_softmax(x, groups, *, axis=0):
    x = np.moveaxis(x, axis, 0)
    result = np.zeros(x.shape)
    for rows in filter(len, groups):
        shifted = x[rows].astype("float64") - x[rows].astype("float64").max(0)
        result[rows] = shifted - np.log(np.exp(shifted).sum(0))
    return np.moveaxis(result.astype(get_result_dtype("mean", x.dtype)), 0, axis)


def solve_recurrence(terms, factors, groups, *, reverse=False):
    result = np.zeros(terms.shape)
    for rows in groups:
        state = np.zeros(terms.shape[1:])
        for row in rows[::-1] if reverse else rows:
            result[row] = state
            state = factors[row] * state + terms[row]
    return result.astype(terms.dtype)


def compute_scan_gradient(x, grad, groups, reduce, *, exclusive=False, skipna=False):
    """For 1-D `x`: each result's gradient by the rule of the dense reduction, in cubic time."""
    result = np.zeros(x.shape)
    for rows in groups:
        for index, row in enumerate(rows):
            sources = rows[: index + (not exclusive)]
            sources = sources[~np.isnan(x[sources])] if skipna else sources
            items = x[sources]
            if reduce == "sum" or not len(items):
                weights = 1
            elif reduce == "prod":
                weights = np.array([np.delete(items, k).prod() for k in range(len(items))])
            else:
                is_tied = (items == UFUNCS[reduce].reduce(items)) | np.isnan(items)
                weights = is_tied / is_tied.sum()
            result[sources] += grad[row] * weights
    return result.astype(x.dtype)
