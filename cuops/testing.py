"""Helpers for the tests of code that uses cuops. This module needs pytest."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pytest

from cuops.autograd.gradients import grad
from cuops.autograd.tensor import Tensor
from cuops.core import devices
from cuops.core.arrays import CPU, format_device, get_device_id
from cuops.core.dispatch import get_concrete_array
from cuops.core.dtypes import is_float
from cuops.creation import to_tensor

__all__ = ["check_gradients", "device"]

_CHOSEN = os.environ.get("CUOPS_DEVICE")


@pytest.fixture(params=[_CHOSEN] if _CHOSEN else ["cpu", "cuda"])
def device(request: pytest.FixtureRequest) -> Iterator[str]:
    """A fixture that runs a test once on each device, as the default for new tensors.

    The "cuda" run is skipped, with the reason, where no GPU works. `CUOPS_DEVICE` selects one
    device, and then a missing GPU fails the test.
    """
    if request.param == "cuda" and not _CHOSEN and (reason := devices.diagnose_gpu()):
        pytest.skip(reason)
    with devices.device(request.param):
        yield request.param


def check_gradients(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    order: int = 1,
    *,
    step: float = 1e-6,
    tolerance: float = 1e-5,
    directions: int = 2,
    seed: int = 0,
) -> None:
    """Compare the gradients of `function(*inputs)` with central finite differences in float64.

    Args:
        function: Takes tensors, and returns a tensor or a tuple whose float items count.
        inputs: Float arrays or tensors, further than `step` from ties and other non-differentiable
            points. They are checked on their own device.
        order: The highest order of derivative to check.
        step: The step of the differences.
        tolerance: The relative error that is allowed.
        directions: The number of random directions for each input.
        seed: The seed of those directions.

    Raises:
        AssertionError: A derivative differs.

    Example:
        >>> cuops.testing.check_gradients(cuops.sort, [np.array([2.0, 1.0])], order=2)
    """
    if order < 1 or directions < 1 or not inputs:
        raise ValueError(
            "check_gradients needs values least one input, one order and one direction"
        )
    arrays = [get_concrete_array(x, "an input") for x in inputs]
    if not all(is_float(array.dtype) for array in arrays):
        raise TypeError("every input must be a float array; close over the others")
    device_name, rng = format_device(get_device_id(arrays[0])), np.random.default_rng(seed)
    point = [devices.move_to_device(array, CPU).astype(np.float64) for array in arrays]

    def evaluate_function(f: Callable[..., Any], values: Sequence[np.ndarray]) -> list[np.ndarray]:
        tensors = [to_tensor(x, device=device_name, stop_gradient=False) for x in values]
        return [y.numpy() for y in _select_float_results(f(*tensors))]

    for current_order in range(1, order + 1):
        weights = [rng.uniform(0.5, 1.5, y.shape) for y in evaluate_function(function, point)]
        if not weights:
            raise ValueError("the function returns no float tensor")
        derivative = _make_weighted_gradient(function, len(point))
        analytic = evaluate_function(derivative, point + weights)
        for k in [*range(len(point))] * directions:
            direction = rng.uniform(-1, 1, point[k].shape)
            above, below = (
                evaluate_function(function, [*point[:k], point[k] + h * direction, *point[k + 1 :]])
                for h in (step, -step)
            )
            numerical = sum(map(_sum_weighted_change, weights, above, below)) / (2 * step)
            predicted = np.sum(analytic[k] * direction)
            if not abs(predicted - numerical) <= tolerance * (
                1 + np.abs(analytic[k] * direction).sum()
            ):
                raise AssertionError(
                    f"at order {current_order}, a directional derivative of input {k} is "
                    f"{predicted:.8g}, but finite differences give {numerical:.8g}"
                )
        # The weights become inputs too: a linear op's higher derivatives depend on nothing else.
        function, point = derivative, point + weights


def _sum_weighted_change(weight: np.ndarray, above: np.ndarray, below: np.ndarray) -> float:
    changed = above != below  # leaves out the infinite values of empty segments
    return np.sum(weight[changed] * (above[changed] - below[changed]))


def _make_weighted_gradient(
    function: Callable[..., Any], count: int
) -> Callable[..., list[Tensor]]:
    def compute_derivative(*tensors: Tensor) -> list[Tensor]:
        inputs, weights = tensors[:count], tensors[count:]
        outputs = _select_float_results(function(*inputs))
        grads = grad(outputs, inputs, weights, create_graph=True, allow_unused=True)
        return [x.detach() * 0 if g is None else g for x, g in zip(inputs, grads, strict=True)]

    return compute_derivative


def _select_float_results(results: Any) -> list[Tensor]:
    listed = results if isinstance(results, tuple | list) else [results]
    return [y for y in listed if is_float(y.dtype)]
