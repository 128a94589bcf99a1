"""A `torch.library` operator for each primitive, generated from its shape and gradient rules.

Traced and transformed calls go through these. Plain eager calls bypass the dispatcher.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._C._functorch import TransformType, get_interpreter_stack

import cuops.ops.segment.prod_grad  # noqa: F401  (gradient rules import its primitives late)
from cuops.core.dtypes import get_dtype
from cuops.core.primitive import PRIMITIVES, Primitive
from cuops.core.spec import Array, Spec
from cuops.creation import CREATE
from cuops.interop.torch.autograd import compute_grads, describe_call, save_context
from cuops.interop.torch.batching import run_batched
from cuops.interop.torch.execution import run_primitive
from cuops.interop.torch.memory import get_torch_dtype
from cuops.interop.torch.native import STRUCTURAL_FUNCTIONS
from cuops.interop.torch.signatures import SCHEMA, decode_call, encode_call
from cuops.ops.cast import TO_DEVICE
from cuops.ops.segment.reduce import SEGMENT_STATISTIC_BY_ID

_library = torch.library.Library("cuops", "DEF")
# By primitive, and by whether the call synchronizes.
OPERATORS: dict[tuple[Primitive, bool], Any] = {}


def call_operator(
    primitive: Primitive, operands: Sequence[Array], params: tuple[Any, ...]
) -> tuple[torch.Tensor, ...]:
    """Every array operand must be a tensor."""
    checks_indices = primitive.checks_indices is not None and primitive.checks_indices(*params)
    operator = OPERATORS[primitive, checks_indices or not primitive.is_capturable]
    tensors, sizes, signature = encode_call(operands, params)
    transforms = [interpreter.key() for interpreter in get_interpreter_stack() or ()]
    if TransformType.Grad in transforms:
        call = functools.partial(_call_with_sizes, operator, sizes, signature)
        return _TransformedFunction.apply(call, primitive, (sizes, signature), *tensors)
    return tuple(operator(tensors, sizes, signature))


def infer_results(
    primitive: Primitive, operands: Sequence[Array], params: tuple[Any, ...]
) -> tuple[Spec, ...]:
    specs = [None if x is None else Spec(tuple(x.shape), get_dtype(x)) for x in operands]
    return primitive.infer(*specs, *params)


class _TransformedFunction(torch.autograd.Function):
    """For `torch.func.grad`, which rejects the function behind `register_autograd`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: Any, primitive: Primitive, encoded: Any, *tensors: Any) -> tuple[Any, ...]:
        return tuple(call(list(tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _, primitive, encoded, *tensors = inputs
        _save_encoded_context(primitive, ctx, (tensors, *encoded), output, ctx.needs_input_grad[3:])
        if not primitive.vjp:
            ctx.mark_non_differentiable(*output)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return None, None, None, *_compute_tensor_grads(ctx, grads)


def _call_with_sizes(operator: Any, sizes: list[int], signature: str, tensors: Any) -> Any:
    return operator(tensors, sizes, signature)


def _save_encoded_context(
    primitive: Primitive, ctx: Any, inputs: Any, output: Any, tensor_needs_grad: Sequence[bool]
) -> None:
    operands, params = decode_call(*inputs)
    ctx.is_tensor = [isinstance(x, torch.Tensor) for x in operands]
    flags = iter(tensor_needs_grad)
    needs_grad = [is_tensor and next(flags) for is_tensor in ctx.is_tensor]
    values = (*operands, *output)
    save_context(ctx, describe_call(primitive, params, values, needs_grad), values)


def _compute_tensor_grads(ctx: Any, grads: Any) -> list[Any]:
    pairs = zip(compute_grads(ctx, grads), ctx.is_tensor, strict=True)
    return [grad for grad, is_tensor in pairs if is_tensor]


def _register_operator(primitive: Primitive, synchronizes: bool) -> None:
    name = (
        f"{primitive.name}_checked" if synchronizes and primitive.is_capturable else primitive.name
    )

    def compute_results(*inputs: Any) -> list[torch.Tensor]:
        return [x.contiguous() for x in run_primitive(primitive, *decode_call(*inputs))]

    def make_fake_results(tensors: Any, sizes: Any, signature: str) -> list[torch.Tensor]:
        like = next((x for x in tensors if not x.is_cpu), tensors[0])  # indices may be on the host
        specs = infer_results(primitive, *decode_call(tensors, sizes, signature))
        return [like.new_empty(shape, dtype=get_torch_dtype(dtype)) for shape, dtype in specs]

    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _save_encoded_context(primitive, ctx, inputs, output, [x.requires_grad for x in inputs[0]])
        ctx.size_grads = None if inputs[1] else []  # an empty list counts as a list of tensors
        if not primitive.vjp:
            ctx.mark_non_differentiable(*output)

    def backward(ctx: Any, grads: Any) -> tuple[Any, ...]:
        return _compute_tensor_grads(ctx, grads), ctx.size_grads, None

    def map_batch(info: Any, in_dims: Any, tensors: Any, sizes: Any, signature: str) -> Any:
        pairs = list(zip(tensors, in_dims[0], strict=True))
        batch_first = [x if axis is None else x.movedim(axis, 0) for x, axis in pairs]
        operands, params = decode_call(batch_first, sizes, signature)
        axes = iter(in_dims[0])
        is_batched = [isinstance(x, torch.Tensor) and next(axes) is not None for x in operands]
        call = functools.partial(call_operator, primitive)
        results = run_batched(primitive, call, operands, params, is_batched, info.batch_size)
        return results, [0] * len(results)

    tags = [torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout]
    _library.define(
        name + SCHEMA, tags=[*tags, torch.Tag.cudagraph_unsafe] if synchronizes else tags
    )
    _library.impl(name, compute_results, "CompositeExplicitAutograd")
    operator = OPERATORS[primitive, synchronizes] = getattr(torch.ops.cuops, name).default
    torch.library.register_fake(operator, make_fake_results, lib=_library)
    torch.library.register_autograd(operator, backward, setup_context=setup_context, lib=_library)
    torch.library.register_vmap(operator, map_batch, lib=_library)


# PyTorch computes these itself, or no tensor reaches them.
_UNREGISTERED = (*STRUCTURAL_FUNCTIONS, CREATE, TO_DEVICE, SEGMENT_STATISTIC_BY_ID)
for _primitive in PRIMITIVES.values():
    if not _primitive.may_alias and _primitive not in _UNREGISTERED:
        _register_operator(_primitive, not _primitive.is_capturable)
        if _primitive.checks_indices and _primitive.is_capturable:
            _register_operator(_primitive, True)
