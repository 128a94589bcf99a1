"""A PyTorch graph network with `cuops.torch_scatter` aggregations, trained under `torch.compile`.

It labels scikit-learn's digits from one label in ten, on their nearest-neighbour graph.
"""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import cuops
from cuops.torch_scatter import scatter, scatter_softmax


class AggregationLayer(nn.Module):
    """Combines each node's features with an attention-weighted sum and a maximum of messages."""

    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__()
        self.message = nn.Linear(input_size, output_size)
        self.score = nn.Linear(output_size, 1, bias=False)
        self.update = nn.Linear(input_size + 2 * output_size, output_size)

    def forward(self, x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        # `dim_size` makes the result's shape independent of the data, which `fullgraph` needs.
        node_count = x.shape[0]
        messages = self.message(x)[sources]
        attention = scatter_softmax(self.score(messages), targets, dim=0, dim_size=node_count)
        total = scatter(attention * messages, targets, dim=0, dim_size=node_count)
        maximum = scatter(messages, targets, dim=0, dim_size=node_count, reduce="max")
        return self.update(torch.cat([x, total, maximum], dim=1))


class GraphNetwork(nn.Module):
    def __init__(self, feature_count: int, hidden_size: int, class_count: int) -> None:
        super().__init__()
        self.hidden = AggregationLayer(feature_count, hidden_size)
        self.output = AggregationLayer(hidden_size, class_count)

    def forward(self, x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        return self.output(self.hidden(x, sources, targets).relu(), sources, targets)


def build_edges(x: Tensor, neighbour_count: int) -> tuple[Tensor, Tensor]:
    """The sources and targets of edges in both directions between nearest neighbours."""
    distances = torch.cdist(x, x).fill_diagonal_(torch.inf)
    neighbours = cuops.topk(distances, neighbour_count, largest=False).indices.flatten()
    nodes = torch.arange(len(x), device=x.device).repeat_interleave(neighbour_count)
    return torch.cat([neighbours, nodes]), torch.cat([nodes, neighbours])


def main(
    step_count: int = 60, stride: int = 1, backend: str = "inductor", device: str | None = None
) -> tuple[list[float], float]:
    """Train on every `stride`-th digit. Returns each step's loss, and the test accuracy."""
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    digits = load_digits()
    x = torch.tensor(digits.data[::stride] / 16, dtype=torch.float32, device=device)
    x, labels = x - x.mean(dim=0), torch.tensor(digits.target[::stride], device=device)
    sources, targets = build_edges(x, neighbour_count=5)
    is_labelled = torch.arange(len(x), device=device) % 10 == 0

    torch.manual_seed(0)
    model = GraphNetwork(x.shape[1], hidden_size=32, class_count=10).to(device)
    compiled_model = torch.compile(model, fullgraph=True, backend=backend)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-3)
    losses = []
    for _ in range(step_count):
        optimizer.zero_grad()
        logits = compiled_model(x, sources, targets)
        loss = nn.functional.cross_entropy(logits[is_labelled], labels[is_labelled])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    with torch.no_grad():
        is_correct = model(x, sources, targets).argmax(dim=1) == labels
    accuracy = is_correct[~is_labelled].float().mean().item()
    print(f"{accuracy:.1%} of the unlabelled digits are classified correctly, on {device}")
    return losses, accuracy


if __name__ == "__main__":
    main()
