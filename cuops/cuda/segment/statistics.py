"""Planners of the segmented counts, variances, endpoints and reductions that skip NaN."""

from cuops.core.dtypes import DType, get_mean_dtype, get_unsigned_dtype, widen_dtype
from cuops.core.primitive import register_planner
from cuops.core.spec import Layout, Plan
from cuops.cuda.compiler import format_template
from cuops.cuda.segment.merge_path import choose_index_dtype
from cuops.cuda.segment.reduce import choose_reducer, plan_problem
from cuops.cuda.segment.tiling import Matrix, Problem
from cuops.ops.segment.operators import Statistic
from cuops.ops.segment.statistics import SEGMENT_SELECT, SEGMENT_STATISTIC

STATISTICS_HEADER = "segment/statistics.cuh"
_BOUNDARIES = {
    Statistic.COUNT: "ROW_COUNT",
    Statistic.FIRST: "FIRST_ROW",
    Statistic.LAST: "LAST_ROW",
}


@register_planner(SEGMENT_STATISTIC, "cuda")
def plan_segment_statistic(
    x: Layout,
    offsets: Layout,
    order: Layout | None,
    fill: Layout,
    statistic: Statistic,
    skipna: bool,
    correction: float = 0.0,
    *,
    with_indices: bool = False,
) -> Plan:
    reads_rows = skipna or statistic.is_dispersion
    if reads_rows:
        reducer, state_bytes = choose_skipping_reducer(x, statistic, skipna, with_indices)
        op = format_template("ReduceOperator", x.dtype, reducer)
    else:
        op = format_template("BoundaryOperator", x.dtype, _BOUNDARIES[statistic])
        state_bytes = x.dtype.itemsize
    problem = Problem(
        op,
        state_bytes,
        x.shape[0],
        offsets.size - 1,
        bool(order),
        [Matrix.from_layout(x)],
        row_input_count=int(reads_rows),
        header=STATISTICS_HEADER,
        correction=correction,
    )
    return plan_problem(problem, x.shape[1:], fill.dtype, with_indices=with_indices)


@register_planner(SEGMENT_SELECT, "cuda")
def plan_segment_select(
    x: Layout,
    offsets: Layout,
    order: Layout | None,
    fill: Layout,
    statistic: Statistic,
    skipna: bool,
) -> Plan:
    return plan_segment_statistic(x, offsets, order, fill, statistic, skipna, with_indices=True)


def choose_skipping_reducer(
    x: Layout, statistic: Statistic, skipna: bool, with_indices: bool = False
) -> tuple[str, int]:
    """The C++ `Skipping` reducer for the rows of `x`, and the size of its state."""
    item = widen_dtype(get_mean_dtype(x.dtype))
    count = get_unsigned_dtype(choose_index_dtype(x.shape[0]))
    word_bytes = max(item.itemsize, count.itemsize)
    arguments: tuple[DType | bool | str, ...]
    if statistic.is_dispersion:
        name, arguments = "Dispersion", (item, count, skipna, statistic is Statistic.STD)
        state_bytes = 2 * item.itemsize + word_bytes
    elif statistic.is_endpoint:
        name, arguments = "EndpointNumber", (item, statistic is Statistic.LAST, count)
        state_bytes = count.itemsize
    elif with_indices:
        name, arguments = "NanSkippingExtremum", (item, statistic is Statistic.AMAX, count)
        state_bytes = 2 * word_bytes
    elif statistic.reduction:
        name, arguments = "SkipNan", (choose_reducer(statistic.reduction, item)[0], count)
        state_bytes = 2 * word_bytes
    else:
        name, arguments = "CountNumbers", (item, count)
        state_bytes = count.itemsize
    return format_template("Skipping", format_template(name, *arguments)), state_bytes
