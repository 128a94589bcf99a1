"""The choice of a scatter's accumulator types, for `scatter/atomic_reducers.cuh`."""

from typing import NamedTuple

import numpy as np

from cuops.core.dtypes import DType, float32, float64, int32, int64, is_float, widen_dtype
from cuops.core.reduction import Reduction
from cuops.cuda.compiler import format_template
from cuops.cuda.tuning import scatter as tuning

uint8 = np.dtype("u1")


class AccumulatorConfig(NamedTuple):
    reduction: Reduction
    include_self: bool
    item_dtype: DType  # the dtype of x, or one that gives the same bits
    state_dtype: DType  # in registers
    shared_dtype: DType
    global_dtype: DType
    # Each target's item count for a mean; uint8 for a flag that it had items; or None.
    count_dtype: DType | None = None
    flush_interval: int = 0  # 0 without a `WideSumTable`

    @property
    def template_arguments(self) -> tuple[DType, str, DType | str]:
        """The kernels' `T`, `Reducer` and `Count`."""
        count = "NoCount" if self.count_dtype is None else self.count_dtype
        return self.item_dtype, self.reducer, count

    @property
    def reducer(self) -> str:
        if self.reduction.is_extremum:
            largest = self.reduction is Reduction.AMAX
            return format_template("AtomicExtremum", self.state_dtype, largest, self.global_dtype)
        if self.reduction is Reduction.PROD:
            return format_template("AtomicProduct", self.state_dtype)
        return format_template("AtomicSum", self.state_dtype, self.shared_dtype, self.global_dtype)


def choose_config(
    dtype: DType, reduction: Reduction, length: int, *, include_self: bool
) -> AccumulatorConfig:
    """The narrowest types for slices of `length` items, disregarding float32 rounding error."""
    if dtype.kind == "b":  # a mean rounds down, so like a product it is a logical AND
        dtype = uint8
        reduction = Reduction.from_direction(reduction in (Reduction.SUM, Reduction.AMAX))
    if is_float(dtype):
        state = widen_dtype(dtype)
    elif reduction.is_extremum:
        state = dtype if dtype.itemsize >= 4 else int32
    elif reduction is Reduction.MEAN:
        state = int32 if (length + 1) << 8 * dtype.itemsize <= 2**31 else int64
    else:  # in wrapping arithmetic, the low bits depend on neither the sign nor the high bits
        dtype = np.dtype(f"i{dtype.itemsize}")
        state = int64 if dtype.itemsize == 8 else int32
    count_dtype: DType | None = None if include_self else uint8
    if reduction is Reduction.MEAN:
        count_dtype = np.dtype("u4" if length < 2**31 else "u8")
    return AccumulatorConfig(reduction, include_self, dtype, state, state, state, count_dtype)


def refine_config(
    config: AccumulatorConfig, length: int, extent: int, *, is_vectorizable: bool
) -> AccumulatorConfig:
    """Adapt `config` to `length` items on `extent` targets, and limit float32 rounding error.

    With many items per target, wide accumulators cost little, unless they rule out vector atomics.
    Otherwise extrema and integer sums accumulate in the result's dtype, and long float32 sums are
    flushed.
    """
    has_many_items = length >= extent * tuning.MIN_WIDE_ITEMS_PER_TARGET
    has_few_items = length < extent * tuning.MAX_NARROW_ITEMS_PER_TARGET
    if config.reduction is Reduction.SUM and not is_float(config.item_dtype) and has_few_items:
        return config._replace(global_dtype=config.item_dtype)
    if config.reduction.is_extremum:
        is_narrow = not has_many_items if is_vectorizable else has_few_items
        return config._replace(global_dtype=config.item_dtype) if is_narrow else config
    if config.state_dtype != float32 or config.reduction is Reduction.PROD:
        return config
    is_half = config.item_dtype != float32
    if has_many_items and not (is_half or is_vectorizable):
        return config._replace(state_dtype=float64, shared_dtype=float64, global_dtype=float64)
    error_ratio = tuning.MAX_HALF_ERROR_RATIO if is_half else 1
    if length <= tuning.MAX_UNFLUSHED_ITEMS * error_ratio:
        return config
    return config._replace(
        shared_dtype=float32 if is_half else float64,
        flush_interval=tuning.TARGET_FLUSH_INTERVAL_ITEMS * error_ratio,
    )
