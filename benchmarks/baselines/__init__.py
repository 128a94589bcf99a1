"""Other libraries' fastest implementations of each case.

A module here has a function that takes a case and its inputs, as NumPy or CuPy arrays, and yields
`Baseline`s. Whatever replaces `Segments` is built there, outside the timing. Tensors share the
inputs' memory, so the same code runs on either device.
"""

import pkgutil
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from benchmarks.cases import Case
from benchmarks.inputs import Inputs
from cuops.core.spec import Array

# Each is imported on first use, since its library may be missing.
LIBRARIES = {
    "numpy": "arrays:iterate_baselines",
    "cupy": "arrays:iterate_baselines",
    "cupyx.sparse": "arrays:iterate_sparse_baselines",
    "torch": "pytorch:iterate_baselines",
    "torch.sparse": "pytorch:iterate_sparse_baselines",
    "cub": "cub:iterate_baselines",
    "jax.jit": "xla:iterate_baselines",
    "torch.compile": "pytorch:iterate_compiled_baselines",
}
CPU_LIBRARIES = ("numpy", "torch")
GPU_LIBRARIES = tuple(name for name in LIBRARIES if name != "numpy")


class Baseline(NamedTuple):
    name: str
    call: Callable[[], Any]
    to_array: Callable[[Any], Array] = lambda result: result  # back to NumPy or CuPy
    uses_default_stream: bool = True  # otherwise events cannot time it

    def compute_arrays(self) -> list[Array]:
        results = self.call()
        results = results if isinstance(results, tuple | list) else [results]
        return list(map(self.to_array, results))


def load_baselines(library: str) -> Callable[[Case, Inputs], Iterator[Baseline]]:
    return pkgutil.resolve_name(f"benchmarks.baselines.{LIBRARIES[library]}")


def pack_keys(high: Array, bits: Array) -> Array:
    """int64 keys that sort by `high` (segment ids times 2^32), then by float32 value."""
    return high + (bits ^ ((bits >> 31) & 0x7FFFFFFF))


def expand_to_rows(vector: Array, x: Array) -> Array:
    """`vector`, shaped to broadcast along the rows of `x`."""
    return vector if x.ndim == 1 else vector[:, None]
