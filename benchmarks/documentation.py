"""Regenerating the measured tables and charts of `docs/performance.md` from results files.

A line `<!-- table KIND STEM -->` starts a generated block, and `<!-- end -->` ends it.
"""

import json
import re
from pathlib import Path

from benchmarks.survey import format_survey_table
from benchmarks.tables import format_case_summary, format_case_table
from benchmarks.tuning import format_variant_table

BLOCK = re.compile(r"(<!-- table (\w+) (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def update_docs(results_directory: Path, docs_directory: Path) -> None:
    from benchmarks.chart import draw_charts

    draw_charts(results_directory, docs_directory)
    page = docs_directory / "performance.md"
    if page.exists():
        page.write_text(render_tables(page.read_text("utf-8"), results_directory), "utf-8")


def render_tables(text: str, results_directory: Path) -> str:
    def render_block(block: re.Match[str]) -> str:
        kind, stem = block[2], block[3]
        path = results_directory / (f"{stem}.json" if kind == "cases" else f"{stem}/{kind}.json")
        document = json.loads(path.read_text())
        rows = document["cases"]
        if kind == "cases":
            versions = ", ".join(f"{k} {v}" for k, v in document["versions"].items())
            lines = [f"Measured on {document['timestamp'][:10]} with {versions}"]
            lines += [f"Copy bandwidth: {document['bandwidth'] / 1e9:,.0f} GB/s, read plus written"]
            notes = "\n".join(f"- {line}" for line in lines + format_case_summary(rows))
            table = f"{notes}\n\n{format_case_table(rows)}"
        else:
            table = format_survey_table(rows) if kind == "survey" else format_variant_table(rows)
        return f"{block[1]}{table}\n{block[4]}"

    return BLOCK.sub(render_block, text)
