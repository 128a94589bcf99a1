"""The one-page summary of a report, with failures and losses first."""

import json
from collections.abc import Mapping
from typing import Any

from benchmarks.gpu_report.stages import Options
from benchmarks.survey import format_survey_losses, format_survey_table
from benchmarks.tables import format_case_summary, format_case_table
from benchmarks.tuning import format_sweep_table, format_variant_table

MAX_LISTED_ROWS = 6
MIN_LARGE_ELEMENTS = 2**22
MIN_LISTED_SPEEDUP = 1.1


def format_summary(options: Options, statuses: Mapping[str, str]) -> str:
    paths = {stage: options.get_path(stage) for stage in statuses}
    documents = {stage: json.loads(p.read_text()) for stage, p in paths.items() if p.exists()}
    rows = {stage: document["cases"] for stage, document in documents.items()}
    sections = [f"# cuops on {options.device_name}", _format_header(options, statuses, documents)]
    failures = [
        f"- {stage}: {row['name']}: {row['error']}"
        for stage in rows
        for row in rows[stage]
        if "error" in row
    ]
    if failures:
        sections += [f"## {len(failures)} failures", "\n".join(failures[: 2 * MAX_LISTED_ROWS])]
    if options.is_simulated:
        return "\n\n".join([*sections, "This GPU is simulated, so no timing is recorded.\n"])
    if "cases" in rows:
        timed = [row for row in rows["cases"] if "speedup" in row]
        timed.sort(key=lambda row: row["speedup"])
        loss_count = max(sum(row["speedup"] < 1 for row in timed), MAX_LISTED_ROWS)
        sections += ["## The lowest speedups", format_case_table(timed[:loss_count])]
        sections.append("\n".join(f"- {line}" for line in format_case_summary(timed)))
    if "survey" in rows:
        losses = format_survey_losses(rows["survey"], MAX_LISTED_ROWS, MIN_LARGE_ELEMENTS)
        sections += [f"## Random cases against PyTorch, seed {options.seed}"]
        sections += ["The lowest speedups on large inputs, then geometric means:", losses]
        sections.append(format_survey_table(rows["survey"]))
    if "tuning" in rows:
        sections += ["## Tuning", format_variant_table(rows["tuning"])]
        sections.append(format_sweep_table(rows["tuning"], MIN_LISTED_SPEEDUP))
    return "\n\n".join(sections) + "\n"


def _format_header(
    options: Options, statuses: Mapping[str, str], documents: Mapping[str, Any]
) -> str:
    versions = {k: v for document in documents.values() for k, v in document["versions"].items()}
    lines = [f"Commit {options.commit}; {', '.join(f'{k} {v}' for k, v in versions.items())}"]
    for stage, status in statuses.items():
        document = documents.get(stage, {})
        counts = document.get("counts") or {"done": len(document.get("cases", ()))}
        details = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        if stage == "sanitizer" and not document and status == "passed":
            status = "skipped"
        lines.append(f"{stage}: {status}" + (f" ({details})" if document else ""))
    return "\n".join(f"- {line}" for line in lines)
