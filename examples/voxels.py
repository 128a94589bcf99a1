"""Voxel pooling of the point cloud behind scikit-image's Middlebury motorcycle pair."""

import matplotlib.pyplot as plt
import numpy as np
from skimage import data

import cuops

# The cameras' calibration, from the documentation of `skimage.data.stereo_motorcycle`.
FOCAL_LENGTH = 994.978
PRINCIPAL_POINT = (311.193, 254.877)
PRINCIPAL_POINT_OFFSET = 31.086
BASELINE = 0.193


def load_point_cloud(stride: int) -> np.ndarray:
    """Every `stride`-th pixel of known depth: x, y and z in metres, then red, green and blue."""
    image, _, disparity = data.stereo_motorcycle()
    rows, columns = (axis[::stride] for axis in np.nonzero(np.isfinite(disparity)))
    z = BASELINE * FOCAL_LENGTH / (disparity[rows, columns] + PRINCIPAL_POINT_OFFSET)
    x = (columns - PRINCIPAL_POINT[0]) * z / FOCAL_LENGTH
    y = (PRINCIPAL_POINT[1] - rows) * z / FOCAL_LENGTH
    return np.column_stack([x, y, z, image[rows, columns] / 255])


def pool_voxels(points: cuops.Tensor, resolution: int) -> cuops.Tensor:
    """The mean of the points in each occupied voxel, in order of decreasing depth."""
    low, high = points[:, :3].aminmax(axis=0)
    scaled = (points[:, :3] - low) / (high - low).max() * resolution
    x, y, z = scaled.astype("int32").minimum(resolution - 1).T
    return cuops.segment_reduce(points, cuops.Segments.from_keys(-z, y, x), "mean")


def plot_voxels(voxels: np.ndarray, output_path: str) -> None:
    figure, (front, top) = plt.subplots(1, 2, figsize=(12, 5), layout="constrained")
    for axes, vertical_axis, title in [(front, 1, "front view"), (top, 2, "top view")]:
        colors = voxels[:, 3:].clip(0, 1)
        axes.scatter(voxels[:, 0], voxels[:, vertical_axis], 18, colors, marker="s")
        axes.set(title=title, aspect="equal", xlabel="metres")
    figure.savefig(output_path)


def main(stride: int = 1, output_path: str = "voxels.png", resolution: int = 96) -> np.ndarray:
    points = cuops.to_tensor(load_point_cloud(stride), "float32")
    voxels = pool_voxels(points, resolution).numpy()
    print(f"{len(points)} points pooled into {len(voxels)} voxels, on {points.device}")
    plot_voxels(voxels, output_path)
    return voxels


if __name__ == "__main__":
    main()
