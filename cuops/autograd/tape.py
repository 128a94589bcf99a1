"""The graph of differentiable ops, and backpropagation through it."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from cuops.autograd.storage import Storage
from cuops.core.arrays import is_cupy
from cuops.core.dim import is_static
from cuops.core.dispatch import apply
from cuops.core.dtypes import is_inexact
from cuops.core.ownership import get_allocation_id
from cuops.core.primitive import BackwardContext, Primitive
from cuops.core.spec import Array, Spec
from cuops.ops.cast import STOP_GRADIENT, materialize_array
from cuops.ops.elementwise.arithmetic import add
from cuops.ops.shape import SLICE, SLICE_GRAD

# The origin of a value: a node and the index of its result, or a leaf and 0.
type Edge = tuple[Node | Leaf, int]
type TensorFactory = Callable[[Array, Edge, Storage | None], Array]

_make_context = functools.partial(tuple.__new__, BackwardContext)  # skips a Python-level `__new__`
_sequence_numbers = itertools.count()
_get_sequence_number = operator.attrgetter("sequence_number")


class Node:
    """One recorded op. It holds arrays and never tensors, so it is in no reference cycle."""

    __slots__ = (
        "__weakref__",
        "edges",
        "has_saved_values",
        "is_released",
        "params",
        "primitive",
        "sequence_number",
        "storages",
        "values",
    )

    def __init__(
        self,
        primitive: Primitive,
        params: tuple[Any, ...],
        edges: Sequence[Edge | None],
        values: list[Array],
        has_saved_values: bool,
    ) -> None:
        self.primitive = primitive
        self.params = params
        self.edges = edges
        self.values = values  # the operands, then the results; a `Spec` for each unsaved one
        self.storages: dict[int, Storage] = {}
        self.has_saved_values = has_saved_values
        self.sequence_number = next(_sequence_numbers)
        self.is_released = False

    def get_values(self) -> list[Array]:
        if not (values := self.values):
            raise RuntimeError(
                "an earlier backward pass freed the values that this one needs; "
                "give that pass retain_graph=True"
            )
        return values

    def release_values(self) -> None:
        """Free what was saved. A node that saved nothing can still be used again."""
        self.is_released = True
        if self.has_saved_values:
            self.storages = {}
            self.values = []


class Leaf:
    """Where a gradient ends. `get_tensor()` is the tensor that accumulates it, while it lives."""

    __slots__ = ("get_tensor", "stream")

    def __init__(self, get_tensor: Callable[[], Any]) -> None:
        self.get_tensor = get_tensor
        self.stream: Any = None  # the CUDA stream that last wrote its `grad`


def make_released_edge(sources: Sequence[Edge]) -> Edge:
    """The origin of a value that came from `sources` by ops whose saved values are gone."""
    node = Node(STOP_GRADIENT, (), sources, [], True)
    node.release_values()
    return node, 0


def separate_grad(grad: Array, allocations: set[int | None]) -> Array:
    """`grad` in memory outside `allocations`, which it joins, so a user may change it in place."""
    allocation = get_allocation_id(grad)
    is_shared = allocation is not None and allocation in allocations
    allocations.add(allocation)
    if is_shared or not is_cupy(grad) or 0 in grad.strides:
        return materialize_array(grad, copy=is_shared)
    return grad


def backpropagate(
    seeds: Iterable[tuple[Edge, Array]],
    targets: Collection[Edge] | None,
    *,
    retain_graph: bool,
    make_tensor: TensorFactory | None = None,
) -> dict[Edge, Array]:
    """The gradients at those `targets` that the seeds reach; None means every leaf.

    With `make_tensor`, saved values re-enter the graph as tensors, so gradients have gradients.
    """
    sums: dict[Edge, Array] = {}
    slices: dict[Edge, _SliceBatch] = {}
    for edge, grad in seeds:
        _add_grad(sums, edge, grad)
    for node, needs_grad in _sort_nodes(sums, targets):
        values, edges = node.values or node.get_values(), node.edges
        count = len(edges)
        grads, has_grad = [], False
        for k in range(len(values) - count):
            edge = (node, k)
            if slices and edge in slices:
                _add_grad(sums, edge, slices.pop(edge).scatter_grads())
            grad = sums.get(edge) if targets and edge in targets else sums.pop(edge, None)
            has_grad |= grad is not None
            grads.append(grad)
        if has_grad and not (
            node.primitive is SLICE and _defer_slice(node, grads[0], sums, slices)
        ):
            if make_tensor:
                values = _wrap_values(node, values, make_tensor)
            context = _make_context((grads, values[:count], values[count:], needs_grad))
            assert node.primitive.vjp
            for k, grad in enumerate(node.primitive.vjp(context, *node.params)):
                if grad is not None and needs_grad[k] and (source := edges[k]):
                    _add_grad(sums, source, grad)
        if not retain_graph:
            node.release_values()
    for edge, batch in slices.items():
        _add_grad(sums, edge, batch.scatter_grads())
    return sums


def _add_grad(sums: dict[Edge, Array], edge: Edge, grad: Array) -> None:
    sums[edge] = add(sums[edge], grad) if edge in sums else grad


class _SliceBatch:
    """Gradients of slices of one array, which are added in batches about as large as that array.

    One array of zeros for each would make a loop over the rows of a tensor quadratic.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.grads: list[Array] = []
        self.bounds: list[Any] = []
        self.element_count = 0

    def scatter_grads(self) -> Array:
        return apply(SLICE_GRAD, self.grads, (tuple(self.bounds), self.shape))[0]


def _defer_slice(
    node: Node, grad: Array, sums: dict[Edge, Array], slices: dict[Edge, _SliceBatch]
) -> bool:
    """Add the gradient of a slice to its batch. False if an extent is unknown."""
    edge, shape = node.edges[0], tuple(node.values[0].shape)
    if edge is None or not is_static(*shape, *grad.shape):
        return False
    batch = slices.setdefault(edge, _SliceBatch(shape))
    batch.grads.append(grad)
    batch.bounds.append(node.params[0])
    batch.element_count += math.prod(grad.shape)
    if batch.element_count >= math.prod(shape):
        _add_grad(sums, edge, slices.pop(edge).scatter_grads())
    return True


def _sort_nodes(
    roots: Iterable[Edge], targets: Collection[Edge] | None
) -> Iterable[tuple[Node, list[bool]]]:
    """The nodes between roots and targets, newest first, and which operands need a gradient."""
    nodes: list[Node] = []
    reached = set()
    pending: list[Edge | None] = [*roots]
    for edge in pending:  # which grows
        if edge and type(node := edge[0]) is Node and node not in reached:
            reached.add(node)
            nodes.append(node)
            pending += node.edges
    if len(nodes) > 1:
        nodes.sort(key=_get_sequence_number)
    needed: dict[Any, list[bool]] = {}
    for node in nodes:
        needs_grad = [
            edge is not None and (targets is None or edge in targets or edge[0] in needed)
            for edge in node.edges
        ]
        if True in needs_grad:
            if not node.values:
                node.get_values()  # raises before any other node is released
            needed[node] = needs_grad
    return reversed(needed.items())


def _wrap_values(node: Node, values: Sequence[Array], make_tensor: TensorFactory) -> list[Array]:
    edges = [*node.edges, *[(node, k) for k in range(len(values) - len(node.edges))]]
    return [
        make_tensor(x, edge, node.storages.get(k))
        if edge and type(x) is not Spec and is_inexact(x.dtype)
        else x
        for k, (x, edge) in enumerate(zip(values, edges, strict=True))
    ]
