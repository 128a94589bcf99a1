"""The compiled graph network of `examples/train_gnn.py`."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("sklearn")
from examples import train_gnn  # noqa: E402


def test_full_size_accuracy():
    losses, accuracy = train_gnn.main(step_count=25, backend="aot_eager", device="cpu")
    assert losses[-1] < 0.1 * losses[0]
    assert accuracy > 0.9


def scatter_densely(src, index, dim, dim_size, reduce="sum"):
    is_member = (index == torch.arange(dim_size, device=src.device)[:, None])[..., None]
    if reduce == "max":
        return torch.where(is_member, src, -torch.inf).max(dim=1).values
    return (is_member * src).sum(dim=1)


def compute_softmax_densely(src, index, dim, dim_size):
    return src.exp() / scatter_densely(src.exp(), index, dim, dim_size)[index]


def test_losses_match_dense_aggregations(device, monkeypatch):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no GPU")
    torch.compiler.reset()
    options = {"step_count": 3, "stride": 40, "backend": "aot_eager", "device": device}
    actual, _ = train_gnn.main(**options)
    monkeypatch.setattr(train_gnn, "scatter", scatter_densely)
    monkeypatch.setattr(train_gnn, "scatter_softmax", compute_softmax_densely)
    with torch.compiler.set_stance("force_eager"):
        expected, _ = train_gnn.main(**options)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
