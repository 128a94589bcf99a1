"""The op table. Each module here lists rows as `OPS`, and every row gets the shared tests."""

import importlib
import pkgutil

from tests.op_table.basic import AUXILIARY_OPS, as_tuple

__all__ = ["AUXILIARY_OPS", "OPS", "as_tuple"]

OPS = [
    op
    for module in pkgutil.iter_modules(__path__, f"{__name__}.")
    for op in importlib.import_module(module.name).OPS
]
