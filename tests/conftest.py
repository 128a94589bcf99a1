import collections
import functools
import gc
import importlib.util
import os

import hypothesis
import pytest

from cuops.core import devices
from cuops.testing import device  # noqa: F401
from tests.cpu_support import thresholds  # noqa: F401
from tests.support import allow_tuning_overrides, move_to_test_device


@pytest.fixture
def copy_to_device(device):  # noqa: F811
    """Copies a NumPy array to the test's device, with the same strides."""
    return functools.partial(move_to_test_device, device=device)


@pytest.fixture
def cupy():
    """CuPy, for a test that requires a GPU."""
    requested_device = os.environ.get("CUOPS_DEVICE")
    if requested_device == "cpu" or (not requested_device and devices.diagnose_gpu()):
        pytest.skip(devices.diagnose_gpu() or "CUOPS_DEVICE=cpu")
    devices.resolve_device("cuda")
    import cupy

    return cupy


@pytest.fixture
def gpusim(cupy):
    """The simulator's counters."""
    return pytest.importorskip("gpusim", reason="counting needs the GPU simulator")


@pytest.fixture(scope="session", autouse=True)
def mock_cublas_version():
    """CuPy 14.3 asks for it before a batched matmul, and the simulator's cuBLAS lacks the call."""
    if importlib.util.find_spec("gpusim"):
        importlib.import_module("cupy")
        importlib.import_module("cupy_backends.cuda.libs.cublas").getVersion = lambda _: 130100


@pytest.fixture
def sm_90(cupy):
    """Skips below sm_90: instruction counts depend on the architecture and shared memory."""
    if int(cupy.cuda.Device().compute_capability) < 90:
        pytest.skip("the targets are for sm_90")


@pytest.fixture
def disable_gc():
    """Collects garbage once, then disables the collector, for a test that measures memory."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def override_tuning():
    with allow_tuning_overrides() as override:
        yield override


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="try every dtype on the GPU too")
    parser.addoption("--examples", type=int, help="fresh examples for each property test")


def pytest_configure(config):
    count = config.getoption("examples")
    hypothesis.settings.register_profile(
        "cuops",
        # On a GPU nearly every early example compiles a kernel.
        max_examples=count or (12 if os.environ.get("CUOPS_DEVICE") == "cuda" else 60),
        derandomize=not count,
        database=None,
        deadline=None,
        print_blob=True,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("cuops")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if not {"device", "cupy"}.intersection(item.fixturenames):
            item.add_marker("host")


def pytest_terminal_summary(terminalreporter):
    """One line per reason for skipping, where `-rs` would print one per test."""
    skipped = terminalreporter.stats.get("skipped", [])
    for reason, count in collections.Counter(report.longrepr[2] for report in skipped).items():
        terminalreporter.write_line(f"{count} {reason.replace('Skipped', 'skipped', 1)}")
