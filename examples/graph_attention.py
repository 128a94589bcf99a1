"""A graph attention network that labels scikit-learn's digits from one label in ten."""

import matplotlib.pyplot as plt
from sklearn.datasets import load_digits

import cuops
from cuops import Segments, Tensor


def apply_attention(h: Tensor, weights: Tensor, sources: Segments, targets: Segments) -> Tensor:
    """One layer. Two extra columns of `weights` score a node as a source and as a target."""
    h = h @ weights
    scores = cuops.segment_expand(h[:, -2], sources) + cuops.segment_expand(h[:, -1], targets)
    attention = cuops.segment_softmax(scores.maximum(0.2 * scores), targets)
    # The (edges, features) messages are never materialized, forward or backward.
    return cuops.segment_reduce(h[:, :-2], targets, "sum", index=sources, weights=attention)


def main(
    stride: int = 1, output_path: str = "graph_attention.png", steps: int = 150
) -> list[float]:
    digits = load_digits()
    x = cuops.to_tensor(digits.data[::stride] / 16, "float32")
    x, labels = x - x.mean(axis=0), cuops.to_tensor(digits.target[::stride])
    node_count, degree = len(x), 8

    # Each node has edges from its nearest neighbours. Both groupings are built once.
    neighbours = cuops.topk((x * x).sum(axis=1) - 2 * x @ x.T, degree, largest=False).indices
    sources = Segments.from_ids(neighbours.reshape(-1), node_count)
    targets = Segments.from_lengths([degree] * node_count)
    cuops.seed(0)
    layers = [cuops.randn(shape) * 0.2 for shape in [(64, 32 + 2), (32, 10 + 2)]]
    for weights in layers:
        weights.stop_gradient = False

    @cuops.jit.to_static(cuda_graph=True)
    def compute_step(labelled: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        hidden = apply_attention(x, layers[0], sources, targets).maximum(0)
        logits = apply_attention(hidden, layers[1], sources, targets)
        logits = logits - logits.amax(axis=1, keepdim=True)
        losses = logits.exp().sum(axis=1).log() - logits.take_along_axis(labels[:, None], 1)[:, 0]
        loss = losses[labelled].mean()
        accuracy = (logits.argmax(axis=1) == labels)[node_count // 10 :].mean()
        return loss, accuracy, cuops.grad(loss, layers)

    labelled, history = cuops.arange(node_count // 10), []
    for _ in range(steps):
        loss, accuracy, grads = compute_step(labelled)
        history.append((loss.item(), accuracy.item()))
        with cuops.no_grad():
            for weights, grad in zip(layers, grads, strict=True):
                weights -= 0.5 * grad

    print(f"{history[-1][1]:.1%} of the unlabelled digits are classified correctly, on {x.device}")
    figure, axis = plt.subplots(layout="constrained")
    axis.plot(history, label=["loss on the labelled digits", "accuracy on the others"])
    axis.set(xlabel="step")
    axis.legend()
    figure.savefig(output_path)
    return [accuracy for _, accuracy in history]


if __name__ == "__main__":
    main()
