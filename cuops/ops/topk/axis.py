"""Top-k along an axis."""

from typing import SupportsIndex

from cuops.core.dim import is_provably_greater
from cuops.core.dispatch import apply, validate_operand
from cuops.core.dtypes import int64
from cuops.core.primitive import BackwardContext, Primitive
from cuops.core.spec import Array, Spec, replace_extent
from cuops.core.types import ArrayT
from cuops.ops.arguments import accept_aliases, as_axis, as_extent, require_real
from cuops.ops.gather import scatter_unique
from cuops.ops.outputs import ValuesIndices
from cuops.ops.shape import reshape, squeeze


@accept_aliases("input", "dim")
def topk(
    x: ArrayT, k: SupportsIndex, axis: int = -1, largest: bool = True, sorted: bool = True
) -> ValuesIndices[ArrayT]:
    """The first `k` values of the stable sort along an axis, and their indices.

    Args:
        x: A real array.
        k: The number of values, from 0 to the extent of `axis`.
        axis: The axis to select along.
        largest: Whether the sort is descending, with NaN first. The lower index wins a tie.
        sorted: Ignored: the results are always in order.

    Returns:
        `values` and int64 `indices`, with `k` as the extent of `axis`.

    Raises:
        ValueError: `k` or `axis` is out of range.

    Example:
        >>> cuops.topk(np.array([1, 7, 3, 7]), 3)
        ValuesIndices(values=array([7, 7, 3]), indices=array([1, 3, 2]))
    """
    x = validate_operand(x, "x")
    params = (k if type(k) is int else as_extent(k, "k"), as_axis(axis, x.ndim), bool(largest))
    if x.ndim:
        return ValuesIndices(*apply(TOPK, (x,), params))
    return ValuesIndices(*map(squeeze, apply(TOPK, (reshape(x, (1,)),), params)))


def _infer_topk(x: Spec, k: int, axis: int, largest: bool) -> tuple[Spec, Spec]:
    require_real(x, "topk")
    if is_provably_greater(0, k) or is_provably_greater(k, x.shape[axis]):
        raise ValueError(f"topk: k is {k}, but must be from 0 to {x.shape[axis]}, the axis's size")
    shape = replace_extent(x.shape, axis, k)
    return Spec(shape, x.dtype), Spec(shape, int64)


def _topk_vjp(context: BackwardContext, k: int, axis: int, largest: bool) -> tuple[Array]:
    extent = context.operands[0].shape[axis]
    return (scatter_unique(context.grads[0], context.results[1], axis, extent),)


TOPK = Primitive("topk", _infer_topk, vjp=_topk_vjp, saved_results=(1,))
