"""Default device selection, and the demo's diagnostics."""

import os
import subprocess
import sys

import pytest

import cuops

# Sources of stub modules that simulate a missing or broken CuPy.
MISSING_CUPY = "raise ModuleNotFoundError('No module named cupy', name='cupy')"
UNLOADABLE_CUPY = "raise ImportError('libcudart.so.13: cannot open shared object file')"
STUB_CUPY_TEMPLATE = """
from types import SimpleNamespace as Names
class CUDARuntimeError(RuntimeError): pass
def fail(error): raise error
cuda = Names(
    runtime=Names(CUDARuntimeError=CUDARuntimeError, getDeviceCount=lambda: {count}),
    driver=Names(get_build_version=lambda: 13000),
    nvrtc=Names(getVersion=lambda: fail(RuntimeError("libnvrtc.so.13 not found"))),
    compiler=Names(CompileException=SyntaxError),
)
class ndarray: pass
"""
CUPY_WITHOUT_DRIVER = STUB_CUPY_TEMPLATE.format(
    count="fail(CUDARuntimeError('cudaErrorInsufficientDriver'))"
)


def run_demo(cupy_source, module_directory, **variables):
    (module_directory / "cupy.py").write_text(cupy_source)
    inherited = {name: value for name, value in os.environ.items() if name != "CUOPS_DEVICE"}
    environment = {**inherited, "PYTHONPATH": str(module_directory), **variables}
    command = [sys.executable, "-m", "cuops"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("cupy_source", "cause", "advice"),
    [
        (MISSING_CUPY, "CuPy is not installed", "cupy-cuda13x"),
        (CUPY_WITHOUT_DRIVER, "no NVIDIA driver", "driver for CUDA 13"),
        (UNLOADABLE_CUPY, "libraries are missing (libcudart", "[ctk]"),
        (STUB_CUPY_TEMPLATE.format(count=1), "libraries are missing (libnvrtc", "[ctk]"),
    ],
    ids=["absent", "no-driver", "no-runtime", "no-nvrtc"],
)
def test_the_demo_reports_the_missing_dependency(cupy_source, cause, advice, tmp_path):
    fallback_run = run_demo(cupy_source, tmp_path)
    assert (fallback_run.returncode, fallback_run.stdout.count("matches NumPy")) == (0, 6)
    assert cause in fallback_run.stdout and advice in fallback_run.stdout
    cuda_run = run_demo(cupy_source, tmp_path, CUOPS_DEVICE="cuda")
    assert cuda_run.returncode == 1
    assert cause in cuda_run.stderr


def test_unknown_devices_raise(monkeypatch):
    with pytest.raises(ValueError, match="'gpu'"), cuops.device("gpu"):
        pass
    monkeypatch.setenv("CUOPS_DEVICE", "tpu")
    with pytest.raises(ValueError, match="CUOPS_DEVICE"):
        cuops.zeros([1])
    with cuops.device("cpu"):
        assert cuops.zeros([1]).device == "cpu"
