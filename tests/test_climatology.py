"""The climatology example, against xarray's groupby."""

import numpy as np
import pytest

import cuops

for library in ("dask", "matplotlib", "statsmodels"):
    pytest.importorskip(library)
xr = pytest.importorskip("xarray")

from examples import climatology  # noqa: E402


def test_main_finds_the_el_nino_of_1983(tmp_path, device):
    output_path = tmp_path / "climatology.png"
    with cuops.device(device):
        results = climatology.main(output_path)
    assert output_path.read_bytes().startswith(b"\x89PNG")
    array_types = ["NumPy"] if device == "cpu" else ["NumPy", "CuPy"]
    assert list(results) == array_types + [f"Dask chunks of {name}" for name in array_types]
    for result in results.values():
        assert result["anomaly"].to_series().idxmax().year == 1983
        assert result["mean"].to_series().idxmax() == 3


@pytest.mark.parametrize("chunks", [None, {"station": 2, "time": 50}], ids=["numpy", "dask"])
def test_field_with_nans_and_time_on_the_last_axis(chunks):
    rng = np.random.default_rng(0)
    field = xr.DataArray([0.5, 1, 2], dims="station") * climatology.load_temperature()
    field = field.where(rng.random(field.shape) > 0.2)
    result = climatology.compute_climatology(field.chunk(chunks) if chunks else field)
    assert bool(result.chunks) == bool(chunks)
    expected = climatology.compute_with_xarray(field).transpose("station", ...)
    xr.testing.assert_allclose(result.compute(), expected)
