"""Seeded inputs for a case, generated on the device that will use them."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from benchmarks.cases import Case
from cuops.core.dtypes import as_dtype, get_unsigned_dtype
from cuops.core.spec import Array

ZIPF_EXPONENT = 1.3
# Each takes the array module and an array, and returns an equal array with other strides.
LAYOUTS: dict[str, Callable[[Any, Array], Array]] = {
    "transposed": lambda xp, x: xp.asfortranarray(x),
    "stepped": lambda xp, x: xp.stack([x, x], -1)[..., 0],
    "cropped": lambda xp, x: xp.concatenate([x, x[..., :3]], -1)[..., : x.shape[-1]],
}


class Inputs(NamedTuple):
    x: Array
    offsets: Array = None  # of segments
    ids: Array = None  # the same grouping as one int32 per row, which only baselines read
    index: Array = None  # of a gather or scatter, or the indices that a forward pass saved
    base: Array = None  # the input of a scatter, or the second operand of `maximum`
    grad: Array = None  # of the forward pass's result

    def map_arrays(self, convert: Callable[[Array], Array]) -> "Inputs":
        return Inputs(*(None if array is None else convert(array) for array in self))


def generate_inputs(case: Case, xp: ModuleType) -> Inputs:
    random = _Random(xp, case.number)
    x = _generate_values(case, random)
    if case.layout:
        x = LAYOUTS[case.layout](xp, x.view(get_unsigned_dtype(x.dtype))).view(x.dtype)
    match case.kind:
        case "backward":
            return Inputs(x, index=x.argmax(axis=1), grad=random.draw_normal(case.shape[:1]))
        case "maximum":
            return Inputs(x, base=_generate_values(case, random))
        case "gather":
            return Inputs(x, index=random.draw_integers(x.shape, x.shape[case.axis]))
        case "scatter":
            shape = (case.groups, *case.shape[1:])
            # The baselines' means give 0 to a target that gets no item.
            base = xp.zeros(shape) if case.variant == "mean" else random.draw_normal(shape)
            return Inputs(x, index=_generate_targets(case, random), base=base.astype(x.dtype))
    if case.groups:
        offsets = xp.asarray(_generate_offsets(case))
        ids = xp.searchsorted(offsets[1:], xp.arange(len(x)), side="right")
        return Inputs(x, offsets, ids.astype(np.int32))
    return Inputs(x)


def count_compulsory_bytes(case: Case, data: Inputs, results: tuple[Array, ...]) -> int:
    """The minimum memory traffic: each input once, and each result once."""
    read = data._replace(ids=None, x=None if case.kind == "backward" else data.x)
    return sum(array.nbytes for array in (*read, *results) if array is not None)


class _Random:
    def __init__(self, xp: ModuleType, seed: int) -> None:
        self.xp = xp
        self._source: Any = np.random.default_rng(seed) if xp is np else xp.random.RandomState(seed)

    def draw_normal(self, shape: tuple[int, ...], dtype: type = np.float32) -> Array:
        return self._source.standard_normal(shape, dtype)

    def draw_uniform(self, shape: tuple[int, ...]) -> Array:
        return self._source.random(shape) if self.xp is np else self._source.random_sample(shape)

    def draw_integers(self, shape: tuple[int, ...], stop: int) -> Array:
        return (self.draw_uniform(shape) * stop).astype(np.int64) % stop


def _generate_values(case: Case, random: _Random) -> Array:
    dtype = as_dtype(case.dtype)
    if case.values in ("uniform", "below 2^20"):
        bits = min(8 * dtype.itemsize, 62) if case.values == "uniform" else 20
        return random.draw_integers(case.shape, 2**bits).astype(dtype)
    x = random.draw_normal(case.shape, np.float64 if dtype == np.float64 else np.float32)
    x += 0  # removes -0.0, which the baselines' packed keys would put before 0.0
    return (random.xp.sort(x) if case.values == "ascending" else x).astype(dtype, copy=False)


def _generate_offsets(case: Case) -> np.ndarray:
    """No segment is empty, since the baselines disagree on what an empty one gives."""
    rng = np.random.default_rng(case.number)
    count = case.groups
    if case.distribution == "geometric":
        weights = rng.exponential(size=count)
    elif case.distribution == "power-law":
        weights = rng.permutation(1 / np.arange(1, count + 1))
    else:
        weights = np.ones(count)
    spare_rows = case.shape[0] - count
    if case.distribution == "one-giant":
        half = case.shape[0] // 2
        weights[count // 3] = (count - 1) * half / (spare_rows - half)
    cumulative = np.concatenate([[0], weights.cumsum()])
    return np.rint(cumulative / cumulative[-1] * spare_rows).astype(np.int64) + np.arange(count + 1)


def _generate_targets(case: Case, random: _Random) -> Array:
    if case.distribution == "uniform":
        return random.draw_integers(case.shape[:1], case.groups)
    ranks = np.random.default_rng(case.number).permutation(case.groups) + 1.0
    cumulative = (ranks**-ZIPF_EXPONENT).cumsum()
    bounds = random.xp.asarray(cumulative[:-1] / cumulative[-1])
    return random.xp.searchsorted(bounds, random.draw_uniform(case.shape[:1]))
