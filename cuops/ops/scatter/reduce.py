"""`scatter_reduce`: validating its arguments, and choosing a primitive."""

from typing import Any

import numpy as np

from cuops.core.dim import is_provably_equal
from cuops.core.dispatch import apply, prefers_determinism, requires_grad, validate_operand
from cuops.core.dtypes import can_cast, get_dtype
from cuops.core.reduction import Reduction
from cuops.core.spec import Array
from cuops.core.types import ArrayT, Indices, Operand, Scalar
from cuops.ops.arguments import (
    as_axis,
    as_indices,
    as_reduction,
    as_scalar,
    is_scalar,
    parse_index_mode,
)
from cuops.ops.cast import astype
from cuops.ops.fill import broadcast_scalar
from cuops.ops.gather import reject_negative_indices
from cuops.ops.outputs import store_output
from cuops.ops.scatter.in_place import can_scatter_in_place, preserve_input, scatter_in_place
from cuops.ops.scatter.primitives import (
    DETERMINISTIC_SCATTER,
    SCATTER,
    SCATTER_MEAN_WITH_COUNTS,
    is_order_dependent,
    require_within,
)
from cuops.ops.shape import reshape, slice_array


def scatter_reduce(
    input: ArrayT,
    dim: int,
    index: Indices,
    src: Operand | Scalar,
    reduce: str,
    *,
    include_self: bool = True,
    mode: str = "raise",
    wrap_negative: bool = True,
    deterministic: bool = False,
    out: ArrayT | None = None,
) -> ArrayT:
    """A copy of `input` into which each item of `src` is reduced, at its `index` along `dim`.

    Args:
        input: A real array, or a complex one for "sum" and "mean".
        dim: The axis that `index` addresses.
        index: Integers, with the rank of `input`; it may be a broadcast view.
        src: A number, or an array at least as large as `index`.
        reduce: "sum", "prod", "mean", "amin" or "amax". An integer mean rounds down.
        include_self: Whether the old value of a target that receives items is one more item.
        mode: With "raise", an index out of range raises, which synchronizes with the GPU. With
            "drop", its item is left out.
        wrap_negative: Whether a negative index counts from the end. If not, it is out of range.
        deterministic: Whether float sums, products and means are bitwise reproducible, at the cost
            of a sort.
        out: An array to write the result into, or a `Tensor` to rebind to it. If it is `input`, an
            array or a `torch.Tensor` that needs no gradient, the cost is proportional to the items
            and not to `input`. An index that raises leaves `out` unchanged.

    Returns:
        An array like `input`.

    Raises:
        IndexOutOfRange: An index is out of range, or `index` is larger than `src` or `input`.
        ValueError: The ranks differ, `dim` or `reduce` is invalid, or `out` does not fit.
        TypeError: `index` is not integer, or `src` cannot be cast to the dtype of `input`.

    Example:
        >>> cuops.scatter_reduce(np.zeros(3), 0, [2, 0, 2], np.array([1.0, 2.0, 3.0]), "sum")
        array([2., 0., 4.])
        >>> x = np.zeros(3)
        >>> cuops.scatter_reduce(x, 0, [1, -1], 5, "sum", mode="drop", wrap_negative=False, out=x)
        array([0., 5., 0.])
    """
    x = validate_operand(input, "input")
    indices = as_indices(index, "index")
    items = _fit_items(src, x, indices)
    reduction = as_reduction(reduce)
    axis = as_axis(dim, x.ndim)
    check = parse_index_mode(mode)
    if not wrap_negative:
        indices = reject_negative_indices(indices, x.shape[axis] if x.ndim else 1, check=check)
        check = False
    params: tuple[Any, ...] = (axis, reduction, bool(include_self), check)
    primitive = SCATTER
    if (deterministic or prefers_determinism(x)) and is_order_dependent(reduction, get_dtype(x)):
        primitive = DETERMINISTIC_SCATTER
    elif reduction is Reduction.MEAN and (requires_grad(x) or requires_grad(items)):
        primitive = SCATTER_MEAN_WITH_COUNTS
    if out is input:
        if can_scatter_in_place(x, indices, items):
            scatter_in_place(x, indices, items, (*params, primitive is DETERMINISTIC_SCATTER))
            return input
        x = preserve_input(x, items, reduction)
    if x.ndim:
        result = apply(primitive, (x, indices, items), params)[0]
    else:
        vectors = [reshape(array, (1,)) for array in (x, indices, items)]
        result = reshape(apply(primitive, vectors, params)[0], ())
    return result if out is None else store_output(result, out)


def _fit_items(src: Array, x: Array, index: Array) -> Array:
    """`src` with the shape of `index` and the dtype of `x`."""
    dtype = get_dtype(x)
    if is_scalar(src):
        src = broadcast_scalar(_as_scalar_src(src, dtype), index.shape, x)
    src = validate_operand(src, "src")
    if not x.ndim == index.ndim == src.ndim:
        raise ValueError(
            f"input, index and src must have one rank, not {x.ndim}, {index.ndim} and {src.ndim}"
        )
    if not is_provably_equal(src.shape, index.shape):
        require_within(index.shape, src.shape, "src")
        src = slice_array(src, tuple((None, n, None) for n in index.shape))
    if get_dtype(src) != dtype:
        _require_castable(get_dtype(src), dtype)
        src = astype(src, dtype)
    return src


def _as_scalar_src(value: Any, dtype: np.dtype) -> np.generic:
    if type(value) is not int or dtype.kind == "b":
        _require_castable(np.asarray(value).dtype, dtype)
    return as_scalar(value, dtype, "src")


def _require_castable(source: np.dtype, target: np.dtype) -> None:
    if not can_cast(source, target):
        raise TypeError(f"src of dtype {source} cannot be cast to input's {target} by same_kind")
