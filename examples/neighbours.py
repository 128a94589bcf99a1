"""k-nearest neighbours on the UCI handwritten digits that ship in scikit-learn."""

import matplotlib.pyplot as plt
from sklearn.datasets import load_digits

import cuops


def main(stride: int = 1, output_path: str = "neighbours.png", k: int = 5) -> float:
    digits = load_digits()
    images = cuops.to_tensor(digits.data[::stride], "float32")
    labels = cuops.to_tensor(digits.target[::stride])
    references, queries = images[::2], images[1::2]

    # The squared norm of a query is constant across references, so it is omitted.
    distances = (references * references).sum(axis=1) - 2 * queries @ references.T
    nearest = cuops.topk(distances, k, largest=False).indices
    votes = cuops.scatter_reduce(cuops.zeros([len(queries), 10]), 1, labels[::2][nearest], 1, "sum")
    accuracy = (votes.argmax(axis=1) == labels[1::2]).mean().item()

    print(f"{accuracy:.1%} of {len(queries)} digits are recognised, on {images.device}")
    plotted_images = cuops.concat([queries[:12, None], references[nearest[:12]]], axis=1)
    figure, axes = plt.subplots(k + 1, 12, figsize=(9, 5))
    for axis, image in zip(axes.T.flat, plotted_images.reshape(-1, 8, 8), strict=True):
        axis.imshow(image, "gray_r")
        axis.set_axis_off()
    figure.suptitle(f"queries (top row) and their {k} nearest neighbours")
    figure.savefig(output_path)
    return accuracy


if __name__ == "__main__":
    main()
