"""`min`, `max` and `sort` with PyTorch's signatures and results."""

from collections.abc import Sequence
from typing import Any

from cuops.core.dispatch import is_operand, validate_operand
from cuops.core.spec import Array
from cuops.core.types import ArrayT
from cuops.ops.arguments import accept_aliases, as_int
from cuops.ops.elementwise.min_max import maximum, minimum
from cuops.ops.outputs import ValuesIndices, store_output_pair
from cuops.ops.reduce.arg_reduce import arg_reduce
from cuops.ops.reduce.values import amax, amin
from cuops.ops.sort.axis import sort_axis

__all__ = ["max", "min", "sort"]


class _Absent:
    def __repr__(self) -> str:
        return "..."


_ABSENT: Any = _Absent()


@accept_aliases(refuse=("x", "axis"), twin="cuops.min")
def min(
    input: ArrayT,
    dim_or_other: int | ArrayT = _ABSENT,
    keepdim: bool = _ABSENT,
    *,
    dim: int = _ABSENT,
    other: ArrayT = _ABSENT,
    out: ArrayT | Sequence[ArrayT] | None = None,
) -> Any:
    """`torch.min`, in its three forms.

    Args:
        input: A real array.
        dim_or_other: `dim` if it is an int, and otherwise `other`.
        keepdim: Whether `dim` stays, with extent 1.
        dim: The axis to reduce.
        other: An array to compare with.
        out: The target of the result, or a pair of targets with `dim`.

    Returns:
        With `dim`, the results of `min_with_index`. With `other`, that of `minimum`. With neither,
        the smallest value, whose ties share the gradient.

    Raises:
        TypeError: The arguments mix two forms.
        ValueError: `dim` is out of range, or a reduced axis is empty.

    Example:
        >>> cuops.compat.min(np.array([[3, 1], [0, 5]]), 1)
        ValuesIndices(values=array([1, 0]), indices=array([1, 0]))
    """
    return _dispatch_form(input, dim_or_other, keepdim, dim, other, out, largest=False)


@accept_aliases(refuse=("x", "axis"), twin="cuops.max")
def max(
    input: ArrayT,
    dim_or_other: int | ArrayT = _ABSENT,
    keepdim: bool = _ABSENT,
    *,
    dim: int = _ABSENT,
    other: ArrayT = _ABSENT,
    out: ArrayT | Sequence[ArrayT] | None = None,
) -> Any:
    """`torch.max`, in its three forms.

    Args:
        input: A real array.
        dim_or_other: `dim` if it is an int, and otherwise `other`.
        keepdim: Whether `dim` stays, with extent 1.
        dim: The axis to reduce.
        other: An array to compare with.
        out: The target of the result, or a pair of targets with `dim`.

    Returns:
        With `dim`, the results of `max_with_index`. With `other`, that of `maximum`. With neither,
        the largest value, whose ties share the gradient.

    Raises:
        TypeError: The arguments mix two forms.
        ValueError: `dim` is out of range, or a reduced axis is empty.

    Example:
        >>> cuops.compat.max(np.array([[3, 1], [0, 5]]), 1)
        ValuesIndices(values=array([3, 5]), indices=array([0, 1]))
    """
    return _dispatch_form(input, dim_or_other, keepdim, dim, other, out, largest=True)


@accept_aliases(refuse=("x", "axis"), twin="cuops.sort")
def sort(
    input: ArrayT,
    dim: int = -1,
    descending: bool = False,
    stable: bool = False,
    out: Sequence[ArrayT] | None = None,
) -> ValuesIndices[ArrayT]:
    """`torch.sort`: the results of `cuops.sort` and `cuops.argsort`, from one sort.

    Args:
        input: A real array.
        dim: The axis to sort.
        descending: Whether the largest value comes first.
        stable: Ignored: the sort is always stable.
        out: Two arrays to write the results into, or two `Tensor`s to rebind to them.

    Returns:
        `values` and int64 `indices`.

    Raises:
        ValueError: `dim` is out of range, or the targets share memory.

    Example:
        >>> cuops.compat.sort(np.array([3, 1, 2]))
        ValuesIndices(values=array([1, 2, 3]), indices=array([1, 2, 0]))
    """
    return store_output_pair(ValuesIndices(*sort_axis(input, dim, descending=descending)), out)


def _dispatch_form(
    x: Array, second: Any, keepdim: Any, dim: Any, other: Any, out: Any, *, largest: bool
) -> Any:
    x = validate_operand(x, "input")
    if len([value for value in (second, dim, other) if value is not _ABSENT]) > 1:
        raise TypeError("give either dim or other, and only once")
    if second is not _ABSENT:
        is_other = type(second) is not int and is_operand(second)
        dim, other = (_ABSENT, second) if is_other else (second, _ABSENT)
    if dim is not _ABSENT:
        if is_operand(dim):
            raise TypeError(f"dim must be an int, not {type(dim).__name__}")
        keepdim = keepdim is not _ABSENT and keepdim
        pair = arg_reduce(x, as_int(dim, "dim"), keepdim=keepdim, largest=largest)
        return store_output_pair(ValuesIndices(*pair), out)
    if keepdim is not _ABSENT:
        raise TypeError("keepdim needs an int dim")
    if other is _ABSENT:
        return (amax if largest else amin)(x, out=out)
    if not is_operand(other):
        raise TypeError(f"other must be an array or a tensor, not {type(other).__name__}")
    return (maximum if largest else minimum)(x, other, out=out)
