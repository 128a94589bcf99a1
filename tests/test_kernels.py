"""Every kernel is launched by some test, and compiles for every architecture without a GPU.

Each `case_*(copy_to_device, override_tuning)` function in `tests/<family>/kernel_cases.py` makes a
few small calls and checks them against `tests.reference`. Together they launch every kernel.
"""

import importlib
import re
from pathlib import Path

import pytest

from cuops.core.primitive import Primitive
from cuops.cuda.source import SOURCE_ROOT, read_source
from tests.support import allow_tuning_overrides, move_to_test_device

FAMILIES = sorted(path.parent.name for path in Path(__file__).parent.glob("*/kernel_cases.py"))
# The name is the word before the last parenthesis that opens ahead of the body.
KERNEL_PATTERN = re.compile(r"__global__[^{]*?(\w+)\([^()]*\)\s*\{")
CUPY_OPTIONS = ["--std=c++17", "-ftz=true", "--device-as-default-execution-space"]
# Multiprocessors, and the shared bytes of a block and of a multiprocessor.
GPUS = {
    75: (40, 65536, 65536),
    80: (108, 166912, 167936),
    90: (132, 232448, 233472),
    120: (170, 101376, 102400),
}
# NVRTC has no offsetof; this is the intrinsic that it is defined by.
OFFSET_OF = "#define OFFSET_OF(field, ...) __INTADDR__(&((__VA_ARGS__*)0)->field)\n"


@pytest.fixture
def nvrtc():
    return pytest.importorskip("cupy_backends.cuda.libs.nvrtc", reason="NVRTC comes with CuPy")


def run_cases(family, copy_to_device):
    for name, case in vars(importlib.import_module(f"tests.{family}.kernel_cases")).items():
        if name.startswith("case_"):
            with allow_tuning_overrides() as override_tuning:
                case(copy_to_device, override_tuning)


def find_kernel_names(family):
    paths = (SOURCE_ROOT / family).glob("*.cu*")
    return {name for path in paths for name in KERNEL_PATTERN.findall(path.read_text())}


def get_kernel_name(instance):
    return instance.partition("<")[0]


def compile_source(nvrtc, source, arch, instance=None):
    """The error log, or None if the source compiles."""
    program = nvrtc.createProgram(source, "source.cu", [], [])
    try:
        if instance:
            nvrtc.addNameExpression(program, instance)
        nvrtc.compileProgram(program, [*CUPY_OPTIONS, f"-arch=sm_{arch}"])
    except nvrtc.NVRTCError:
        return nvrtc.getProgramLog(program)
    finally:
        nvrtc.destroyProgram(program)


def check_assertions(nvrtc, file, conditions, arch=90):
    assertions = "".join(f"static_assert({text}, {f'"{text}"'});\n" for text in sorted(conditions))
    return compile_source(nvrtc, read_source(file) + OFFSET_OF + assertions, arch)


def test_every_kernel_belongs_to_a_family_with_cases():
    paths = [path for path in SOURCE_ROOT.rglob("*.cu*") if "__global__" in path.read_text()]
    assert {path.parent.name for path in paths} <= set(FAMILIES)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_kernel_is_launched(family, cupy, monkeypatch):
    from cuops.cuda import compiler

    launched = set()
    load_instance = compiler._load_instance

    def load_and_record(file, instance, shared_bytes):
        kernel = load_instance(file, instance, shared_bytes)

        def launch_kernel(*args, **kwargs):
            launched.add(get_kernel_name(instance))
            kernel(*args, **kwargs)

        return launch_kernel

    monkeypatch.setattr(compiler, "_load_instance", load_and_record)
    # Without the pool, compute-sanitizer knows where each array ends.
    with cupy.cuda.using_allocator(None):
        run_cases(family, lambda x: move_to_test_device(x, "cuda"))
    assert launched >= find_kernel_names(family)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("arch", GPUS)
def test_kernels_compile_and_match_their_structs(arch, family, nvrtc, monkeypatch):
    """The cases run on NumPy arrays, while the CUDA planners record what they would load."""
    from cuops.cuda import compiler, device_properties, params

    instances = set()
    get_planner = Primitive.get_planner

    def get_combined_planner(primitive, backend):
        def plan_both(*args):
            get_planner(primitive, "cuda")(*args)
            return get_planner(primitive, "cpu")(*args)

        return plan_both

    properties = device_properties.DeviceProperties(arch, *GPUS[arch])
    monkeypatch.setattr(Primitive, "get_planner", get_combined_planner)
    monkeypatch.setattr(compiler, "_load_instance", lambda *args: instances.add(args[:2]))
    monkeypatch.setattr(device_properties, "_get_current_device", lambda: 0)
    monkeypatch.setattr(device_properties, "_query_properties", lambda _: properties)
    run_cases(family, lambda x: x)
    assert {get_kernel_name(instance) for _, instance in instances} >= find_kernel_names(family)
    if arch not in nvrtc.getSupportedArchs():
        pytest.skip(f"NVRTC {nvrtc.getVersion()} does not know sm_{arch}")
    for file, instance in sorted(instances):
        log = compile_source(nvrtc, read_source(file), arch, instance)
        assert log is None, f"{instance}:\n{log}"
    for file, conditions in params.STATIC_ASSERTIONS.items():
        if Path(file).parent.name in (family, "thread", "warp", "block"):
            log = check_assertions(nvrtc, file, conditions, arch)
            assert log is None, log


def test_a_struct_that_differs_from_its_declaration_fails_to_compile(nvrtc, monkeypatch):
    import collections

    import numpy as np

    from cuops.cuda import params

    monkeypatch.setattr(params, "STATIC_ASSERTIONS", collections.defaultdict(set))
    file = "thread/fast_divisor.cuh"
    struct = params.Struct(file, "FastDivisor<u64>", shift=np.uint32, reciprocal=np.uint64)
    assert "OFFSET_OF(shift" in check_assertions(nvrtc, file, params.STATIC_ASSERTIONS[file])
    with pytest.raises(TypeError, match="has the fields"):
        struct.pack(shift=1)
    with pytest.raises(OverflowError):
        struct.pack(shift=2**32, reciprocal=1)


def test_compile_errors_name_the_original_file_and_line(nvrtc):
    lines = (SOURCE_ROOT / "warp/reduce.cuh").read_text().splitlines()
    number = next(k for k, line in enumerate(lines, 1) if "shuffle_xor(" in line)
    source = read_source("block/reduce.cuh").replace("shuffle_xor(state", "@(state")
    assert f"warp/reduce.cuh({number})" in compile_source(nvrtc, source, 90)
