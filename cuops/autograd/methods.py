"""The operators and methods of `Tensor` that only call an op."""

import functools
from collections.abc import Callable
from typing import Any

from cuops.core.dim import Dim
from cuops.core.dispatch import is_operand
from cuops.ops.arguments import is_scalar
from cuops.ops.cast import astype
from cuops.ops.elementwise.arithmetic import abs as absolute
from cuops.ops.elementwise.arithmetic import (
    add,
    apply_bitwise,
    compare,
    divide,
    exp,
    log,
    multiply,
    negative,
    power,
    sqrt,
    subtract,
    where,
)
from cuops.ops.elementwise.min_max import maximum, minimum
from cuops.ops.gather import take_along_axis
from cuops.ops.indexing import get_item
from cuops.ops.matmul import matmul
from cuops.ops.reduce.arg_reduce import argmax, argmin
from cuops.ops.reduce.values import amax, amin, aminmax, mean
from cuops.ops.reduce.values import max as reduce_max
from cuops.ops.reduce.values import min as reduce_min
from cuops.ops.reduce.values import sum as reduce_sum
from cuops.ops.scatter import scatter_reduce
from cuops.ops.segment.reduce import segment_expand, segment_reduce
from cuops.ops.segment.scan import segment_scan
from cuops.ops.segment.softmax import segment_log_softmax, segment_logsumexp, segment_softmax
from cuops.ops.shape import broadcast_to, reshape, squeeze, transpose, unsqueeze
from cuops.ops.sort.axis import argsort, sort
from cuops.ops.sort.quantile import segment_median, segment_quantile
from cuops.ops.sort.segmented import segment_sort
from cuops.ops.topk.axis import topk
from cuops.ops.topk.segmented import segment_topk


def _define_operator(
    function: Callable[[Any, Any], Any], *, reflected: bool = False
) -> Callable[..., Any]:
    def call_function(self: Any, other: Any) -> Any:
        # A list goes on to be refused: left to Python, `x == [1, 2]` would be plain False.
        if not (is_operand(other) or is_scalar(other) or type(other) in (Dim, list, tuple)):
            return NotImplemented
        return function(other, self) if reflected else function(self, other)

    return call_function


def _define_operator_pair(function: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], ...]:
    return _define_operator(function), _define_operator(function, reflected=True)


def _define_comparison(relation: str) -> Any:
    return _define_operator(functools.partial(compare, relation))


def _accept_varargs(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """Let a method take its sequence as separate arguments too, as in `x.reshape(2, 3)`."""

    @functools.wraps(function)
    def call_function(self: Any, *args: Any, **kwargs: Any) -> Any:
        return function(self, args) if len(args) > 1 else function(self, *args, **kwargs)

    return call_function


class OpMethods:
    __slots__ = ()

    __add__, __radd__ = _define_operator_pair(add)
    __sub__, __rsub__ = _define_operator_pair(subtract)
    __mul__, __rmul__ = _define_operator_pair(multiply)
    __truediv__, __rtruediv__ = _define_operator_pair(divide)
    __pow__, __rpow__ = _define_operator_pair(power)
    __matmul__, __rmatmul__ = _define_operator_pair(matmul)
    __and__, __rand__ = _define_operator_pair(functools.partial(apply_bitwise, "bitwise_and"))
    __or__, __ror__ = _define_operator_pair(functools.partial(apply_bitwise, "bitwise_or"))
    __xor__, __rxor__ = _define_operator_pair(functools.partial(apply_bitwise, "bitwise_xor"))
    __eq__, __ne__ = _define_comparison("equal"), _define_comparison("not_equal")
    __lt__, __le__ = _define_comparison("less"), _define_comparison("less_equal")
    __gt__, __ge__ = _define_comparison("greater"), _define_comparison("greater_equal")
    __hash__ = object.__hash__
    __neg__ = negative
    __abs__ = absolute
    __getitem__ = get_item

    def __invert__(self) -> Any:
        return apply_bitwise("invert", self)

    @property
    def T(self) -> Any:
        """The tensor with its axes reversed."""
        return transpose(self)

    abs = absolute
    exp = exp
    log = log
    sqrt = sqrt
    where = where
    matmul = matmul
    astype = astype
    reshape = _accept_varargs(reshape)
    transpose = transpose
    broadcast_to = broadcast_to
    squeeze = squeeze
    unsqueeze = unsqueeze

    sum = reduce_sum
    mean = mean
    min = reduce_min
    max = reduce_max
    amin = amin
    amax = amax
    aminmax = aminmax
    argmin = argmin
    argmax = argmax
    minimum = minimum
    maximum = maximum
    sort = sort
    argsort = argsort
    topk = topk
    take_along_axis = take_along_axis
    scatter_reduce = scatter_reduce
    segment_reduce = segment_reduce
    segment_expand = segment_expand
    segment_scan = segment_scan
    segment_softmax = segment_softmax
    segment_log_softmax = segment_log_softmax
    segment_logsumexp = segment_logsumexp
    segment_quantile = segment_quantile
    segment_median = segment_median
    segment_sort = segment_sort
    segment_topk = segment_topk
