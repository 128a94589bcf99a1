"""Reference implementations of the ops, written from their definitions without cuops."""

import itertools
import math

import numpy as np

from tests.support import FLOATS


def to_exact(x):
    """Floats as float64, where NumPy compares them correctly; other dtypes as they are."""
    with np.errstate(invalid="ignore"):
        return x.astype("float64") if x.dtype in FLOATS else x


def get_identity(reduce, dtype):
    if reduce not in ("amin", "amax"):
        return {"sum": 0, "prod": 1, "mean": np.nan}[reduce]
    if dtype.kind in "iu":
        return np.iinfo(dtype).max if reduce == "amin" else np.iinfo(dtype).min
    return reduce == "amin" if dtype.kind == "b" else np.inf if reduce == "amin" else -np.inf


def get_result_dtype(reduce, dtype):
    if reduce in ("amin", "amax") or dtype.kind not in "biu":
        return dtype
    return np.dtype("float64" if reduce == "mean" else "uint64" if dtype == "uint64" else "int64")


@np.errstate(all="ignore")
def reduce(x, reduction, axis=None, keepdim=False):
    dtype = get_result_dtype(reduction, x.dtype)
    if reduction in ("amin", "amax"):
        wide = to_exact(x)
        extremum = getattr(np, reduction)(
            wide, axis, keepdims=keepdim, initial=get_identity(reduction, x.dtype)
        )
        return np.asarray(extremum).astype(dtype)
    wide = x.astype({"c": "complex128", "i": "int64", "u": "uint64"}.get(dtype.kind, "float64"))
    reduced = (np.prod if reduction == "prod" else np.sum)(wide, axis, keepdims=keepdim)
    if reduction == "mean":
        reduced = reduced / np.sum(np.ones(x.shape), axis, keepdims=keepdim)
    return np.asarray(reduced).astype(dtype)


def arg_reduce(x, largest, axis=None, keepdim=False):
    # NumPy's argmin and argmax take the first NaN, and otherwise the first extremum.
    index = (np.argmax if largest else np.argmin)(to_exact(x), axis, keepdims=True)
    values = x.ravel()[index.ravel()] if axis is None else np.take_along_axis(x, index, axis)
    shape = index.shape if keepdim else np.squeeze(index, axis).shape
    return values.reshape(shape), np.asarray(index, "int64").reshape(shape)


def sort(x, axis=-1, descending=False):
    if descending:  # the stable sort of the reversed row, reversed again
        reversed_index = np.argsort(np.flip(to_exact(x), axis), axis, kind="stable")
        index = x.shape[axis] - 1 - np.flip(reversed_index, axis)
    else:
        index = np.argsort(to_exact(x), axis, kind="stable")
    return np.take_along_axis(x, index, axis), index.astype("int64")


def topk(x, k, axis=-1, largest=True):
    return tuple(np.take(result, np.arange(k), axis) for result in sort(x, axis, largest))


def select_extremum(x, y, largest):
    with np.errstate(invalid="ignore"):
        return np.asarray((np.maximum if largest else np.minimum)(to_exact(x), to_exact(y))).astype(
            x.dtype
        )


def find_ties(x, extremum):
    x, extremum = to_exact(x), to_exact(extremum)
    return (x == extremum) | ((x != x) & (extremum != extremum))


def get_flat_targets(shape, dim, index):
    """Each item's index in a flattened array of `shape`, or -1 if its index is out of range."""
    n = shape[dim]
    valid = (index >= -n) & (index < n)
    coordinates = list(np.indices(index.shape))
    coordinates[dim] = np.where(valid, index, 0).astype("int64") % max(n, 1)
    strides = [math.prod(shape[k + 1 :]) for k in range(len(shape))]
    return np.where(valid, sum(c * s for c, s in zip(coordinates, strides, strict=True)), -1)


def take_along_axis(x, index, axis):
    shape = [index.shape[axis] if k == axis % x.ndim else n for k, n in enumerate(x.shape)]
    index = np.broadcast_to(index, np.broadcast_shapes(tuple(shape), index.shape))
    shape = [x.shape[axis] if k == axis % x.ndim else n for k, n in enumerate(index.shape)]
    padded = np.append(np.broadcast_to(x, shape).ravel(), np.zeros(1, x.dtype))
    return padded[get_flat_targets(shape, axis, index)]


def scatter_reduce(x, dim, index, src, reduction, include_self=True):
    result = x.copy().ravel()
    items = src[tuple(map(slice, index.shape))].astype(x.dtype).ravel()
    for target, rows in _group_rows_by_id(get_flat_targets(x.shape, dim, index).ravel()).items():
        group = np.append(result[target], items[rows]) if include_self else items[rows]
        if reduction == "mean" and x.dtype.kind in "biu":
            value = reduce(group, "sum") // len(group)
        else:
            value = reduce(group, reduction)
        result[target] = np.asarray(value).astype(x.dtype)
    return result.reshape(x.shape)


def group_by_offsets(offsets):
    """The rows of each segment, the form in which the functions below take segments."""
    return [np.arange(start, stop) for start, stop in itertools.pairwise(np.asarray(offsets))]


def group_by_ids(ids, count):
    rows_by_id = _group_rows_by_id(np.asarray(ids))
    return [rows_by_id.get(segment, np.arange(0)) for segment in range(count)]


def segment_reduce(x, groups, reduction, empty=None):
    dtype = get_result_dtype(reduction, x.dtype)
    result = _allocate_result(
        x, groups, get_identity(reduction, dtype) if empty is None else empty, dtype
    )
    for segment, rows in _iterate_nonempty_segments(groups):
        result[segment] = reduce(x[rows], reduction, 0)
    return result


def segment_arg_reduce(x, groups, largest, empty=None):
    fill = get_identity("amax" if largest else "amin", x.dtype) if empty is None else empty
    values, indices = (
        _allocate_result(x, groups, fill, x.dtype),
        _allocate_result(x, groups, -1, "int64"),
    )
    for segment, rows in _iterate_nonempty_segments(groups):
        values[segment], local_index = arg_reduce(x[rows], largest, 0)
        indices[segment] = rows[local_index]
    return values, indices


def segment_expand(values, groups, num_rows):
    result = np.zeros((num_rows, *values.shape[1:]), values.dtype)
    for segment, rows in _iterate_nonempty_segments(groups):
        result[rows] = values[segment]
    return result


@np.errstate(all="ignore")
def segment_logsumexp(x, groups):
    result = _allocate_result(x, groups, -np.inf, "float64")
    for segment, rows in _iterate_nonempty_segments(groups):
        result[segment] = np.logaddexp.reduce(x[rows].astype("float64"), 0)
    return result.astype(get_result_dtype("mean", x.dtype))


@np.errstate(all="ignore")
def segment_softmax(x, groups):
    result = np.zeros(x.shape)
    for _, rows in _iterate_nonempty_segments(groups):
        wide = x[rows].astype("float64")
        weights = np.exp(wide - wide.max(0))
        result[rows] = weights / weights.sum(0)
    return result.astype(get_result_dtype("mean", x.dtype))


def segment_sort(x, groups, descending=False):
    index = np.concatenate([np.arange(0), *(g[sort(x[g], 0, descending)[1]] for g in groups)])
    return x[index], index


def segment_topk(x, k, groups, largest=True):
    values = np.full(
        (len(groups), k), get_identity("amax" if largest else "amin", x.dtype), x.dtype
    )
    indices = np.full((len(groups), k), -1)
    for segment, rows in _iterate_nonempty_segments(groups):
        selected = rows[sort(x[rows], 0, largest)[1][:k]]
        values[segment, : len(selected)], indices[segment, : len(selected)] = x[selected], selected
    return values, indices


def _group_rows_by_id(ids):
    order = np.argsort(ids, kind="stable")
    keys, starts = np.unique(ids[order], return_index=True)
    groups = np.split(order, starts[1:])
    return {key: rows for key, rows in zip(keys.tolist(), groups, strict=False) if key >= 0}


def _iterate_nonempty_segments(groups):
    return ((segment, rows) for segment, rows in enumerate(groups) if len(rows))


def _allocate_result(x, groups, value, dtype):
    return np.full((len(groups), *x.shape[1:]), value, dtype)
