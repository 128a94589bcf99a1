"""The manual's code runs, its links and paths exist, and the reference is current."""

import doctest
import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import cuops
from tools import make_reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGE_TEXTS = {page.name: page.read_text(encoding="utf-8") for page in PAGES}
CODE_BLOCKS = {
    name: re.findall(r"```python\n(.*?)```", text, re.DOTALL) for name, text in PAGE_TEXTS.items()
}
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def list_anchors(page):
    """The anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", PAGE_TEXTS[page.name], re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page_name", [name for name, blocks in CODE_BLOCKS.items() if blocks])
def test_code_blocks_run(page_name, device):
    namespace = {}
    for block in CODE_BLOCKS[page_name]:
        if device == "cpu":
            block = block.replace("import cupy as xp", "import numpy as xp")
        if device == "cpu" and "import cupy" in block:
            continue
        for library in re.findall(r"^import (torch|dask)", block, re.MULTILINE):
            pytest.importorskip(library)
        exec(compile(block, page_name, "exec"), namespace)
    for name, test in namespace.items():
        if name.startswith("test_"):
            test(device)


@for_each_page
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGE_TEXTS[page.name]):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


@for_each_page
def test_source_paths_exist(page):
    pattern = r"`((?:cuops|cuda_src|tests|benchmarks|tools|docs|examples|\.ci)/[^` ]*)`"
    for path in re.findall(pattern, PAGE_TEXTS[page.name]):
        assert any(ROOT.glob(re.sub(r"<\w+>", "*", path))), path


@for_each_page
def test_make_targets_exist(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"`make ([\w-]+)", PAGE_TEXTS[page.name])) <= set(targets)


def test_the_readme_links_every_page_and_example():
    examples = [path for path in ROOT.glob("examples/*.py") if not path.name.startswith("_")]
    for path in PAGES[1:] + examples:
        assert f"]({path.relative_to(ROOT).as_posix()})" in PAGE_TEXTS["README.md"], path.name


def test_the_reference_is_current():
    assert make_reference.PAGE.read_text(encoding="utf-8") == make_reference.render_page(), (
        "run make docs"
    )


@pytest.mark.parametrize("name", [name for name, _ in make_reference.iterate_public_objects()])
def test_docstring_examples(name):
    value = dict(make_reference.iterate_public_objects())[name]
    runner = doctest.DocTestRunner()
    with cuops.device("cpu"):
        for test in doctest.DocTestFinder().find(value, name, globs={"cuops": cuops, "np": np}):
            assert not runner.run(test).failed
    if inspect.isfunction(value) and value.__module__.startswith(("cuops.ops", "cuops.compat")):
        assert "Example:" in value.__doc__
        if not name.endswith("s_like"):
            assert all(section in value.__doc__ for section in ("Args:", "Returns:", "Raises:"))
