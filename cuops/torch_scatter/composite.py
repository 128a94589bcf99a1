"""Statistics and normalizations over the groups of `scatter`."""

from cuops.core.types import ArrayT, Indices
from cuops.torch_scatter.operations import (
    compute_log_softmax,
    compute_logsumexp,
    compute_softmax,
    compute_std,
    resolve_dim_size,
)

__all__ = ["scatter_log_softmax", "scatter_logsumexp", "scatter_softmax", "scatter_std"]


def scatter_std(
    src: ArrayT,
    index: Indices,
    dim: int = -1,
    out: ArrayT | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> ArrayT:
    """The standard deviation of each group; 0 for one of fewer than two items.

    The divisor is the count, less 1 if `unbiased`, plus 1e-6. The sum of squared deviations is
    added into `out`, and the result is a new array computed from that total.
    """
    return compute_std(src, index, dim, out, resolve_dim_size(index, out, dim_size), unbiased)


def scatter_logsumexp(
    src: ArrayT,
    index: Indices,
    dim: int = -1,
    out: ArrayT | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> ArrayT:
    """`log(sum(exp(src - max)) + eps) + max` of each group, with `out` as one more item.

    NaN is skipped, a group that is empty or all -inf gives 0, and +inf gives the largest finite
    value. `src` must have a floating-point dtype.
    """
    return compute_logsumexp(src, index, dim, out, resolve_dim_size(index, out, dim_size), eps)


def scatter_softmax(
    src: ArrayT, index: Indices, dim: int = -1, dim_size: int | None = None
) -> ArrayT:
    """The softmax within each group. `src` must have a floating-point dtype."""
    return compute_softmax(src, index, dim, resolve_dim_size(index, None, dim_size))


def scatter_log_softmax(
    src: ArrayT, index: Indices, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> ArrayT:
    """`src - max - log(sum(exp(src - max)) + eps)` in each group, for a floating-point `src`."""
    return compute_log_softmax(src, index, dim, resolve_dim_size(index, None, dim_size), eps)
