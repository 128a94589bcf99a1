"""The product of the other factors in each item's group, and its derivatives of any order.

Let F be the sum of the groups' products. `multiply_other_factors(groups, x, v1, ..., vm)` is the
gradient of F's derivative along v1 to vm; for m = 0, the product of the other factors. F's
derivatives are symmetric, so the gradient of this primitive is the same primitive again.
"""

import functools
from types import ModuleType
from typing import Any

import numpy as np

from cuops.core.dispatch import apply
from cuops.core.dtypes import float64, int64
from cuops.core.primitive import ALL_OPERANDS, BackwardContext, Primitive
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Layout, Plan
from cuops.ops.segment.scan import scan_exclusive, solve_recurrence
from cuops.ops.sort.axis import sort_axis


def multiply_other_factors(groups: Array, *values: Array) -> Array:
    return apply(OTHER_FACTORS_PRODUCT, (groups, *values))[0]


def _plan_other_factors(xp: ModuleType, groups: Layout, x: Layout, *directions: Layout) -> Plan:
    # An item is x + t1 v1 + ... + tm vm with each t * t = 0. The coefficients of a product of items
    # are indexed by the bit set of the t's that they multiply.
    set_count = 1 << len(directions)

    def scan_products(
        values: list[Array], offsets: Array, order: Array, reverse: bool
    ) -> list[Array]:
        """The coefficients of the product of the earlier items, or with `reverse` the later."""
        factors, *slopes = values
        coefficients = [scan_exclusive(factors, offsets, order, Reduction.PROD, reverse)]
        for bits in range(1, set_count):
            terms = sum(
                v * coefficients[bits ^ 1 << k] for k, v in enumerate(slopes) if bits >> k & 1
            )
            coefficients.append(solve_recurrence(terms, offsets, order, factors, reverse))
        return coefficients

    @np.errstate(all="ignore")
    def compute_products(group_of_row: Array, *operands: Array) -> tuple[Array]:
        ids, order = sort_axis(group_of_row, 0)
        # One segment per row, empty except for each group's last, needs no count of the groups.
        offsets = xp.full(len(ids) + 1, len(ids), int64)
        offsets[:-1] = xp.searchsorted(ids, ids)
        values = [operand.astype(float64) for operand in operands]
        earlier, later = (
            scan_products(values, offsets, order, reverse) for reverse in (False, True)
        )
        others = functools.reduce(xp.add, map(xp.multiply, earlier, reversed(later)))
        is_dropped = (group_of_row == 0).reshape(-1, *[1] * (x.ndim - 1))
        return (xp.where(is_dropped, 0, others).astype(x.dtype, order="C"),)

    return compute_products


def _other_factors_vjp(context: BackwardContext) -> list[Any]:
    groups, x, *directions = context.operands
    subsets = [directions] + [directions[:k] + directions[k + 1 :] for k in range(len(directions))]
    return [None] + [
        multiply_other_factors(groups, x, *others, context.grads[0]) if is_needed else None
        for others, is_needed in zip(subsets, context.needs_grad[1:], strict=True)
    ]


# `groups` numbers each row's group from 1. Rows of group 0 belong to none, and get 0.
OTHER_FACTORS_PRODUCT = Primitive(
    "other_factors_product",
    lambda groups, x, *_: (x,),
    vjp=_other_factors_vjp,
    saved_operands=ALL_OPERANDS,
    generic_planner=_plan_other_factors,
)
