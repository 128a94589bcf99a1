"""Depth from the Middlebury motorcycle pair (Scharstein et al., 2014) that ships in scikit-image.

All arithmetic is in integers, so every device gives the same image.
"""

import argparse
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from skimage import data

import cuops
from cuops import Tensor


def make_shifted_indices(extent: int, shifts: range) -> Tensor:
    """For each shift, the indices along an axis plus that shift, clamped to [0, extent)."""
    indices = cuops.to_tensor(list(shifts))[:, None] + cuops.arange(extent)
    return indices.maximum(0).minimum(extent - 1)


def compute_horizontal_gradient(image: np.ndarray) -> Tensor:
    """The clipped central difference of brightness, which is robust to exposure differences."""
    grey = cuops.to_tensor(image).mean(-1, dtype="int16")
    before, _, after = make_shifted_indices(grey.shape[1], range(-1, 2))
    return (grey[:, after] - grey[:, before]).maximum(-15).minimum(15)


def match_blocks(left: Tensor, right: Tensor, disparity_count: int, radius: int) -> Tensor:
    """The disparity that minimizes the sum of absolute differences in each pixel's window."""
    height, width = left.shape
    shifted_columns = make_shifted_indices(width, range(0, -disparity_count, -1))
    cost: Any = abs(left[:, None] - right[:, shifted_columns])
    window = range(-radius, radius + 1)
    cost = sum(cost[rows] for rows in make_shifted_indices(height, window))
    cost = sum(cost[..., columns] for columns in make_shifted_indices(width, window))
    return cuops.min_with_index(cost, axis=1).indices.astype("int16")


def apply_median_filter(image: Tensor, radius: int) -> Tensor:
    height, width = image.shape
    window = range(-radius, radius + 1)
    rows, columns = make_shifted_indices(height, window), make_shifted_indices(width, window)
    patches = image[rows.T][..., columns.T]
    patches = patches.transpose([0, 2, 1, 3]).reshape(height, width, -1)
    return cuops.sort(patches)[..., patches.shape[-1] // 2]


def warp_image(colours: Tensor, disparity: Tensor) -> Tensor:
    """Reproject the left image to the right camera, with the largest disparity as z-buffer."""
    width = disparity.shape[1]
    columns = cuops.arange(width)
    target = cuops.where(columns >= disparity, columns - disparity, width)
    out_of_range = cuops.full_like(disparity, width)
    nearest = cuops.scatter_reduce(
        out_of_range, 1, target, disparity, "amax", include_self=False, mode="drop"
    )
    return cuops.take_along_axis(colours, (columns + nearest)[..., None], 1, mode="drop")


def main(stride: int = 1, output_path: str = "stereo.png") -> tuple[float, np.ndarray, np.ndarray]:
    left, right, ground_truth = (image[::stride, ::stride] for image in data.stereo_motorcycle())
    left_gradient, right_gradient = map(compute_horizontal_gradient, (left, right))
    disparity = match_blocks(left_gradient, right_gradient, 64 // stride, max(4 // stride, 1))
    disparity = apply_median_filter(disparity, 2)
    estimate, warped = disparity.numpy(), warp_image(cuops.to_tensor(left), disparity).numpy()

    accuracy = float(np.mean(abs(estimate - ground_truth / stride)[np.isfinite(ground_truth)] <= 2))
    print(f"{accuracy:.1%} of the pixels are within 2 of the ground truth, on {disparity.device}")
    figure, axes = plt.subplots(2, 2, figsize=(11, 8), layout="constrained")
    panels = {"left": left, "warped": warped, "disparity": estimate, "truth": ground_truth / stride}
    for axis, (title, image) in zip(axes.flat, panels.items(), strict=True):
        axis.imshow(image, vmin=0, vmax=64 / stride)
        axis.set(title=title, xticks=[], yticks=[])
    figure.savefig(output_path)
    return accuracy, estimate, warped


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shrink", type=int, default=1, help="use every Nth row and column")
    main(parser.parse_args().shrink)
