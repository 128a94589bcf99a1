"""Routing each call on PyTorch tensors: natively, to an operator, or straight to its kernels."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch._C import _functorch
from torch._C._dynamo import eval_frame
from torch.autograd import forward_ad

from cuops.core.arrays import CPU, get_device_id
from cuops.core.dispatch import HANDLERS, Handler, Priority, get_concrete_array, requires_grad
from cuops.core.dtypes import DType, as_dtype
from cuops.core.ownership import is_mutable
from cuops.core.primitive import Primitive
from cuops.core.spec import Array
from cuops.interop.dynamo_hooks import HOOKED_FUNCTIONS
from cuops.interop.torch.autograd import apply_eager_function
from cuops.interop.torch.execution import find_direct_plan, run_on_views
from cuops.interop.torch.memory import (
    share_array,
    suspend_transforms,
    use_torch_stream,
    view_as_tensor,
)
from cuops.interop.torch.native import NATIVE_PRIMITIVES, find_native_function
from cuops.interop.torch.operators import call_operator, infer_results
from cuops.ops.arguments import is_scalar
from cuops.ops.cast import take_snapshot
from cuops.ops.outputs import reject_broadcast_output, require_same_layout

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_are_transforms_active = torch._C._are_functorch_transforms_active
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_dispatch_key_included = torch._C._dispatch_tls_is_dispatch_key_included
_get_jit_trace = torch._C._get_tracing_state
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def _is_tracing() -> bool:
    """Whether a dispatch mode, such as `make_fx`'s, must see each operator."""
    return bool(
        _count_dispatch_modes() or _is_dispatch_key_included(_PRE_DISPATCH) or _get_jit_trace()
    )


class _TorchHandler(Handler):
    priority = Priority.TORCH

    def apply_primitive(
        self, primitive: Primitive, operands: Sequence[Array], params: tuple[Any, ...]
    ) -> tuple[Array, ...]:
        if primitive in NATIVE_PRIMITIVES and (native := find_native_function(primitive, operands)):
            infer_results(primitive, operands, params)
            return (native(*operands, *params),)
        if forward_ad._current_level >= 0:
            _reject_tangents(operands)
        if _are_transforms_active() or _is_tracing():
            return _call_through_dispatcher(primitive, operands, params)
        plan, addresses, needs_grad, arrays = find_direct_plan(primitive, operands, params)
        if plan is None:
            for x in operands:
                if type(x) in _PLAIN_TYPES and not x.is_meta:
                    needs_grad |= x.requires_grad
                elif isinstance(x, torch.Tensor):
                    return _call_through_dispatcher(primitive, operands, params)
                elif type(x) in HANDLERS:
                    operands = list(map(_unwrap_non_tensor, operands))
        if needs_grad and primitive.vjp is not None and torch.is_grad_enabled():
            if plan is None or (arrays and any(map(is_mutable, arrays))):
                operands, plan = list(map(_copy_if_mutable, operands)), None
            return apply_eager_function((primitive, params, plan, addresses), *operands)
        return (plan and plan(addresses)) or run_on_views(primitive, operands, params)

    def unwrap_operand(self, x: Array) -> Array:
        return share_array(x) if self.is_concrete(x) else x

    def is_concrete(self, x: Array) -> bool:
        has_dispatch = type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        is_wrapper = has_dispatch or _functorch.is_functorch_wrapped_tensor(x)
        return not (is_wrapper or x.is_meta or _is_tracing())

    def get_device_id(self, x: Array) -> int:
        return x.get_device() if x.is_cuda else CPU

    def requires_grad(self, x: Array) -> bool:
        # A batched tensor hides the flag, and an exported program may later get a gradient.
        return x.requires_grad or (x.is_floating_point() and not self.is_concrete(x))

    def share_array(self, array: Array) -> Array:
        with suspend_transforms():
            return view_as_tensor(array)

    prefers_determinism = staticmethod(torch._C._get_deterministic_algorithms)

    def promote_dtypes(self, operands: Sequence[Any], *, inexact: bool = False) -> DType | None:
        values = [x.item() if isinstance(x, np.generic) else x for x in operands]
        if not all(isinstance(x, torch.Tensor) or is_scalar(x) for x in values):
            return None
        try:
            if len(values) == 2:
                dtype = torch.result_type(*values)
            else:
                dtype = functools.reduce(torch.promote_types, [x.dtype for x in values])
        except RuntimeError:  # PyTorch has no rule for the wider unsigned types
            return None
        is_exact = not dtype.is_floating_point and not dtype.is_complex
        return as_dtype(torch.get_default_dtype() if inexact and is_exact else dtype)

    def prepare_store(self, target: Array, result: Array) -> Callable[[], object]:
        if isinstance(result, torch.Tensor) and (
            result.device == target.device or not self.is_concrete(result)
        ):
            if (target.shape, target.dtype) != (result.shape, result.dtype):
                raise ValueError(
                    f"out is {target.dtype} of shape {tuple(target.shape)}, "
                    f"but the result is {result.dtype} of shape {tuple(result.shape)}"
                )
            reject_broadcast_output(tuple(target.shape), target.stride())
        else:
            array = get_concrete_array(result, "a result stored in a torch.Tensor")
            require_same_layout(get_concrete_array(target, "out"), array)
        return lambda: target.copy_(convert_to_tensor(result))

    def use_stream(self, x: Array) -> contextlib.AbstractContextManager[object]:
        return use_torch_stream(x.get_device()) if x.is_cuda else contextlib.nullcontext()


def convert_to_tensor(x: Array) -> Array:
    """An array operand as a tensor, which a tracer records as a constant."""
    if x is None or isinstance(x, torch.Tensor | np.generic):
        return x
    array = _unwrap_non_tensor(x)
    with suspend_transforms():
        tensor = view_as_tensor(take_snapshot(array) if is_mutable(array) else array)
    return torch.ops.aten.lift_fresh(tensor) if _is_tracing() else tensor


def _call_through_dispatcher(
    primitive: Primitive, operands: Sequence[Array], params: tuple[Any, ...]
) -> tuple[Array, ...]:
    infer_results(primitive, operands, params)  # raises cuops's own errors
    return call_operator(primitive, list(map(convert_to_tensor, operands)), params)


def _unwrap_non_tensor(x: Array) -> Array:
    if isinstance(x, torch.Tensor) or type(x) not in HANDLERS:
        return x
    if requires_grad(x):
        raise TypeError("PyTorch cannot record the gradient of a cuops.Tensor; detach() it")
    return get_concrete_array(x, "an operand beside a torch.Tensor")


def _copy_if_mutable(x: Array) -> Array:
    """An array has no version counter, so its owner may overwrite it before the backward pass."""
    if not is_mutable(x):
        return x
    device = get_device_id(x)
    with contextlib.nullcontext() if device == CPU else use_torch_stream(device):
        return view_as_tensor(take_snapshot(x))


def _reject_tangents(operands: Sequence[Array]) -> None:
    tensors = [x for x in operands if isinstance(x, torch.Tensor)]
    transforms = [each.key() for each in _functorch.get_interpreter_stack() or ()]
    if _functorch.TransformType.Jvp in transforms or any(
        forward_ad.unpack_dual(x).tangent is not None for x in tensors
    ):
        raise NotImplementedError("cuops has no forward-mode derivatives")


def skip_dynamo_frames(functions: Sequence[Callable[..., Any]]) -> None:
    """After a graph break, Dynamo compiles each frame that starts. These run eagerly instead."""
    skip = eval_frame._FrameAction.SKIP
    for function in functions:
        eval_frame.set_code_exec_strategy(
            function.__code__, eval_frame._FrameExecStrategy(skip, skip)
        )


skip_dynamo_frames([_TorchHandler.apply_primitive, *HOOKED_FUNCTIONS])
HANDLERS[torch.Tensor] = _TorchHandler()
