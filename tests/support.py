"""Inputs and comparisons that the tests share."""

import contextlib

import ml_dtypes
import numpy as np
import pytest

from cuops.core.primitive import clear_plans

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [np.dtype("float16"), BFLOAT16, np.dtype("float32"), np.dtype("float64")]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
REALS = [np.dtype(bool), *INTEGERS, *FLOATS]
TOLERANCE = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 2e-5, "float64": 1e-12}
TOLERANCE |= {"complex64": 2e-5, "complex128": 1e-12}


def make_sample(shape, dtype="float32", seed=0, specials=False):
    """Random values. With `specials`, a third of them are ties, limits, zeros and NaNs."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind == "c":
        return np.asarray(rng.normal(size=shape) + 1j * rng.normal(size=shape), dtype)
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        x = np.asarray(rng.integers(info.min, info.max, shape, dtype, endpoint=True))
    else:
        x = np.asarray(rng.normal(size=shape)).astype(dtype)
    if specials:
        is_special = np.asarray(rng.random(shape) < 1 / 3)
        x[is_special] = rng.choice(get_special_values(dtype), is_special.sum())
    return x


def get_special_values(dtype):
    if dtype.kind in "iu":
        return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1], dtype)
    smallest, largest = ml_dtypes.finfo(dtype).smallest_subnormal, ml_dtypes.finfo(dtype).max
    values = np.array([0.0, 1.0, np.inf, np.nan, smallest, largest], dtype)
    return np.concatenate([values, -values])


def iterate_views(x):
    """Arrays equal to `x` with other layouts, by name."""
    yield "fortran", x.T.copy().T
    yield "reversed", np.flip(np.flip(x).copy()) if x.ndim else x
    yield "strided", np.stack([x, x], -1)[..., 0]
    yield "offset", np.concatenate([np.zeros(1, x.dtype), x.ravel()])[1:].reshape(x.shape)
    padded_bytes = np.concatenate([np.zeros(1, "u1"), x.ravel().view("u1")])
    yield "unaligned", padded_bytes[1:].view(x.dtype).reshape(x.shape)


def move_to_test_device(x, device):
    """`x` on a device, keeping its strides and its offset from its allocation."""
    if device == "cpu" or not isinstance(x, np.ndarray):
        return x
    import cupy

    if not x.size:
        return cupy.empty(x.shape, x.dtype)
    owner = x
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if not (owner.flags.c_contiguous or owner.flags.f_contiguous):
        return cupy.asarray(x)
    memory = cupy.asarray(owner.ravel("K").view("u1")).data
    return cupy.ndarray(x.shape, x.dtype, memory + (x.ctypes.data - owner.ctypes.data), x.strides)


def copy_to_host(x):
    if hasattr(x, "get"):
        return x.get()
    return x.numpy() if hasattr(x, "numpy") else x


def assert_identical(actual, expected):
    """The same shape, dtype and bits; also for tuples of results."""
    for actual_array, expected_array in _iterate_pairs(actual, expected):
        bits = f"u{min(expected_array.itemsize, 8)}"
        np.testing.assert_array_equal(
            actual_array.ravel().view(bits), expected_array.ravel().view(bits)
        )


def assert_equal(actual, expected):
    """The same values, with either zero and any NaN allowed."""
    for actual_array, expected_array in _iterate_pairs(actual, expected):
        np.testing.assert_array_equal(
            _make_comparable(actual_array), _make_comparable(expected_array)
        )


def assert_close(actual, expected, scale=1.0):
    """Equal to the dtype's rounding, relative to each value or to `scale`; exact for integers."""
    for actual_array, expected_array in _iterate_pairs(actual, expected):
        if tolerance := TOLERANCE.get(expected_array.dtype.name):
            actual_array, expected_array = (
                _make_comparable(actual_array),
                _make_comparable(expected_array),
            )
            np.testing.assert_allclose(actual_array, expected_array, tolerance, tolerance * scale)
        else:
            np.testing.assert_array_equal(actual_array, expected_array)


def _make_comparable(x):
    with np.errstate(invalid="ignore"):
        return x.astype("float64") if x.dtype in FLOATS else x


def _iterate_pairs(actual, expected):
    if not isinstance(expected, tuple):
        actual, expected = (actual,), (expected,)
    for actual_array, expected_array in zip(actual, expected, strict=True):
        actual_array, expected_array = copy_to_host(actual_array), np.asarray(expected_array)
        assert isinstance(actual_array, np.ndarray)
        assert (actual_array.shape, actual_array.dtype) == (
            expected_array.shape,
            expected_array.dtype,
        )
        yield actual_array, expected_array


@contextlib.contextmanager
def allow_tuning_overrides():
    """Yields `override_tuning(module, NAME=value)`, which lets small inputs reach every path."""
    with pytest.MonkeyPatch.context() as patch:

        def override_tuning(module, **values):
            for name, value in values.items():
                patch.setattr(module, name, value)
            clear_plans()

        clear_plans()
        try:
            yield override_tuning
        finally:
            clear_plans()
