"""CUB, compiled by nvcc against the CCCL headers that CuPy ships.

Only CUB's own call is timed. Its workspace and index payload are made beforehand, and what it
leaves undone (sorting the top k, making indices global) is done afterwards.
"""

import ctypes
import hashlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cupy
import numpy as np

from benchmarks.baselines import Baseline
from benchmarks.cases import Case
from benchmarks.inputs import Inputs
from benchmarks.results import ROOT
from cuops.core.spec import Array

SOURCE = Path(__file__).with_suffix(".cu")
BUILD_DIRECTORY = ROOT / "build" / "cub"
KEY_TYPES = {"bfloat16": "__nv_bfloat16", "float32": "float", "float64": "double"}
KEY_TYPES |= {"uint32": "uint32_t", "int64": "int64_t"}


def list_algorithms(case: Case) -> list[str]:
    is_one_row = case.shape[-1] == case.element_count
    match case.kind:
        case "sort" if is_one_row and case.variant != "descending":
            return ["RADIX_SORT_KEYS" if case.variant == "keys only" else "RADIX_SORT_PAIRS"]
        case "sort" | "segment_sort":
            suffix = "_DESCENDING" if case.variant == "descending" else ""
            return [f"SEGMENTED_SORT{suffix}", f"SEGMENTED_RADIX_SORT{suffix}"]
        case "topk" if is_one_row:
            return ["TOPK"]
        case "segment" if is_one_row:
            return ["SEGMENTED_SUM"]
        case "segment_arg_reduce" if is_one_row:
            return [f"SEGMENTED_ARG_{case.variant.upper()}"]
    return []


def build_library(algorithm: str, dtype: str) -> Path:
    arch = cupy.cuda.Device().compute_capability
    digest = hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:8]
    path = BUILD_DIRECTORY / f"{algorithm}-{dtype}-{arch}-{cupy.__version__}-{digest}.so"
    if not path.exists():
        BUILD_DIRECTORY.mkdir(parents=True, exist_ok=True)
        headers = Path(cupy.__file__).parent / "_core/include/cupy/_cccl"
        partial_path = path.with_suffix(f".{os.getpid()}")
        command = ["nvcc", "-O3", "-std=c++17", "-shared", "-Xcompiler=-fPIC", f"-arch=sm_{arch}"]
        command += [f"-I{headers / name}" for name in ("cub", "thrust", "libcudacxx")]
        command += [f"-D{algorithm}", f"-DKEY={KEY_TYPES[dtype]}", f"-o={partial_path}"]
        process = subprocess.run([*command, SOURCE], capture_output=True, text=True)
        if process.returncode:
            raise RuntimeError(f"nvcc failed: {process.stderr}")
        partial_path.replace(path)
    return path


def iterate_baselines(case: Case, data: Inputs) -> Iterator[Baseline]:
    for algorithm in list_algorithms(case):
        yield _make_baseline(algorithm, case, data)


def _make_baseline(algorithm: str, case: Case, data: Inputs) -> Baseline:
    x = data.x
    offsets = cupy.arange(0, x.size + 1, x.shape[-1]) if data.offsets is None else data.offsets
    offsets = offsets.astype(np.int32)
    lengths = cupy.diff(offsets).astype(np.float32)
    indices = cupy.broadcast_to(cupy.arange(x.shape[-1]), x.shape).copy()
    function = ctypes.CDLL(str(build_library(algorithm, case.dtype))).run_algorithm
    function.argtypes = [ctypes.c_void_p] * 7 + [ctypes.c_int] * 3
    workspace_bytes = ctypes.c_size_t()
    shape = (*x.shape[:-1], case.k) if case.k else x.shape
    shape = shape if "SORT" in algorithm or case.k else (case.groups,)

    def run_algorithm(workspace: int | None) -> tuple[Array, Array]:
        keys, payload = cupy.ndarray(shape, x.dtype), cupy.ndarray(shape, np.int64)
        pointers = [array.data.ptr for array in (x, keys, indices, payload, offsets)]
        sizes = (x.size, offsets.size - 1, case.k)
        if status := function(workspace, ctypes.byref(workspace_bytes), *pointers, *sizes):
            raise RuntimeError(f"CUB returned CUDA error {status}")
        return keys, payload

    run_algorithm(None)
    workspace = cupy.cuda.alloc(workspace_bytes.value)

    def call() -> tuple[Any]:
        keys, payload = run_algorithm(workspace.ptr)
        return ((keys / lengths if case.variant == "mean" else keys, payload),)

    def finish_results(pair: tuple[Array, Array]) -> tuple[Array, ...]:
        keys, payload = pair
        if algorithm == "TOPK":
            order = cupy.argsort(-keys)
            return tuple(cupy.take_along_axis(array, order, -1) for array in pair)
        if "_ARG_" in algorithm:
            return payload.view(x.dtype)[1::2], payload.view(np.int32)[::2] + offsets[:-1]
        return (keys,) if algorithm in ("SEGMENTED_SUM", "RADIX_SORT_KEYS") else pair

    return _CubBaseline(algorithm.lower().replace("_", " "), call, finish_results)


class _CubBaseline(Baseline):
    def compute_arrays(self) -> list[Array]:
        return list(self.to_array(*self.call()))
