"""References for the segment ops that treat each column of an N-D operand separately."""

import numpy as np

from tests import reference


def _map_columns(function, x, axis):
    """Apply `function` to each 1-D slice along `axis`; its results' axes replace that axis."""
    return tuple(
        np.apply_along_axis(lambda column, index=index: function(column)[index], axis, x)
        for index in range(2)
    )


def sort_columns(x, groups, axis, descending=False):
    return _map_columns(lambda column: reference.segment_sort(column, groups, descending), x, axis)


def select_topk(x, k, groups, axis, largest=True):
    return _map_columns(lambda column: reference.segment_topk(column, k, groups, largest), x, axis)


def compute_quantiles(x, groups, q, axis, skipna=False):
    """`np.quantile` in float64, with a leading axis for the sequence `q`."""

    def compute_column(column):
        segments = [column[rows] for rows in groups]
        segments = [segment[~np.isnan(segment)] if skipna else segment for segment in segments]
        return np.array(
            [np.quantile(segment if len(segment) else [np.nan], q) for segment in segments]
        )

    result = np.apply_along_axis(compute_column, axis, x.astype("float64"))
    return np.moveaxis(result, axis + 1, 0).astype("float64" if x.dtype.kind in "biu" else x.dtype)
