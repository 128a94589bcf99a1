"""Statistics of NumPy vectors with unsorted ids, which need no sort."""

import numpy as np
import pytest

import cuops
from cuops.cpu import tuning
from cuops.ops.segment.descriptor import needs_sort

REFERENCES = {"count": len, "sum": np.sum, "mean": np.mean, "min": np.min, "max": np.max}
REFERENCES |= {"var": np.var, "std": np.std}
CALLS = [(name, True) for name in REFERENCES] + [("count", False), ("var", False)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("reduce", "skipna"), CALLS)
def test_statistics_match_numpy(monkeypatch, reduce, skipna, dtype):
    monkeypatch.setattr(tuning, "BY_ID_CHUNK_ELEMENTS", 64)
    rng = np.random.default_rng(0)
    ids, x = rng.integers(-1, 9, 500), (1e4 + rng.standard_normal(1000)).astype(dtype)[::-2]
    x[(ids == 3) | ((ids < 3) & (rng.random(500) < 0.3))] = np.nan
    segments = cuops.Segments.from_ids(ids, 10, mode="drop")
    actual = cuops.segment_reduce(x, segments, reduce, skipna=skipna, empty=-7)
    groups = [x[(ids == k) & ~(np.isnan(x) & skipna)].astype(float) for k in range(10)]
    expected = [REFERENCES[reduce](group) if len(group) else -7 for group in groups]
    assert needs_sort(segments)
    assert actual.dtype == ("int64" if reduce == "count" else dtype)
    np.testing.assert_allclose(actual, expected, rtol=8 * np.finfo(dtype).eps)
