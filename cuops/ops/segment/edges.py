"""Reductions of gathered and weighted rows, which are never materialized, and their gradients.

Each row of the segments is an edge, from the row `sources[r]` of x to the segment `targets[r]`.
The gradients of every order are partial derivatives of one trilinear form,

    the sum over edges r and columns c of mask[r, c] * x[sources[r], c] * w[r, c] * g[targets[r], c]

in which w repeats over the trailing axes, and the mask is constant.
"""

from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from cuops.core.arrays import get_array_module
from cuops.core.dim import is_provably_different
from cuops.core.dispatch import apply
from cuops.core.dtypes import DType, get_dtype, widen_dtype
from cuops.core.planning import plan_fill
from cuops.core.primitive import BackwardContext, Primitive
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Plan, Shape, Spec
from cuops.ops.elementwise.arithmetic import divide_by_count, subtract
from cuops.ops.fill import make_iota
from cuops.ops.segment.descriptor import sort_ids
from cuops.ops.segment.operators import Statistic
from cuops.ops.segment.primitives import expand_segments
from cuops.ops.segment.statistics import compute_statistic, divide_by_nonzero_count
from cuops.ops.shape import reshape


class Factor(StrEnum):
    """A factor of the form, named as its field of `EdgeOperands`."""

    X = "x"
    WEIGHTS = "weights"
    GRAD = "grad"


class EdgeOperands(NamedTuple):
    """The operands of `EDGE_CONTRACT`, or their specs or layouts. An absent factor is 1."""

    x: Any = None  # one row per source
    weights: Any = None  # one row per edge, with the leading axes of a row of x
    grad: Any = None  # one row per target
    # The mask keeps an element if the product of these two, rounded to their dtype, ties with its
    # target's extremum and, with skipna, is not NaN. Without `mask_x` it keeps all.
    mask_x: Any = None
    mask_weights: Any = None
    extrema: Any = None
    sources: Any = None  # int32 or int64; one out of range reads zeros. None means `arange`.
    targets: Any = None  # int64; -1 for an edge of no segment
    offsets: Any = None  # the edges grouped by target
    order: Any = None
    source_offsets: Any = None  # the edges grouped by source, if that is known
    source_order: Any = None

    def get_row_operand(self) -> Any:
        """An operand with the dtype and the trailing axes of x."""
        return next(x for x in (self.x, self.grad, self.mask_x) if x is not None)


def require_matching_weights(weights_shape: Shape, rows_shape: Shape) -> None:
    if not 0 < len(weights_shape) <= len(rows_shape) or any(
        map(is_provably_different, weights_shape, rows_shape)
    ):
        raise ValueError(
            f"weights of shape {tuple(weights_shape)} must have the leading axes of the rows, "
            f"whose shape is {tuple(rows_shape)}"
        )


def _contract_edges(
    operands: EdgeOperands, factor: Factor, weight_rank: int, skipna: bool
) -> Array:
    """The derivative of the form with respect to `factor`."""
    dtype = get_dtype(operands.get_row_operand())
    if factor is Factor.X and operands.source_offsets is None:
        source_count = operands.x.shape[0]
        if operands.sources is None:
            offsets, order = make_iota((source_count + 1,), operands.x), None
        else:
            offsets, order = sort_ids(operands.sources, source_count)
        operands = operands._replace(source_offsets=offsets, source_order=order)
    operands = operands._replace(**{factor.value: None})
    return apply(EDGE_CONTRACT, tuple(operands), (factor, weight_rank, skipna, dtype))[0]


def _infer_contract(*args: Any) -> tuple[Spec]:
    *specs, factor, weight_rank, _, dtype = args
    operands = EdgeOperands(*specs)
    row_shape = operands.get_row_operand().shape[1:]
    if factor is Factor.WEIGHTS:
        return (Spec((operands.targets.shape[0], *row_shape[: weight_rank - 1]), dtype),)
    offsets = operands.source_offsets if factor is Factor.X else operands.offsets
    return (Spec((offsets.shape[0] - 1, *row_shape), dtype),)


def _plan_empty_contract(*args: Any) -> Plan | None:
    def make_zeros(*arrays: Array) -> tuple[Array]:
        xp = get_array_module(EdgeOperands(*arrays).get_row_operand())
        return (xp.zeros(*_infer_contract(*args)[0]),)

    operands = EdgeOperands(*args[:-4])
    is_empty = 0 in (*operands.targets.shape, *operands.get_row_operand().shape[1:])
    return make_zeros if is_empty else None


def _contract_vjp(
    context: BackwardContext, factor: Factor, weight_rank: int, skipna: bool, _: DType
) -> list[Array]:
    operands = EdgeOperands(*context.operands)._replace(**{factor.value: context.grads[0]})
    return [
        _contract_edges(operands, other, weight_rank, skipna) if is_needed else None
        for other, is_needed in zip(Factor, context.needs_grad, strict=False)
    ]


def _infer_gather_reduce(
    x: Spec, weights: Any, sources: Any, offsets: Spec, *args: Any
) -> tuple[Spec]:
    if weights is not None:
        require_matching_weights(weights.shape, ((sources or x).shape[0], *x.shape[1:]))
    return (Spec((offsets.shape[0] - 1, *x.shape[1:]), args[3].dtype),)


def _plan_empty_gather_reduce(
    x: Spec, weights: Any, sources: Any, offsets: Spec, *_: Any
) -> Plan | None:
    def fill_result(array: Array, *others: Any) -> tuple[Array, ...]:
        return plan_fill((offsets.shape[0] - 1, *x.shape[1:]), others[-1])(array)

    return None if (sources or x).shape[0] else fill_result


def _gather_reduce_vjp(context: BackwardContext, reduction: Reduction, skipna: bool) -> list[Array]:
    x, weights, sources, offsets, order, source_offsets, source_order, _ = context.operands
    (grad,), edge_count = context.grads, (x if sources is None else sources).shape[0]
    segment_numbers = make_iota((offsets.shape[0] - 1,), x, 1)  # a dropped edge expands to 0
    targets = subtract(expand_segments(segment_numbers, offsets, order, edge_count), 1)
    operands = EdgeOperands(
        sources=sources,
        targets=targets,
        offsets=offsets,
        order=order,
        source_offsets=source_offsets,
        source_order=source_order,
    )
    if skipna or reduction.is_extremum:
        extrema = context.results[0] if reduction.is_extremum else None
        operands = operands._replace(mask_x=x, mask_weights=weights, extrema=extrema)
        if reduction is not Reduction.SUM:
            params = (Factor.GRAD, 1, skipna, widen_dtype(get_dtype(x)))
            grad = divide_by_nonzero_count(grad, apply(EDGE_CONTRACT, tuple(operands), params)[0])
    elif reduction is Reduction.MEAN:
        counts = compute_statistic(targets, offsets, order, np.int64(1), Statistic.COUNT, False)
        grad = divide_by_count(grad, reshape(counts, (grad.shape[0], *[1] * (grad.ndim - 1))))
    operands = operands._replace(x=x, weights=weights, grad=grad)
    weight_rank = 1 if weights is None else weights.ndim
    return [
        _contract_edges(operands, factor, weight_rank, skipna) if is_needed else None
        for factor, is_needed in zip((Factor.X, Factor.WEIGHTS), context.needs_grad, strict=False)
    ]


# Operands: real x, then as in `EdgeOperands` weights of its dtype or None, sources, offsets, order,
# source_offsets and source_order, and last the value for empty segments. Only the gradient reads
# the grouping by source. Params: a `Reduction` other than a product, skipna.
SEGMENT_GATHER_REDUCE = Primitive(
    "segment_gather_reduce",
    _infer_gather_reduce,
    vjp=_gather_reduce_vjp,
    saved_operands=tuple(range(7)),
    saved_results=(0,),
    index_operands=tuple(range(2, 7)),
    empty_planner=_plan_empty_gather_reduce,
)
# The derivative of the form with respect to one factor, which is absent from the `EdgeOperands`.
# Params: that `Factor`, the rank of the weights, skipna, the result's dtype.
EDGE_CONTRACT = Primitive(
    "edge_contract",
    _infer_contract,
    vjp=_contract_vjp,
    saved_operands=tuple(range(12)),
    index_operands=tuple(range(6, 12)),
    empty_planner=_plan_empty_contract,
)
