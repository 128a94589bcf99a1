"""Reducing items into the targets that their indices name."""

from cuops.ops.scatter.primitives import (
    DETERMINISTIC_SCATTER,
    SCATTER,
    SCATTER_EXTREMUM_GRAD,
    compute_item_counts,
    count_items,
    is_order_dependent,
    scatter,
)
from cuops.ops.scatter.reduce import scatter_reduce

__all__ = [
    "DETERMINISTIC_SCATTER",
    "SCATTER",
    "SCATTER_EXTREMUM_GRAD",
    "compute_item_counts",
    "count_items",
    "is_order_dependent",
    "scatter",
    "scatter_reduce",
]
