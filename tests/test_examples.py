"""The examples, at full size on the CPU and reduced on both devices."""

import importlib

import numpy as np
import pytest

import cuops

for library in ("matplotlib", "skimage", "sklearn"):
    pytest.importorskip(library)


@pytest.fixture
def run_example(tmp_path):
    def main(name, device, **options):
        output_path = tmp_path / f"{name}-{device}.png"
        with cuops.device(device):
            options["output_path"] = output_path
            result = importlib.import_module(f"examples.{name}").main(**options)
        assert output_path.read_bytes().startswith(b"\x89PNG")
        return result

    return main


def test_full_size_results(run_example):
    assert run_example("stereo", "cpu")[0] > 0.74
    assert 3000 < len(run_example("voxels", "cpu")) < 30_000
    assert run_example("neighbours", "cpu") > 0.97
    assert run_example("graph_attention", "cpu")[-1] > 0.8


def test_cpu_and_cuda_results_match(run_example, cupy):
    def run_on_both_devices(name, **options):
        return [run_example(name, device, **options) for device in ("cpu", "cuda")]

    np.testing.assert_equal(*run_on_both_devices("stereo", stride=6))
    np.testing.assert_equal(*run_on_both_devices("neighbours", stride=4))
    voxels = [
        np.sort(result, 0) for result in run_on_both_devices("voxels", stride=50, resolution=12)
    ]
    np.testing.assert_allclose(*voxels, atol=1e-4)
    np.testing.assert_allclose(
        *run_on_both_devices("graph_attention", stride=7, steps=4), atol=0.02
    )
