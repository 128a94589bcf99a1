"""Checking the results of cuops and of the baselines before they are timed."""

from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.baselines.arrays import compute_reference
from benchmarks.cases import Case
from benchmarks.inputs import Inputs
from cuops.core.arrays import get_array_module
from cuops.core.dtypes import is_float
from cuops.core.spec import Array

TOLERANCE = 1e-3
# Baselines add float32 values one by one, and bfloat16 has eight significant bits.
LOW_PRECISION_TOLERANCE = 1e-2


class WrongResult(Exception):
    pass


def as_tuple(results: Any) -> tuple[Array, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)


class ExpectedResult:
    """The results of NumPy's or CuPy's own functions, with sums taken in float64."""

    def __init__(self, case: Case, data: Inputs) -> None:
        self._case = case
        self._xp = get_array_module(data.x)
        self._is_rounded = case.variant in ("sum", "mean")
        wide = data.map_arrays(self._widen_array)
        self._x = wide.x
        if case.kind == "topk":
            ranked = compute_reference(replace(case, kind="sort", variant="descending"), wide)
            self._results = tuple(array[..., : case.k].copy() for array in ranked)
        else:
            self._results = as_tuple(compute_reference(case, wide))

    def check_results(self, results: Any, *, is_baseline: bool = False) -> None:
        actual = [self._widen_array(self._xp.asarray(array)) for array in as_tuple(results)]
        expected = self._results
        if len(actual) != len(expected):
            raise WrongResult(f"{len(actual)} results instead of {len(expected)}")
        if is_baseline and self._case.kind == "topk":  # its order of ties is unspecified
            actual[1] = self._xp.take_along_axis(self._x, actual[1].astype(np.int64), -1)
            expected = (expected[0], expected[0])
        is_low_precision = is_baseline or self._case.dtype == "bfloat16"
        tolerance = LOW_PRECISION_TOLERANCE if is_low_precision else TOLERANCE
        for k, (array, reference) in enumerate(zip(actual, expected, strict=True)):
            if array.shape != reference.shape:
                raise WrongResult(f"result {k} has shape {array.shape}, not {reference.shape}")
            if self._is_rounded and reference.dtype.kind == "f":
                magnitude = (reference * reference).mean() ** 0.5
                agrees = abs(array - reference) <= tolerance * (abs(reference) + magnitude)
            else:
                agrees = array == reference
            if wrong_count := agrees.size - int(self._xp.count_nonzero(agrees)):
                raise WrongResult(f"result {k} is wrong in {wrong_count} of {agrees.size} elements")

    def _widen_array(self, array: Array) -> Array:
        if not is_float(array.dtype):
            return array
        array = array.astype(np.float32) if array.itemsize == 2 else array
        return array.astype(np.float64) if self._is_rounded else array
