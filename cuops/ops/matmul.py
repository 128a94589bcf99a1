"""Matrix products, which BLAS and cuBLAS compute."""

from types import ModuleType

import numpy as np

from cuops.core.dim import is_provably_different
from cuops.core.dispatch import apply, validate_operand
from cuops.core.dtypes import float32, is_bfloat16
from cuops.core.primitive import BackwardContext, Primitive
from cuops.core.spec import Array, Layout, Plan, Spec
from cuops.core.types import ArrayT
from cuops.ops.elementwise.arithmetic import conjugate
from cuops.ops.elementwise.promotion import promote_operands
from cuops.ops.shape import broadcast_shapes, reshape, sum_to_shape, transpose, unsqueeze


def matmul(x: ArrayT, y: ArrayT) -> ArrayT:
    """The matrix product `x @ y`, by NumPy's rules for vectors and batches.

    Args:
        x: An array of one or more dimensions.
        y: An array of one or more dimensions.

    Returns:
        An array of their common dtype.

    Raises:
        ValueError: The inner extents differ, or the batch shapes do not broadcast.

    Example:
        >>> cuops.matmul(np.array([[1.0, 2.0]]), np.array([3.0, 4.0]))
        array([11.])
    """
    x, y = promote_operands(validate_operand(x, "x"), validate_operand(y, "y"))
    if not x.ndim or not y.ndim:
        raise ValueError("matmul: an operand is 0-d; use * to scale")
    left = unsqueeze(x, 0) if x.ndim == 1 else x
    right = unsqueeze(y, 1) if y.ndim == 1 else y
    product: Array = apply(MATMUL, (left, right))[0]
    columns: tuple[int, ...] = y.shape[-1:] if y.ndim > 1 else ()
    return reshape(product, (*product.shape[:-2], *x.shape[-2:-1], *columns))


def _infer_matmul(x: Spec, y: Spec) -> tuple[Spec]:
    if is_provably_different(x.shape[-1], y.shape[-2]):
        raise ValueError(f"matmul: the inner extents of {x.shape} and {y.shape} differ")
    batch = broadcast_shapes(x.shape[:-2], y.shape[:-2])
    return (Spec((*batch, x.shape[-2], y.shape[-1]), x.dtype),)


def _plan_matmul(xp: ModuleType, x: Layout, y: Layout) -> Plan:
    compute_dtype = float32 if is_bfloat16(x.dtype) else x.dtype

    @np.errstate(all="ignore")
    def multiply_matrices(left: Array, right: Array) -> tuple[Array]:
        product = xp.matmul(
            left.astype(compute_dtype, copy=False), right.astype(compute_dtype, copy=False)
        )
        return (product.astype(x.dtype, copy=False),)

    return multiply_matrices


def _conjugate_transpose(x: Array) -> Array:
    return conjugate(transpose(x, [*range(x.ndim - 2), -1, -2]))


def _matmul_vjp(context: BackwardContext) -> tuple[Array, Array]:
    (grad,), (x, y) = context.grads, context.operands
    return (
        sum_to_shape(matmul(grad, _conjugate_transpose(y)), x.shape)
        if context.needs_grad[0]
        else None,
        sum_to_shape(matmul(_conjugate_transpose(x), grad), y.shape)
        if context.needs_grad[1]
        else None,
    )


# CuPy refuses to call cuBLAS during a stream capture.
MATMUL = Primitive(
    "matmul",
    _infer_matmul,
    vjp=_matmul_vjp,
    is_bilinear=True,
    is_capturable=False,
    generic_planner=_plan_matmul,
)
