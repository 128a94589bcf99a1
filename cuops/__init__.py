"""Min/max with index, stable sort, top-k, scatter-reduce and segment ops for CuPy and NumPy."""

from cuops import compat, jit, static, torch_scatter
from cuops.autograd.gradients import grad
from cuops.autograd.tensor import Tensor
from cuops.core.context import no_grad
from cuops.core.devices import device
from cuops.core.errors import IndexOutOfRange
from cuops.creation import arange, as_tensor, empty, ones, randint, randn, seed, to_tensor, zeros
from cuops.interop.dynamo_hooks import add_dynamo_hooks
from cuops.ops.elementwise.arithmetic import abs, exp, log, sqrt, where
from cuops.ops.elementwise.min_max import maximum, minimum
from cuops.ops.fill import full_like, ones_like, zeros_like
from cuops.ops.gather import take_along_axis
from cuops.ops.matmul import matmul
from cuops.ops.reduce.arg_reduce import argmax, argmin, max_with_index, min_with_index
from cuops.ops.reduce.values import amax, amin, aminmax, max, mean, min, sum
from cuops.ops.scatter import scatter_reduce
from cuops.ops.segment.descriptor import Segments
from cuops.ops.segment.reduce import (
    segment_expand,
    segment_max_with_index,
    segment_min_with_index,
    segment_reduce,
)
from cuops.ops.segment.scan import segment_scan
from cuops.ops.segment.softmax import segment_log_softmax, segment_logsumexp, segment_softmax
from cuops.ops.shape import broadcast_to, concat, reshape, squeeze, transpose, unsqueeze
from cuops.ops.sort.axis import argsort, sort
from cuops.ops.sort.quantile import segment_median, segment_quantile
from cuops.ops.sort.segmented import segment_sort
from cuops.ops.topk.axis import topk
from cuops.ops.topk.segmented import segment_topk

__version__ = "0.1.0"

__all__ = [
    "IndexOutOfRange",
    "Segments",
    "Tensor",
    "abs",
    "amax",
    "amin",
    "aminmax",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "as_tensor",
    "broadcast_to",
    "compat",
    "concat",
    "device",
    "empty",
    "exp",
    "full_like",
    "grad",
    "jit",
    "log",
    "matmul",
    "max",
    "max_with_index",
    "maximum",
    "mean",
    "min",
    "min_with_index",
    "minimum",
    "no_grad",
    "ones",
    "ones_like",
    "randint",
    "randn",
    "reshape",
    "scatter_reduce",
    "seed",
    "segment_expand",
    "segment_log_softmax",
    "segment_logsumexp",
    "segment_max_with_index",
    "segment_median",
    "segment_min_with_index",
    "segment_quantile",
    "segment_reduce",
    "segment_scan",
    "segment_softmax",
    "segment_sort",
    "segment_topk",
    "sort",
    "sqrt",
    "squeeze",
    "static",
    "sum",
    "take_along_axis",
    "to_tensor",
    "topk",
    "torch_scatter",
    "transpose",
    "unsqueeze",
    "where",
    "zeros",
    "zeros_like",
]

add_dynamo_hooks([*map(globals().get, __all__), compat.max, compat.min, compat.sort])
