"""Index validation under a stream capture, which forbids synchronization.

The graph records an invalid value in a status array, and a later call on that GPU reads it.
"""

import functools
import importlib
import sys
from typing import Any

from cuops.core.arrays import CPU
from cuops.core.dispatch import (
    get_concrete_array,
    get_operand_device,
    is_concrete,
    is_torch_tensor,
    use_operand_stream,
)
from cuops.core.errors import IndexOutOfRange
from cuops.core.spec import Array

# By device: an error flag, the invalid value and its upper bound. Graphs hold these addresses, so
# the arrays are never freed.
_status_arrays: dict[int, Array] = {}
_captured_devices: set[int] = set()


def is_capturing(x: Array) -> bool:
    """Whether ops on `x` are being captured into a CUDA graph."""
    if get_operand_device(x) == CPU or not is_concrete(x):
        return False
    if is_torch_tensor(x):
        return sys.modules["torch"].cuda.is_current_stream_capturing()
    with use_operand_stream(x):
        stream = sys.modules["cupy"].cuda.get_current_stream()
        return bool(stream.ptr) and stream.is_capturing()


def raise_deferred_error(x: Array) -> None:
    """Raise, once, if a replayed graph on the GPU of `x` dropped an item. Not for a capture."""
    device = get_operand_device(x)
    if device == CPU or not is_concrete(x):
        return
    if device not in _status_arrays:  # a capture would reset the array on every replay
        cupy = importlib.import_module("cupy")
        with cupy.cuda.Device(device):
            status = cupy.zeros(3, "int64")
            cupy.cuda.get_current_stream().synchronize()
        _status_arrays.setdefault(device, status)
    if device not in _captured_devices:
        return
    with use_operand_stream(x):
        has_error, value, upper_bound = _status_arrays[device].tolist()
        if has_error:
            _status_arrays[device].fill(0)
            raise IndexOutOfRange(
                f"an earlier replay of a CUDA graph ignored the index or indptr value {value}; "
                f"values must be in 0..{upper_bound}, and indptr must never decrease"
            )


def defer_range_check(values: Array, upper_bound: int, *, is_ascending: bool = False) -> None:
    """Capture a check that `values` are in `0..upper_bound`, and ascend along the last axis."""
    device = get_operand_device(values)
    if device not in _status_arrays:
        raise RuntimeError(
            f"cuops.torch_scatter needs one eager call on cuda:{device} before a stream capture; "
            "run a warm-up step first"
        )
    _captured_devices.add(device)
    check_range, status = _build_range_kernel(), _status_arrays[device]
    with use_operand_stream(values):
        array = get_concrete_array(values, "index")
        check_range(array, 0, upper_bound, status)
        if is_ascending:
            check_range(array[..., 1:], array[..., :-1], upper_bound, status)


@functools.cache
def _build_range_kernel() -> Any:
    return importlib.import_module("cupy").ElementwiseKernel(
        "T value, T lower_bound, int64 upper_bound",
        "raw int64 status",
        """
        const long long index = value;
        if (value < lower_bound || index < 0 || index > upper_bound) {
            status[0] = 1;
            status[1] = index;
            status[2] = upper_bound;
        }
        """,
        "cuops_check_range",
    )
