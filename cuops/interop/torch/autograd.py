"""Gradient rules, as PyTorch's autograd calls them."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cuops.core.arrays import is_cupy
from cuops.core.dtypes import as_dtype
from cuops.core.primitive import BackwardContext, Primitive
from cuops.core.spec import Array, Spec
from cuops.interop.torch.execution import run_on_views
from cuops.interop.torch.memory import view_as_tensor

_NOT_ARRAYS = (Tensor, np.generic, type(None))


class SavedCall(NamedTuple):
    """What a gradient rule needs besides arrays. Calls with one direct plan share it."""

    primitive: Primitive
    params: tuple[Any, ...]
    needs_grad: Sequence[bool]
    tensor_indices: list[int]  # of the values in `ctx.saved_tensors`
    array_indices: list[int]  # of the values in `ctx.cuops_arrays`
    values: list[Any]  # a `Spec` for each tensor, each NumPy scalar itself, and otherwise None


def describe_call(
    primitive: Primitive,
    params: tuple[Any, ...],
    values: Sequence[Array],
    needs_grad: Sequence[bool],
) -> SavedCall:
    """`values` are the operands and then the results."""
    saved = primitive.get_saved_indices(params, needs_grad)
    return SavedCall(
        primitive,
        params,
        needs_grad,
        [k for k in saved if isinstance(values[k], Tensor)],
        [k for k, x in enumerate(values) if not isinstance(x, _NOT_ARRAYS)],
        list(map(_describe_value, values)),
    )


def _describe_value(x: Array) -> Spec | np.generic | None:
    if isinstance(x, Tensor):
        return Spec(x.shape, as_dtype(x.dtype))
    return x if isinstance(x, np.generic) else None


def save_context(ctx: Any, call: SavedCall, values: Sequence[Array]) -> None:
    ctx.cuops_call = call
    if call.tensor_indices:
        ctx.to_save = tuple([values[k] for k in call.tensor_indices])  # `save_for_backward`
    if call.array_indices:
        ctx.cuops_arrays = [values[k] for k in call.array_indices]
    ctx.materialize_grads = False


def compute_grads(ctx: Any, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    """One gradient for each operand."""
    primitive, params, needs_grad, tensor_indices, array_indices, values = ctx.cuops_call
    values = values.copy()
    for k, tensor in zip(tensor_indices, ctx.saved_tensors, strict=True):
        values[k] = tensor
    for k, x in zip(array_indices, ctx.cuops_arrays if array_indices else (), strict=True):
        # As a tensor, a CuPy array keeps the rule's work on PyTorch's stream and allocator.
        values[k] = view_as_tensor(x) if is_cupy(x) else x
    grads = [grad if grad is not None and _is_inexact(grad) else None for grad in grads]
    count = len(needs_grad)
    results = ()
    if any(grad is not None for grad in grads):
        context = BackwardContext(grads, values[:count], values[count:], needs_grad)
        results = primitive.vjp(context, *params)
    return [g if is_needed else None for g, is_needed in itertools.zip_longest(results, needs_grad)]


class EagerFunction(torch.autograd.Function):
    """A `forward` that takes `ctx` is the fastest kind to call, but `torch.func` rejects it."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *operands: Array) -> tuple[Any, ...]:
        primitive, params, plan, addresses = call
        results = (plan and plan(addresses)) or run_on_views(primitive, operands, params)
        values = operands + results
        flags = ctx.needs_input_grad
        saved_calls = plan.saved_calls if plan else {}
        saved = saved_calls.get(flags)
        if saved is None:
            saved = saved_calls[flags] = describe_call(primitive, params, values, flags[1:])
        save_context(ctx, saved, values)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return None, *[_copy_if_aliased(grad, grads[0]) for grad in compute_grads(ctx, grads)]


# `Function.apply` only adds checks for `torch.func`, whose calls go through the operators.
apply_eager_function = super(torch.autograd.Function, EagerFunction).apply


def _copy_if_aliased(grad: Any, result_grad: Any) -> Any:
    """PyTorch would adopt a dense view of the caller's gradient as `.grad`, and add into it."""
    if grad is None or result_grad is None or grad._base is None:
        return grad
    is_alias = grad._base is result_grad or grad._base is result_grad._base
    return grad.clone() if is_alias and grad.numel() == result_grad.numel() else grad


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
