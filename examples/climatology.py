"""The monthly climatology of the Niño 1+2 sea surface temperature, and its anomalies.

The data are NOAA's ERSST.V3B monthly means from 1950 to 2010. They are in the public domain, and
ship with statsmodels. The same function runs on NumPy, CuPy and Dask arrays inside a `DataArray`.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr
from statsmodels.datasets import elnino

import cuops

MONTHS = np.arange(1, 13)
CHUNK_MONTHS = 100  # not whole years, so every calendar month spans chunks unevenly


def load_temperature() -> xr.DataArray:
    table = elnino.load_pandas().data.set_index("YEAR")
    time = pd.date_range(f"{table.index[0]:.0f}-01", periods=table.size, freq="MS")
    return xr.DataArray(table.to_numpy().ravel(), {"time": time}, "time")


def compute_climatology(field: xr.DataArray) -> xr.Dataset:
    """Each calendar month's mean and standard deviation, and each value's anomaly.

    `field` may have other dimensions than time. The results have its array type, lazy or not.
    """
    axis = field.get_axis_num("time")
    months = cuops.Segments.from_ids(field["time"].dt.month.to_numpy() - 1, len(MONTHS))
    mean = cuops.segment_reduce(field.data, months, "mean", axis=axis, skipna=True)
    std = cuops.segment_reduce(field.data, months, "std", axis=axis, skipna=True)
    anomaly = field.data - cuops.segment_expand(mean, months, axis=axis)
    dims = ["month" if dim == "time" else dim for dim in field.dims]
    variables = {"mean": (dims, mean), "std": (dims, std), "anomaly": (field.dims, anomaly)}
    return xr.Dataset(variables, {**field.coords, "month": MONTHS})


def compute_with_xarray(field: xr.DataArray) -> xr.Dataset:
    months = field.groupby("time.month")
    anomaly = (months - months.mean()).drop_vars("month")
    return xr.Dataset({"mean": months.mean(), "std": months.std(), "anomaly": anomaly})


def plot_climatology(field: xr.DataArray, result: xr.Dataset, output_path: str) -> None:
    figure, (cycle, series) = plt.subplots(
        1, 2, figsize=(12, 4), width_ratios=(1, 2.5), layout="constrained"
    )
    mean, std, anomaly = result["mean"], result["std"], result["anomaly"]
    cycle.plot(MONTHS, field.to_numpy().reshape(-1, len(MONTHS)).T, color="0.8", linewidth=0.5)
    cycle.errorbar(MONTHS, mean, std, color="black", capsize=3, zorder=3)
    cycle.set(title="each year, and mean ± std", ylabel="°C")
    cycle.set_xticks(MONTHS, list("JFMAMJJASOND"))
    series.fill_between(result["time"], anomaly.clip(min=0), color="tab:red", linewidth=0)
    series.fill_between(result["time"], anomaly.clip(max=0), color="tab:blue", linewidth=0)
    series.set(title="anomaly from the monthly mean", ylabel="°C")
    figure.suptitle("Niño 1+2 sea surface temperature (NOAA ERSST.V3B)")
    figure.savefig(output_path)


def main(output_path: str = "climatology.png") -> dict[str, xr.Dataset]:
    field = load_temperature()
    fields = {"NumPy": field}
    tensor = cuops.to_tensor(field.to_numpy())  # on the GPU, if one works
    if tensor.device != "cpu":
        fields["CuPy"] = field.copy(data=tensor.data)
    for name in list(fields):
        fields[f"Dask chunks of {name}"] = fields[name].chunk(time=CHUNK_MONTHS)

    expected = compute_with_xarray(field)
    results = {}
    for name, input_field in fields.items():
        results[name] = compute_climatology(input_field).compute().as_numpy()
        xr.testing.assert_allclose(results[name], expected, rtol=0, atol=1e-9)
        print(f"{name}: equal to xarray's groupby")
    anomaly = results["NumPy"]["anomaly"]
    print(f"largest anomaly: {anomaly.max():+.2f} °C in {anomaly.to_series().idxmax():%B %Y}")
    plot_climatology(field, results["NumPy"], output_path)
    return results


if __name__ == "__main__":
    main()
