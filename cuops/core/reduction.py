"""The reduction operators."""

import functools
import math
from enum import StrEnum
from typing import Any

import numpy as np

from cuops.core.dtypes import DType, bool_, is_float


class Reduction(StrEnum):
    SUM = "sum"
    PROD = "prod"
    MEAN = "mean"
    AMIN = "amin"
    AMAX = "amax"

    def __init__(self, name: str) -> None:
        self.is_extremum = name in ("amin", "amax")
        self.is_linear = name in ("sum", "mean")

    @classmethod
    def from_direction(cls, largest: bool) -> "Reduction":
        return cls.AMAX if largest else cls.AMIN

    @functools.cache
    def get_identity(self, dtype: DType) -> Any:
        """The result for no items, as a NumPy scalar of `dtype`."""
        if not self.is_extremum:
            return dtype.type({self.SUM: 0, self.PROD: 1, self.MEAN: math.nan}[self])
        is_min = self is Reduction.AMIN
        if is_float(dtype):
            return dtype.type(math.inf if is_min else -math.inf)
        if dtype == bool_:
            return np.bool_(is_min)
        return dtype.type(np.iinfo(dtype).max if is_min else np.iinfo(dtype).min)
