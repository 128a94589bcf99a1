"""Dask arrays as operands. Importing this package registers their handler.

It calls only what Dask provides both with and without `array.query-planning`: `blockwise`,
`map_blocks`, `reduction`, `from_array`, `concatenate`, `rechunk`, `transpose` and slicing.
The functions that workers run are at module level, so that Dask can tokenize and pickle them.
"""

import dask.array as da

from cuops.core.dispatch import HANDLERS
from cuops.interop.dask.handler import DaskHandler

HANDLERS[da.Array] = DaskHandler()
