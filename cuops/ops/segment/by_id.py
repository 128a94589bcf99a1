"""Reductions over unsorted ids as a scatter, which needs no sort."""

from types import ModuleType
from typing import Any

import numpy as np

from cuops.core.dispatch import apply, requires_grad
from cuops.core.primitive import BackwardContext, Primitive
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Layout, Plan, Spec
from cuops.ops.cast import astype
from cuops.ops.fill import broadcast_scalar
from cuops.ops.gather import take_slices
from cuops.ops.scatter import scatter_reduce
from cuops.ops.segment.descriptor import sort_ids
from cuops.ops.segment.primitives import broadcast_per_row, compute_reduce_grad, plan_empty_reduce


def reduce_by_id(x: Array, ids: Array, fill: np.generic, count: Any, reduction: Reduction) -> Array:
    """`count` rows of the dtype of `fill`. A row whose id is `count` is dropped."""
    if reduction is not Reduction.SUM and requires_grad(x):  # a scatter's gradient does not sort
        return scatter_rows(x, ids, fill, count, reduction)
    return apply(SEGMENT_REDUCE_BY_ID, (x, ids, fill), (count, reduction))[0]


def scatter_rows(x: Array, ids: Array, fill: np.generic, count: Any, reduction: Reduction) -> Array:
    return scatter_reduce(
        broadcast_scalar(fill, (count, *x.shape[1:]), x),
        0,
        broadcast_per_row(ids, x.shape),
        astype(x, fill.dtype),
        reduction,
        include_self=False,
        mode="drop",
    )


def _plan_scatter_rows(
    xp: ModuleType, x: Layout, ids: Layout, fill: Layout, count: int, reduction: Reduction
) -> Plan:
    return lambda *arrays: (scatter_rows(arrays[0], arrays[1], arrays[2], count, reduction),)


def _plan_empty_reduce_by_id(x: Spec, ids: Spec, fill: Spec, count: int, _: Any) -> Plan | None:
    plan = plan_empty_reduce(False, x, Spec((count + 1,), ids.dtype))
    return None if plan is None else lambda x, _, fill: plan(x, None, None, fill)


def _reduce_by_id_vjp(
    context: BackwardContext, count: Any, reduction: Reduction
) -> tuple[Array, ...]:
    x, ids, fill = context.operands
    if reduction is Reduction.SUM:
        return (take_slices(context.grads[0], ids, 0, check=False),)
    operands = (x, *sort_ids(ids, count), fill)
    return compute_reduce_grad(context._replace(operands=operands), reduction)


# `scatter_rows` as one primitive, whose plan saves the dispatch of each of its steps.
SEGMENT_REDUCE_BY_ID = Primitive(
    "segment_reduce_by_id",
    lambda x, ids, fill, count, reduction: (Spec((count, *x.shape[1:]), fill.dtype),),
    generic_planner=_plan_scatter_rows,
    vjp=_reduce_by_id_vjp,
    saved_operands=(0, 1),
    saved_results=(0,),
    is_linear=lambda count, reduction: reduction.is_linear,
    index_operands=(1,),
    empty_planner=_plan_empty_reduce_by_id,
)
