"""Calls of the PyTorch operators that no row of the op table reaches."""

import torch

import cuops
from cuops import Segments
from cuops.core.primitive import PRIMITIVES
from cuops.interop.torch.operators import call_operator

UNARY = "absolute conjugate exp log negative snapshot sqrt"
BINARY = "add divide equal floor_divide greater_equal less less_equal matmul multiply not_equal"
BINARY += " power subtract"
BITWISE = "bitwise_and bitwise_or bitwise_xor"


def call_remaining_operators():
    x = torch.tensor([[1.0, 2.0], [3.0, 5.0]], dtype=torch.float64)
    ids = torch.tensor([1, 0])
    for names, operands in [
        (UNARY, [x]),
        (BINARY, [x, x + 1]),
        (BITWISE, [ids, ids + 1]),
        ("invert", [ids]),
    ]:
        for name in names.split():
            call_operator(PRIMITIVES[name], operands, ())
    for mode in ("raise", "drop"):
        for segments in (
            Segments.from_ids(ids, 2, mode=mode),
            Segments.from_offsets(torch.tensor([0, 1, 2]), mode=mode, num_rows=2),
        ):
            cuops.segment_softmax(x, segments)
            assert segments.ids.shape == (2,)
        cuops.take_along_axis(x[0], ids, 0, mode=mode, wrap_negative=False)
    Segments.from_lengths(ids)
    call_operator(PRIMITIVES["as_index"], [x, ids], ())
    call_operator(PRIMITIVES["summarize_ids"], [ids], (2,))
    call_operator(PRIMITIVES["slice_grad"], [x[0]], ((((1, 3, 1),),), (4,)))
