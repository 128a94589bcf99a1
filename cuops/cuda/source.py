"""Reading kernel source from `cuda_src`."""

import functools
import re
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the sources inside the package; a checkout has them beside it.
SOURCE_ROOT = (_PACKAGE if (_PACKAGE / "cuda_src").is_dir() else _PACKAGE.parent) / "cuda_src"

_INCLUDE = re.compile(r'#include "(.+)"')


@functools.cache
def read_source(file: str) -> str:
    """The text of `file` with each include expanded once, and its family's namespace in scope.

    CuPy's disk cache is keyed on the text alone, so a header left as an include could change
    without the kernel being rebuilt. `#line` keeps the locations in NVRTC's messages right.
    """
    included = set()

    def expand_includes(name: str) -> list[str]:
        included.add(name)
        lines = [f'#line 1 "{name}"']
        for number, line in enumerate((SOURCE_ROOT / name).read_text("utf-8").splitlines(), 1):
            include = _INCLUDE.fullmatch(line)
            if include and include[1] not in included:
                lines += [*expand_includes(include[1]), f'#line {number + 1} "{name}"']
            else:
                lines.append("" if include or line == "#pragma once" else line)
        return lines

    # Template arguments in a kernel's name are looked up at the end of the source.
    family = f"cuops::{Path(file).parent}"
    scope = f"namespace {family} {{}} using namespace cuops; using namespace {family};"
    return "\n".join([*expand_includes(file), scope, ""])
