"""One row per op and option. The shared tests run every row on every device and in every mode."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

import cuops
from cuops import Segments
from tests import reference
from tests.support import FLOATS, REALS, assert_close, assert_equal, assert_identical, make_sample

ROW_COUNT = 23
OFFSETS = [0, 0, 4, 5, 5, 17, ROW_COUNT, ROW_COUNT]
SEGMENT_COUNT = len(OFFSETS) - 1
# -1 and 9 are dropped.
IDS = np.random.default_rng(1).choice([-1, 0, 1, 3, 3, 3, 4, 6, 9], ROW_COUNT)
GROUPINGS = {
    "offsets": (lambda: Segments.from_offsets(OFFSETS), reference.group_by_offsets(OFFSETS)),
    "ids": (
        lambda: Segments.from_ids(IDS, SEGMENT_COUNT, mode="drop"),
        reference.group_by_ids(IDS, SEGMENT_COUNT),
    ),
}
SHAPE_3D = (5, 7, 6)
INDEX = np.random.default_rng(2).integers(-7, 5, (5, 11, 4))
ROW_INDEX = np.broadcast_to(np.random.default_rng(3).integers(0, 9, (ROW_COUNT, 1)), (ROW_COUNT, 8))


@dataclass
class Op:
    name: str
    call: Callable  # takes one array of each shape
    expected: Callable
    shapes: list
    compare: Callable = assert_identical
    dtypes: list = field(default_factory=lambda: REALS)
    differentiable: bool = True
    lazy: bool = True  # works on Dask arrays chunked along every axis

    def inputs(self, dtype="float32", specials=None):
        """One array per shape. `specials` defaults to True for ops that do no arithmetic."""
        specials = self.compare is not assert_close if specials is None else specials
        return [make_sample(shape, dtype, k, specials) for k, shape in enumerate(self.shapes)]

    def __str__(self):
        return self.name


def _get_comparison(reduction):
    return assert_equal if reduction in ("amin", "amax") else assert_close


def _iterate_reduce_ops():
    for name, reduction, axis, keepdim in [
        ("sum", "sum", 1, False),
        ("sum", "sum", None, False),
        ("mean", "mean", (0, 2), True),
        ("mean", "mean", -1, False),
        ("min", "amin", 0, True),
        ("max", "amax", None, False),
        ("amin", "amin", (1, 2), False),
        ("amax", "amax", (), False),
    ]:
        call = partial(getattr(cuops, name), axis=axis, keepdim=keepdim)
        expected = partial(reference.reduce, reduction=reduction, axis=axis, keepdim=keepdim)
        yield Op(f"{name}-{axis}", call, expected, [SHAPE_3D], _get_comparison(reduction))
    yield Op(
        "aminmax",
        lambda x: cuops.aminmax(x, 1),
        lambda x: (reference.reduce(x, "amin", 1), reference.reduce(x, "amax", 1)),
        [SHAPE_3D],
        assert_equal,
    )
    for call, largest, axis in [
        (cuops.min_with_index, False, 0),
        (cuops.max_with_index, True, None),
        (cuops.compat.max, True, 2),
    ]:
        expected = partial(reference.arg_reduce, largest=largest, axis=axis)
        yield Op(f"{call.__name__}-dim-{axis}", partial(call, dim=axis), expected, [SHAPE_3D])
    for call, largest in [(cuops.argmin, False), (cuops.argmax, True)]:
        yield Op(
            call.__name__,
            partial(call, axis=2, keepdim=True),
            lambda x, largest=largest: reference.arg_reduce(x, largest, 2, True)[1],
            [SHAPE_3D],
            differentiable=False,
        )
    for call, largest in [(cuops.minimum, False), (cuops.maximum, True)]:
        expected = partial(reference.select_extremum, largest=largest)
        yield Op(call.__name__, call, expected, [(5, 1, 6), (7, 1)], assert_equal)


def _iterate_sort_and_gather_ops():
    make_unchunked_op = partial(Op, lazy=False)
    yield make_unchunked_op("sort", cuops.sort, lambda x: reference.sort(x)[0], [SHAPE_3D])
    yield make_unchunked_op(
        "argsort",
        partial(cuops.argsort, descending=True),
        lambda x: reference.sort(x, -1, True)[1],
        [SHAPE_3D],
        differentiable=False,
    )
    yield make_unchunked_op(
        "compat.sort",
        partial(cuops.compat.sort, dim=1),
        partial(reference.sort, axis=1),
        [SHAPE_3D],
    )
    for k, axis, largest in [(3, -1, True), (5, 1, False)]:
        options = {"k": k, "axis": axis, "largest": largest}
        yield Op(
            f"topk-{k}",
            partial(cuops.topk, **options),
            partial(reference.topk, **options),
            [SHAPE_3D],
        )
    yield make_unchunked_op(
        "take_along_axis",
        lambda x: cuops.take_along_axis(x, INDEX, 1),
        lambda x: reference.take_along_axis(x, INDEX, 1),
        [(1, 7, 4)],
    )


def _iterate_scatter_ops():
    for reduction in ["sum", "prod", "mean", "amin", "amax"]:
        for label, dim, index, shapes, include_self, deterministic in [
            ("self", 1, INDEX, [SHAPE_3D, (6, 12, 4)], True, False),
            ("rows", 0, ROW_INDEX, [(10, 8), (ROW_COUNT, 8)], False, False),
            ("deterministic", 1, INDEX, [SHAPE_3D, INDEX.shape], False, True),
        ]:
            options = {
                "reduce": reduction,
                "include_self": include_self,
                "deterministic": deterministic,
            }
            if not (deterministic and reduction[0] == "a"):
                yield Op(
                    f"scatter-{reduction}-{label}",
                    partial(_call_scatter, partial(cuops.scatter_reduce, **options), dim, index),
                    partial(
                        _call_scatter,
                        partial(
                            reference.scatter_reduce, reduction=reduction, include_self=include_self
                        ),
                        dim,
                        index,
                    ),
                    shapes,
                    _get_comparison(reduction),
                    FLOATS if deterministic else REALS,
                )


def _call_scatter(function, dim, index, x, src):
    return function(x, dim, index, src)


def _iterate_segment_ops(label, build_segments, groups):
    def make_op(name, call, expected, shape, *args, options=None, **kwargs):
        return Op(
            f"segment-{name}-{label}",
            lambda x: call(x, segments=build_segments(), **options or {}),
            partial(expected, groups=groups),
            [shape],
            *args,
            **kwargs,
        )

    for reduction, shape in [
        ("sum", ()),
        ("prod", ()),
        ("mean", (3,)),
        ("amin", (2, 4)),
        ("amax", ()),
    ]:
        expected, shape = (
            partial(reference.segment_reduce, reduction=reduction, empty=1),
            (ROW_COUNT, *shape),
        )
        options = {"reduce": reduction, "empty": 1}
        yield make_op(
            reduction,
            cuops.segment_reduce,
            expected,
            shape,
            _get_comparison(reduction),
            options=options,
        )
    options = {"reduce": "sum", "deterministic": True}
    expected = partial(reference.segment_reduce, reduction="sum")
    yield make_op(
        "repeatable", cuops.segment_reduce, expected, (ROW_COUNT, 3), assert_close, options=options
    )
    for call, largest, shape in [
        (cuops.segment_min_with_index, False, (ROW_COUNT, 3)),
        (cuops.segment_max_with_index, True, (ROW_COUNT,)),
    ]:
        yield make_op(
            call.__name__[8:], call, partial(reference.segment_arg_reduce, largest=largest), shape
        )
    make_unchunked_op = partial(make_op, lazy=False)
    expected = partial(reference.segment_expand, num_rows=ROW_COUNT)
    yield make_op("expand", cuops.segment_expand, expected, (SEGMENT_COUNT, 3))
    yield make_unchunked_op(
        "softmax",
        cuops.segment_softmax,
        reference.segment_softmax,
        (ROW_COUNT, 3),
        assert_close,
        FLOATS,
    )
    yield make_unchunked_op(
        "logsumexp",
        cuops.segment_logsumexp,
        reference.segment_logsumexp,
        (ROW_COUNT,),
        assert_close,
        FLOATS,
    )
    yield make_unchunked_op("sort", cuops.segment_sort, reference.segment_sort, (ROW_COUNT,))
    expected = partial(reference.segment_topk, k=3)
    yield make_unchunked_op("topk", cuops.segment_topk, expected, (ROW_COUNT,), options={"k": 3})


def _iterate_auxiliary_ops():
    """The same expression runs on tensors with cuops, and on float64 arrays with NumPy."""
    mask = np.array([True, False, True, True, False])
    for name, expression, shapes in [
        ("add-subtract", lambda xp, x, y: 2 - (x + y) - y, [(3, 1, 4), (5, 1)]),
        ("multiply-divide", lambda xp, x, y: -x * y / (3 + y * y) / 2, [(3, 4), (4,)]),
        ("power", lambda xp, x, y: x**3 + (1 + x * x) ** y + 2**y, [(3, 4), (3, 1)]),
        ("exp-log-sqrt", lambda xp, x: xp.log(1 + xp.exp(x)) + xp.sqrt(abs(x) + 1), [(3, 4)]),
        (
            "where",
            lambda xp, x, y: xp.where((x > 0) & ~(y <= 0) | (x == y), x * x, y),
            [(3, 4), (4,)],
        ),
        ("matmul", lambda xp, x, y, v: v @ (x @ y) @ v, [(2, 1, 3, 4), (5, 4, 3), (3,)]),
        ("slices", lambda xp, x: x[1:, None, ::-2, -1] * x[0, ..., :4, 2], [SHAPE_3D]),
        ("index-arrays", lambda xp, x: x[:, [[0, 6], [-1, 0]]] * x[[4, 4], [1, -2]], [SHAPE_3D]),
        ("mask", lambda xp, x: x[mask, 1:] ** 2, [SHAPE_3D]),
        ("reshape", lambda xp, x: x.T.reshape(-1, 5).transpose((1, 0)) ** 2, [SHAPE_3D]),
        ("broadcast", lambda xp, x: xp.broadcast_to(x, (2, 3, 4)) ** 2, [(3, 1)]),
        ("concat", lambda xp, x, y: xp.concat([x, y * y, x], axis=1) ** 2, [(3, 2), (3, 4)]),
    ]:
        yield Op(
            name,
            partial(_evaluate_on_tensors, expression),
            partial(_evaluate_in_float64, expression),
            shapes,
            partial(assert_close, scale=10),
            FLOATS,
        )


def _evaluate_on_tensors(expression, *inputs):
    return expression(
        cuops, *(x if type(x) is cuops.Tensor else cuops.as_tensor(x) for x in inputs)
    )


def _evaluate_in_float64(expression, *inputs):
    return expression(np, *(x.astype("float64") for x in inputs)).astype(inputs[0].dtype)


OPS = [*_iterate_reduce_ops(), *_iterate_sort_and_gather_ops(), *_iterate_scatter_ops()]
OPS += [
    op for label, grouping in GROUPINGS.items() for op in _iterate_segment_ops(label, *grouping)
]
AUXILIARY_OPS = list(_iterate_auxiliary_ops())


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)
