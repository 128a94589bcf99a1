"""The planner of reductions over unsorted ids: a scatter into a broadcast scalar."""

import cupy
import numpy as np

from cuops.core.primitive import register_planner
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Layout, Plan
from cuops.cuda.compiler import load_kernel
from cuops.cuda.memory import fill_zeros
from cuops.ops.scatter import SCATTER
from cuops.ops.segment.by_id import SEGMENT_REDUCE_BY_ID, scatter_rows

_WORD_BYTES = 8


@register_planner(SEGMENT_REDUCE_BY_ID, "cuda")
def plan_segment_reduce_by_id(
    x: Layout, ids: Layout, fill: Layout, count: int, reduction: Reduction
) -> Plan:
    dtype = fill.dtype
    if x.dtype != dtype:
        return lambda x, ids, fill: (scatter_rows(x, ids, fill, count, reduction),)
    shape, zero_strides = (count, *x.shape[1:]), (0,) * x.ndim
    index = ids._replace(shape=x.shape, strides=(*ids.strides, *zero_strides[1:]))
    index_strides = tuple(stride * ids.dtype.itemsize for stride in index.strides)
    layouts = (Layout(shape, dtype, zero_strides), index, x)
    scatter_items = SCATTER.get_planner("cuda")(*layouts, 0, reduction, False, False)
    store_word = load_kernel("segment/store_word.cu", "store_word")

    def run(x: Array, ids: Array, fill: np.generic) -> tuple[Array, ...]:
        memory = cupy.cuda.alloc(_WORD_BYTES)
        if word := int.from_bytes(fill.tobytes(), "little", signed=True):
            store_word((1,), (1,), (memory.ptr, word), 0)
        else:
            fill_zeros(memory, _WORD_BYTES)
        old_values = cupy.ndarray(shape, dtype, memory, zero_strides)
        return scatter_items(
            old_values, cupy.ndarray(x.shape, ids.dtype, ids.data, index_strides), x
        )

    return run
