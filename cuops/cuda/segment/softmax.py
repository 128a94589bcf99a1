"""Planners of the segmented softmax, log-softmax and logsumexp."""

import math

from cuops.core.dtypes import widen_dtype
from cuops.core.primitive import register_planner
from cuops.core.spec import Layout, Plan
from cuops.cuda.compiler import format_template
from cuops.cuda.segment.reduce import plan_map, plan_reduction
from cuops.ops.segment.softmax import (
    SEGMENT_LOG_SOFTMAX,
    SEGMENT_LOG_SOFTMAX_GRAD,
    SEGMENT_LOGSUMEXP,
    SEGMENT_SOFTMAX,
    SEGMENT_SOFTMAX_GRAD,
)


@register_planner(SEGMENT_SOFTMAX, "cuda")
def plan_segment_softmax(
    x: Layout, offsets: Layout, order: Layout | None, scale: Layout | None
) -> Plan:
    op = format_template("Softmax", x.dtype, scale is not None)
    scales = [scale] if scale else []
    return plan_map(op, 2 * widen_dtype(x.dtype).itemsize, x.shape[0], offsets, order, [x], scales)


@register_planner(SEGMENT_SOFTMAX_GRAD, "cuda")
def plan_segment_softmax_grad(
    y: Layout, offsets: Layout, order: Layout | None, grad: Layout
) -> Plan:
    op = format_template("SoftmaxGrad", y.dtype)
    return plan_map(op, widen_dtype(y.dtype).itemsize, y.shape[0], offsets, order, [y, grad])


@register_planner(SEGMENT_LOG_SOFTMAX, "cuda")
def plan_segment_log_softmax(x: Layout, offsets: Layout, order: Layout | None) -> Plan:
    op = format_template("LogSoftmax", x.dtype)
    return plan_map(op, 2 * widen_dtype(x.dtype).itemsize, x.shape[0], offsets, order, [x])


@register_planner(SEGMENT_LOG_SOFTMAX_GRAD, "cuda")
def plan_segment_log_softmax_grad(
    y: Layout, offsets: Layout, order: Layout | None, grad: Layout
) -> Plan:
    op = format_template("LogSoftmaxGrad", y.dtype)
    return plan_map(op, widen_dtype(y.dtype).itemsize, y.shape[0], offsets, order, [y, grad])


@register_planner(SEGMENT_LOGSUMEXP, "cuda")
def plan_segment_logsumexp(x: Layout, offsets: Layout, order: Layout | None) -> Plan:
    item = widen_dtype(x.dtype)
    fill = x.dtype.type(-math.inf)
    reducer = format_template("LogSumExp", item)
    run = plan_reduction(reducer, 2 * item.itemsize, x, offsets, order, x.dtype)
    return lambda *arrays: run(*arrays, fill)
