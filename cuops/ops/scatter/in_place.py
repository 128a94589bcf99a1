"""A scatter into its own input, at a cost proportional to the items."""

import math
import sys
from types import ModuleType
from typing import Any

from cuops.core.context import active_trace
from cuops.core.dispatch import (
    HANDLERS,
    apply,
    is_concrete,
    is_torch_tensor,
    requires_grad,
    unwrap_operand,
    use_operand_stream,
)
from cuops.core.dtypes import get_unsigned_dtype, int64, is_complex
from cuops.core.primitive import Primitive
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Layout, Plan, Spec
from cuops.ops.cast import materialize_array
from cuops.ops.gather import RESOLVE_INDICES, gather, scatter_unique
from cuops.ops.outputs import require_same_layout
from cuops.ops.scatter.primitives import (
    DETERMINISTIC_SCATTER,
    SCATTER,
    infer_scatter,
    split_complex,
)
from cuops.ops.sort.axis import sort_axis

# With fewer targets for each item, passes over all targets move fewer bytes than finding the
# indexed ones, and still cost a constant for each item.
MIN_SPARSE_TARGETS_PER_ITEM = 16


def can_scatter_in_place(x: Array, index: Array, src: Array) -> bool:
    """Whether `x` can be written through its array, unseen by any tracer or gradient."""
    if not x.ndim or active_trace.get() or not all(map(is_concrete, (x, index, src))):
        return False
    if not is_torch_tensor(x):
        return type(x) not in HANDLERS and not requires_grad(src)
    torch = sys.modules["torch"]
    return not (
        # The array of a lazily conjugated or negated tensor is a copy.
        x.is_conj()
        or x.is_neg()
        or (x.is_inference() and not torch.is_inference_mode_enabled())
        or (torch.is_grad_enabled() and (x.requires_grad or requires_grad(src)))
        or any(
            torch.autograd.forward_ad.unpack_dual(each).tangent is not None
            for each in (x, src)
            if is_torch_tensor(each)
        )
    )


def scatter_in_place(x: Array, index: Array, src: Array, params: tuple[Any, ...]) -> None:
    """Update an `x` that passed `can_scatter_in_place`. `params` are those of SCATTER_IN_PLACE."""
    with use_operand_stream(x):
        arrays = tuple(map(unwrap_operand, (x, index, src)))
        require_same_layout(arrays[0], arrays[0])
        _update_array(arrays, params)
    if is_torch_tensor(x):
        sys.modules["torch"].autograd.graph.increment_version(x)


def preserve_input(x: Array, src: Array, reduction: Reduction) -> Array:
    """`x`, or a copy if a gradient would read it after `out=x` has overwritten it."""
    if is_torch_tensor(x) and not reduction.is_linear and (requires_grad(x) or requires_grad(src)):
        return materialize_array(x, copy=True)
    return x


def plan_compacted_scatter(
    xp: ModuleType,
    x: Layout,
    index: Layout,
    axis: int,
    reduction: Reduction,
    include_self: bool,
    check: bool,
    is_deterministic: bool,
) -> Plan:
    """Gather each slice's distinct targets, scatter into those, and store them back."""
    primitive = DETERMINISTIC_SCATTER if is_deterministic else SCATTER
    extent = x.shape[axis]
    length = index.shape[axis]
    # Slices that share their indices are sorted once.
    collapsing_key = tuple(
        slice(None if stride or k == axis else 1) for k, stride in enumerate(index.strides)
    )
    leading, trailing = ((slice(None),) * axis + (part,) for part in (slice(-1), slice(1, None)))
    bits_dtype = get_unsigned_dtype(x.dtype)

    def store_along_axis(array: Array, indices: Array, values: Array) -> None:
        key = list(xp.ix_(*map(xp.arange, values.shape)))
        key[axis] = indices
        array[tuple(key)] = values

    def run_compacted(array: Array, indices: Array, items: Array) -> tuple[Array]:
        (resolved,) = apply(RESOLVE_INDICES, (indices[collapsing_key],), (extent, check, True))
        # A dropped item gathers and stores the last target, but is not reduced into it.
        targets = xp.minimum(resolved, extent - 1)
        sorted_targets, order = sort_axis(targets, axis)
        ranks = xp.zeros(targets.shape, int64)
        ranks[trailing] = (sorted_targets[leading] != sorted_targets[trailing]).cumsum(axis)
        slots = scatter_unique(ranks, order, axis, length, is_permutation=True)
        slot_targets = xp.zeros(targets.shape, int64)
        store_along_axis(slot_targets, ranks, sorted_targets)
        old_values = gather(array, xp.broadcast_to(slot_targets, index.shape), axis)
        item_slots = xp.broadcast_to(xp.where(resolved == extent, length, slots), index.shape)
        (totals,) = apply(
            primitive, (old_values, item_slots, items), (axis, reduction, include_self, False)
        )
        # Items that share a target store the same bits.
        values = gather(totals, xp.broadcast_to(slots, index.shape), axis)
        store_along_axis(array.view(bits_dtype), targets, values.view(bits_dtype))
        return (array,)

    return run_compacted


def _update_array(arrays: tuple[Array, ...], params: tuple[Any, ...]) -> None:
    (result,) = apply(SCATTER_IN_PLACE, arrays, params)
    if result is not arrays[0]:
        arrays[0][...] = result


def _plan_on_any_device(x: Spec, index: Spec, src: Spec, *params: Any) -> Plan | None:
    """The plan of a call that is complex, empty or not sparse."""

    def update_parts(*arrays: Array) -> tuple[Array]:
        _update_array(split_complex(*arrays), params)
        return (arrays[0],)

    target_count, item_count = (math.prod(spec.shape) for spec in (x, index))
    if target_count and not item_count:
        return lambda array, *_: (array,)
    if 0 < item_count * MIN_SPARSE_TARGETS_PER_ITEM <= target_count:
        return update_parts if is_complex(x.dtype) else None
    primitive = DETERMINISTIC_SCATTER if params[-1] else SCATTER
    return lambda *arrays: apply(primitive, arrays, params[:-1])


# Takes NumPy or CuPy arrays only, and the params of SCATTER followed by `is_deterministic`. It
# either updates x and returns it, or returns a new array for the caller to store. It writes to x
# only after it has read and checked all of index and src.
SCATTER_IN_PLACE = Primitive(
    "scatter_in_place",
    infer_scatter,
    index_operands=(1,),
    empty_planner=_plan_on_any_device,
    is_capturable=False,
    may_alias=True,
)
