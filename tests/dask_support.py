"""Building and computing Dask arrays. Importing this module skips a test module without Dask."""

from functools import partial

import numpy as np
import pytest

from tests.op_table import as_tuple
from tests.support import move_to_test_device

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")


def make_lazy(x, chunks, device):
    """Split `x` into chunks, each of which moves to `device` where it is computed."""
    copy_to_device = partial(move_to_test_device, device=device)
    meta = copy_to_device(np.zeros((0,) * x.ndim, x.dtype))
    return da.from_array(x, chunks).map_blocks(copy_to_device, meta=meta)


def compute_results(results, scheduler="synchronous"):
    """The values of lazy results, each chunk of which must have its declared shape and dtype."""
    checked = [
        x.map_blocks(partial(_check_chunk, x.chunks, x.dtype), meta=x._meta)
        for x in as_tuple(results)
    ]
    return tuple(array[...] for array in dask.compute(*checked, scheduler=scheduler))


def raise_on_compute(*args, **kwargs):
    raise AssertionError("an op computed its input")


def _check_chunk(chunks, dtype, chunk, block_id):
    shape = tuple(sizes[index] for sizes, index in zip(chunks, block_id, strict=True))
    assert (chunk.shape, chunk.dtype) == (shape, dtype)
    return chunk
