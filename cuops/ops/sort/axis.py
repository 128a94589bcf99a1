"""Stable sort along an axis."""

from cuops.core.dispatch import apply, requires_grad, validate_operand
from cuops.core.dtypes import int64
from cuops.core.primitive import BackwardContext, Primitive
from cuops.core.spec import Array, Spec
from cuops.core.types import ArrayT
from cuops.ops.arguments import accept_aliases, as_axis, require_real
from cuops.ops.gather import scatter_unique
from cuops.ops.shape import reshape


@accept_aliases(refuse=("input", "dim"), twin="cuops.compat.sort")
def sort(x: ArrayT, axis: int = -1, descending: bool = False, stable: bool = False) -> ArrayT:
    """The values of `x` in order along an axis, with NaN as the largest.

    Args:
        x: A real array.
        axis: The axis to sort.
        descending: Whether the largest value comes first.
        stable: Ignored: equal values always keep their order, also when `descending`.

    Returns:
        An array like `x`. `compat.sort` also gives the indices.

    Raises:
        ValueError: `axis` is out of range.

    Example:
        >>> cuops.sort(np.array([2.0, np.nan, -1.0]))
        array([-1.,  2., nan])
    """
    x = validate_operand(x, "x")
    # Only a gradient needs the indices.
    return sort_axis(x, axis, descending=descending, with_indices=requires_grad(x))[0]


@accept_aliases("input", "dim")
def argsort(x: ArrayT, axis: int = -1, descending: bool = False, stable: bool = False) -> ArrayT:
    """The indices that put `x` in the order of `sort`.

    Args:
        x: A real array.
        axis: The axis to sort.
        descending: Whether the largest value comes first.
        stable: Ignored: equal values always keep their order, also when `descending`.

    Returns:
        An int64 array with the shape of `x`.

    Raises:
        ValueError: `axis` is out of range.

    Example:
        >>> cuops.argsort(np.array([4, 0, 4, 9]), descending=True)
        array([3, 0, 2, 1])
    """
    return sort_axis(x, axis, descending=descending, with_values=False)[0]


def sort_axis(
    x: Array,
    axis: int,
    *,
    descending: bool = False,
    with_values: bool = True,
    with_indices: bool = True,
) -> tuple[Array, ...]:
    x = validate_operand(x, "x")
    params = (as_axis(axis, x.ndim), bool(descending), with_values, with_indices)
    if x.ndim:
        return apply(SORT, (x,), params)
    return tuple(reshape(result, ()) for result in apply(SORT, (reshape(x, (1,)),), params))


def _infer_sort(
    x: Spec, axis: int, descending: bool, with_values: bool, with_indices: bool
) -> tuple[Spec, ...]:
    require_real(x, "sort")
    indices = (Spec(x.shape, int64),) if with_indices else ()
    return (x, *indices) if with_values else indices


def _sort_vjp(context: BackwardContext, axis: int, *_: bool) -> tuple[Array]:
    grad, indices = context.grads[0], context.results[1]
    return (scatter_unique(grad, indices, axis, grad.shape[axis], is_permutation=True),)


# The results are (values, indices), less the one that is not requested.
SORT = Primitive("sort", _infer_sort, vjp=_sort_vjp, saved_results=(1,))
