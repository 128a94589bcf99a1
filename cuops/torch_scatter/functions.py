"""The `scatter_*`, `segment_*_coo`, `segment_*_csr` and `gather_*` functions."""

from typing import Any

from cuops.core.types import ArrayT, Indices
from cuops.torch_scatter.operations import (
    compute_item_count,
    gather_by_index,
    gather_by_indptr,
    reduce_by_index,
    reduce_by_indptr,
    resolve_dim_size,
)

_SEGMENT_REDUCTIONS = ("sum", "add", "mean", "min", "max")
_SCATTER_REDUCTIONS = (*_SEGMENT_REDUCTIONS, "mul")


def scatter(
    src: ArrayT,
    index: Indices,
    dim: int = -1,
    out: ArrayT | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> ArrayT:
    """Reduce the items of `src` that share an index.

    Args:
        src: The items.
        index: The group of each item, in any order. A 1-D `index` lies along `dim`; any other is
            aligned with the leading axes of `src`. Both broadcast over the remaining axes.
        dim: The axis to reduce.
        out: An array to reduce into. Its size along `dim` overrides `dim_size`.
        dim_size: The number of groups; by default the largest index plus 1.
        reduce: "sum" (or "add"), "mul", "mean", "min" or "max".

    Returns:
        `out`, or a new array with the dtype of `src` and `dim_size` groups along `dim`. An empty
        group is 0, or 1 for "mul".

    Raises:
        IndexOutOfRange: An index is outside `0..dim_size-1`.
        ValueError: `reduce` is unknown, or `index` or `out` does not match `src`.

    Example:
        >>> scatter(np.array([4, 5, 6]), np.array([2, 0, 2]), reduce="max")
        array([5, 0, 6])
    """
    _require_reduction(reduce, _SCATTER_REDUCTIONS)
    return _get_values(_reduce_groups(src, index, dim, out, dim_size, reduce), reduce)


def scatter_sum(
    src: ArrayT,
    index: Indices,
    dim: int = -1,
    out: ArrayT | None = None,
    dim_size: int | None = None,
) -> ArrayT:
    """The sum of each group. See `scatter`."""
    return _reduce_groups(src, index, dim, out, dim_size, "sum")


def scatter_add(
    src: ArrayT,
    index: Indices,
    dim: int = -1,
    out: ArrayT | None = None,
    dim_size: int | None = None,
) -> ArrayT:
    """An alias of `scatter_sum`."""
    return _reduce_groups(src, index, dim, out, dim_size, "sum")


def scatter_mul(
    src: ArrayT,
    index: Indices,
    dim: int = -1,
    out: ArrayT | None = None,
    dim_size: int | None = None,
) -> ArrayT:
    """The product of each group; 1 for an empty one. See `scatter`."""
    return _reduce_groups(src, index, dim, out, dim_size, "mul")


def scatter_mean(
    src: ArrayT,
    index: Indices,
    dim: int = -1,
    out: ArrayT | None = None,
    dim_size: int | None = None,
) -> ArrayT:
    """The mean of each group, rounded down for integers. See `scatter`."""
    return _reduce_groups(src, index, dim, out, dim_size, "mean")


def scatter_min(
    src: ArrayT,
    index: Indices,
    dim: int = -1,
    out: ArrayT | None = None,
    dim_size: int | None = None,
) -> tuple[ArrayT, ArrayT]:
    """The minimum of each group and its first index; NaN is skipped. See `scatter`."""
    return _reduce_groups(src, index, dim, out, dim_size, "min")


def scatter_max(
    src: ArrayT,
    index: Indices,
    dim: int = -1,
    out: ArrayT | None = None,
    dim_size: int | None = None,
) -> tuple[ArrayT, ArrayT]:
    """The maximum of each group and its first index; NaN is skipped. See `scatter`."""
    return _reduce_groups(src, index, dim, out, dim_size, "max")


def segment_coo(
    src: ArrayT,
    index: Indices,
    out: ArrayT | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> ArrayT:
    """`scatter` along axis `index.ndim - 1`. `reduce` cannot be "mul"."""
    _require_reduction(reduce, _SEGMENT_REDUCTIONS)
    return _get_values(_reduce_groups(src, index, None, out, dim_size, reduce), reduce)


def segment_sum_coo(
    src: ArrayT, index: Indices, out: ArrayT | None = None, dim_size: int | None = None
) -> ArrayT:
    """The sum of each group. See `segment_coo`."""
    return _reduce_groups(src, index, None, out, dim_size, "sum")


def segment_add_coo(
    src: ArrayT, index: Indices, out: ArrayT | None = None, dim_size: int | None = None
) -> ArrayT:
    """An alias of `segment_sum_coo`."""
    return _reduce_groups(src, index, None, out, dim_size, "sum")


def segment_mean_coo(
    src: ArrayT, index: Indices, out: ArrayT | None = None, dim_size: int | None = None
) -> ArrayT:
    """The mean of each group, rounded toward zero for integers. See `segment_coo`."""
    return _reduce_groups(src, index, None, out, dim_size, "mean")


def segment_min_coo(
    src: ArrayT, index: Indices, out: ArrayT | None = None, dim_size: int | None = None
) -> tuple[ArrayT, ArrayT]:
    """The minimum of each group and its first index; NaN is skipped. See `segment_coo`."""
    return _reduce_groups(src, index, None, out, dim_size, "min")


def segment_max_coo(
    src: ArrayT, index: Indices, out: ArrayT | None = None, dim_size: int | None = None
) -> tuple[ArrayT, ArrayT]:
    """The maximum of each group and its first index; NaN is skipped. See `segment_coo`."""
    return _reduce_groups(src, index, None, out, dim_size, "max")


def gather_coo(src: ArrayT, index: Indices, out: ArrayT | None = None) -> ArrayT:
    """The elements of `src` at `index`, along axis `index.ndim - 1`. It overwrites `out`."""
    return gather_by_index(src, index, out)


def segment_csr(
    src: ArrayT, indptr: Indices, out: ArrayT | None = None, reduce: str = "sum"
) -> ArrayT:
    """Reduce ranges of adjacent items along axis `indptr.ndim - 1`.

    Args:
        src: The items.
        indptr: Group `g` is the items from `indptr[..., g]` up to `indptr[..., g + 1]`. Items
            outside the first and last offset are ignored. The leading axes broadcast.
        out: An array to overwrite with the result.
        reduce: "sum" (or "add"), "mean", "min" or "max".

    Returns:
        `out`, or a new array with the dtype of `src`. An empty group is 0.

    Raises:
        ValueError: `indptr` decreases or is out of range, `reduce` is unknown, or `indptr` or `out`
            does not match `src`.

    Example:
        >>> segment_csr(np.array([4, 5, 6]), np.array([0, 2, 2, 3]))
        array([9, 0, 6])
    """
    _require_reduction(reduce, _SEGMENT_REDUCTIONS)
    return _get_values(reduce_by_indptr(src, indptr, out, reduce), reduce)


def segment_sum_csr(src: ArrayT, indptr: Indices, out: ArrayT | None = None) -> ArrayT:
    """The sum of each group. See `segment_csr`."""
    return reduce_by_indptr(src, indptr, out, "sum")


def segment_add_csr(src: ArrayT, indptr: Indices, out: ArrayT | None = None) -> ArrayT:
    """An alias of `segment_sum_csr`."""
    return reduce_by_indptr(src, indptr, out, "sum")


def segment_mean_csr(src: ArrayT, indptr: Indices, out: ArrayT | None = None) -> ArrayT:
    """The mean of each group, rounded toward zero for integers. See `segment_csr`."""
    return reduce_by_indptr(src, indptr, out, "mean")


def segment_min_csr(
    src: ArrayT, indptr: Indices, out: ArrayT | None = None
) -> tuple[ArrayT, ArrayT]:
    """The minimum of each group and its first index; NaN is skipped. See `segment_csr`."""
    return reduce_by_indptr(src, indptr, out, "min")


def segment_max_csr(
    src: ArrayT, indptr: Indices, out: ArrayT | None = None
) -> tuple[ArrayT, ArrayT]:
    """The maximum of each group and its first index; NaN is skipped. See `segment_csr`."""
    return reduce_by_indptr(src, indptr, out, "max")


def gather_csr(src: ArrayT, indptr: Indices, out: ArrayT | None = None) -> ArrayT:
    """Repeat each element of `src` over its range of `indptr`, along axis `indptr.ndim - 1`.

    Without `out`, the result's size is the last element of `indptr`. An item outside every range
    is 0, or keeps its value in `out`.
    """
    item_count = int(compute_item_count(indptr)) if out is None else None
    return gather_by_indptr(src, indptr, out, item_count)


def _reduce_groups(
    src: Any, index: Any, dim: int | None, out: Any, dim_size: int | None, reduce: str
) -> Any:
    return reduce_by_index(src, index, dim, out, resolve_dim_size(index, out, dim_size), reduce)


def _require_reduction(reduce: str, choices: tuple[str, ...]) -> None:
    if reduce not in choices:
        raise ValueError(f"reduce is {reduce!r}, but must be one of {choices}")


def _get_values(result: Any, reduce: str) -> Any:
    return result[0] if reduce in ("min", "max") else result
