"""Writes `docs/reference.md` from the docstrings; `make docs` runs it."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cuops
import cuops.testing

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
# The modules of each section, below `cuops`.
SECTIONS = {
    "Reductions": ["ops.reduce.values", "ops.reduce.arg_reduce", "ops.elementwise.min_max"],
    "Sorting and top-k": ["ops.sort.axis", "ops.topk.axis"],
    "Gather and scatter": ["ops.gather", "ops.scatter.reduce", "core.errors"],
    "Segments": [
        "ops.segment.descriptor",
        "ops.segment.reduce",
        "ops.segment.scan",
        "ops.segment.softmax",
        "ops.sort.quantile",
        "ops.sort.segmented",
        "ops.topk.segmented",
    ],
    "PyTorch's signatures": ["compat"],
    "Tensors and gradients": [
        "autograd.tensor",
        "creation",
        "ops.fill",
        "autograd.gradients",
        "core.context",
        "core.devices",
    ],
    "Arithmetic and shapes": ["ops.elementwise.arithmetic", "ops.matmul", "ops.shape"],
    "Tracing": ["jit", "static", "graph.program", "graph.inputs"],
    "Testing": ["testing"],
}
INTRODUCTION = """\
# API reference

This page is generated from the docstrings by `make docs`. An array argument may be a NumPy or CuPy
array, a `Tensor`, a `torch.Tensor` or a Dask array, and the results are of the same kind.
[Behaviour](behaviour.md) has the rules that all ops share. The examples assume
`import cuops` and `import numpy as np`.
"""


def iterate_public_objects() -> Iterator[tuple[str, Any]]:
    for module in (cuops, cuops.compat, cuops.jit, cuops.static, cuops.testing):
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                yield f"{module.__name__}.{name}", inspect.unwrap(value)


def format_docstring(text: str) -> str:
    """Markdown for a docstring whose sections are in Google's style."""
    blocks = []
    for block in text.split("\n\n"):
        title, _, body = block.partition(":\n")
        body = textwrap.dedent(body)
        if title == "Example":
            block = f"```pycon\n{body}\n```"
        elif title in ("Args", "Raises"):
            items = re.sub(r"^(\w+):", r"- `\1`:", body.replace("\n    ", " "), flags=re.MULTILINE)
            block = f"**{'Parameters' if title == 'Args' else title}**\n\n{items}"
        elif title in ("Returns", "Aliases"):
            block = f"**{title}:** {body}"
        blocks.append(block)
    return "\n\n".join(blocks)


def format_entry(name: str, value: Any, level: int) -> Iterator[str]:
    heading = name
    if inspect.isroutine(value) or (inspect.isclass(value) and "static" in name):
        parameters = inspect.signature(value).parameters.values()
        plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
        heading += str(inspect.Signature(plain))
    yield f"{'#' * level} `{heading}`\n\n{format_docstring(inspect.getdoc(value) or '')}\n"
    for member, inner in vars(value).items() if inspect.isclass(value) else ():
        if not member.startswith("_") and inner.__doc__:
            yield from format_entry(f"{value.__name__}.{member}", getattr(value, member), level + 1)


def render_page() -> str:
    titles = {module: title for title, modules in SECTIONS.items() for module in modules}
    sections: dict[str, list[str]] = {title: [] for title in SECTIONS}
    for name, value in iterate_public_objects():
        sections[titles[value.__module__.removeprefix("cuops.")]] += format_entry(name, value, 3)
    body = (f"## {title}\n\n" + "\n".join(entries) for title, entries in sections.items())
    return "\n".join([INTRODUCTION, *body])


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
