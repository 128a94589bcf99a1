"""Static programs: declare inputs, record ops on them, and run the result many times."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cuops.autograd.tensor import Tensor
from cuops.core.arrays import is_cupy
from cuops.core.context import override_context
from cuops.core.devices import move_to_device, resolve_device, use_device
from cuops.core.dispatch import get_concrete_array, is_operand, unwrap_operand, validate_operand
from cuops.core.dtypes import can_cast
from cuops.core.spec import Array
from cuops.core.types import DTypeLike
from cuops.graph.inputs import InputSpec, require_match
from cuops.graph.program import Program, Symbol, current_program
from cuops.graph.schedule import make_schedule

__all__ = ["Executor", "InputSpec", "Program", "data", "program_guard"]

_MAX_SCHEDULES_PER_EXECUTOR = 16


def program_guard(
    main: Program, startup: Program | None = None
) -> contextlib.AbstractContextManager[None]:
    """A `with` block inside which `data` adds inputs to a program.

    Args:
        main: The program.
        startup: Accepted for PaddlePaddle's signature, and unused.
    """
    if not isinstance(main, Program):
        raise TypeError(f"program_guard needs a Program, not {type(main).__name__}")
    return override_context(current_program, main)


def data(name: str, shape: Sequence[int | None], dtype: DTypeLike = "float32") -> Tensor:
    """A symbolic input of the current program.

    Args:
        name: Its key in `feed`.
        shape: Its extents; None or -1 is unknown.
        dtype: Its dtype.

    Returns:
        A `Tensor` with no value. Ops on it are recorded.

    Raises:
        ValueError: The program already has an input of this name.
    """
    spec = InputSpec(shape, dtype)
    return Tensor(current_program.get()._add_input(name, spec.shape, spec.dtype))


class Executor:
    """Runs programs.

    Args:
        place: "cpu", "cuda" or "cuda:N"; by default the default device.
    """

    def __init__(self, place: str | None = None) -> None:
        self._place = place
        self._get_schedule = functools.lru_cache(_MAX_SCHEDULES_PER_EXECUTOR)(make_schedule)

    def run(
        self,
        program: Program | None = None,
        feed: Mapping[str, Any] | None = None,
        fetch_list: Sequence[Array] | None = None,
    ) -> list[np.ndarray]:
        """Compute tensors of a program.

        Args:
            program: By default the current program.
            feed: Values by input name. Only inputs that the fetches depend on are needed.
            fetch_list: The tensors to compute.

        Returns:
            A list of NumPy arrays.

        Raises:
            ValueError: An input is missing, or has the wrong shape or dtype.

        Example:
            >>> with cuops.static.program_guard(cuops.static.Program()):
            ...     top = cuops.static.data("x", [None]).max()
            ...     cuops.static.Executor().run(feed={"x": [1, 4]}, fetch_list=[top])
            [array(4., dtype=float32)]
        """
        program = current_program.get() if program is None else program
        requested = [fetch_list] if is_operand(fetch_list) else fetch_list or []
        fetches = [unwrap_operand(validate_operand(item, "a fetch")) for item in requested]
        symbols = tuple(x for x in fetches if type(x) is Symbol)
        schedule, inputs, constants = self._get_schedule(program, symbols)
        device = resolve_device(self._place)
        arrays = [move_to_device(_get_fed_array(feed or {}, symbol), device) for symbol in inputs]
        with use_device(device):
            computed = iter(schedule.compute_outputs(arrays + constants.get_arrays(device)))
        results = [next(computed) if type(x) is Symbol else x for x in fetches]
        return [x.get() if is_cupy(x) else np.array(x) for x in results]


def _get_fed_array(feed: Mapping[str, Any], symbol: Symbol) -> Array:
    name = f"the input {symbol.name!r}"
    if symbol.name not in feed:
        raise ValueError(f"{name} is needed, but is not in feed")
    value = feed[symbol.name]
    if type(value) in (list, tuple, bool, int, float, complex):
        fits = can_cast(np.array(value).dtype, symbol.dtype)
        value = np.array(value, symbol.dtype if fits else None)
    array = get_concrete_array(value, name)
    require_match(array, symbol, name)
    return array
