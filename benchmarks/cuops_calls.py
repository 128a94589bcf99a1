"""Each case as a call of cuops."""

from collections.abc import Callable
from typing import Any

import cuops
from benchmarks.cases import Case
from benchmarks.inputs import Inputs


def make_cuops_call(case: Case, data: Inputs) -> Callable[[], Any]:
    """The call to time. `Segments` and a backward case's forward pass are built beforehand."""
    x, variant, axis = data.x, case.variant, case.axis
    segments: Any = None if data.offsets is None else cuops.Segments.from_offsets(data.offsets)
    match case.kind:
        case "reduce" | "arg_reduce":
            op = getattr(cuops, variant if case.kind == "reduce" else f"{variant}_with_index")
            return lambda: op(x, axis)
        case "argmax":
            return lambda: cuops.argmax(x, axis)
        case "maximum":
            return lambda: cuops.maximum(x, data.base)
        case "gather":
            return lambda: cuops.take_along_axis(x, data.index, axis or 0, mode="drop")
        case "segment":
            return lambda: cuops.segment_reduce(x, segments, variant)
        case "segment_arg_reduce":
            op = getattr(cuops, f"segment_{variant}_with_index")
            return lambda: op(x, segments)
        case "sort":
            axis = -1 if axis is None else axis
            if variant == "keys only":
                return lambda: cuops.sort(x, axis)
            return lambda: cuops.compat.sort(x, axis, variant == "descending")
        case "segment_sort":
            return lambda: cuops.segment_sort(x, segments)
        case "topk":
            return lambda: cuops.topk(x, case.k)
        case "scatter":
            index = data.index if x.ndim == 1 else cuops.broadcast_to(data.index[:, None], x.shape)
            return lambda: cuops.scatter_reduce(
                data.base, 0, index, x, variant, include_self=variant != "mean", mode="drop"
            )
        case "backward":
            leaf = cuops.to_tensor(x, stop_gradient=False, device=cuops.as_tensor(x).device)
            grad = cuops.as_tensor(data.grad)
            values = cuops.max_with_index(leaf, axis).values
            return lambda: cuops.grad(values, leaf, grad, retain_graph=True)[0].data
    raise ValueError(f"unknown kind of case: {case.kind}")
