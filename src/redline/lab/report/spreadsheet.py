"""Renders a report as CSV, with a row for each run, verdict, span of a log, or batch size."""

import csv
import io
from collections.abc import Iterable, Iterator
from dataclasses import asdict, fields
from typing import Any

import msgspec

from redline.lab.compare.rows import Row
from redline.lab.io.redaction import printable
from redline.lab.records import RunRecord
from redline.lab.report.contents import Report
from redline.lab.verify.result import Level

_SCALARS = [
    field.name
    for field in msgspec.structs.fields(RunRecord)
    if field.type in (str | None, int | None, float | None, bool | None)
]
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def render_runs_csv(report: Report) -> str:
    rows = (
        {name: getattr(run, name) for name in _SCALARS}
        | {
            "series": series.label,
            "warnings": " ".join(warning.code for warning in run.warnings),
            "failures": " | ".join(f"{count} x {text}" for text, count in run.failures.items()),
        }
        for series in report.series
        for run in series.runs
    )
    return _render(["series", *_SCALARS, "warnings", "failures"], rows)


def render_comparisons_csv(report: Report) -> str:
    columns = ["label_a", "label_b", *(field.name for field in fields(Row))]
    return _render([*columns, "margin", "confidence", "warnings"], _verdicts(report))


def render_logs_csv(report: Report) -> str:
    columns = ["time", "seconds", "tokens_per_s", "running", "peak_queue", "peak_usage"]
    rows = ({"log": log.name} | span for log in report.logs for span in log.document["timeline"])
    return _render(["log", *columns], rows)


def render_coverage_csv(report: Report) -> str:
    about = "verification", "verdict", "standard", "batch_source"
    rows = (
        dict(zip(about, (name, result.verdict, result.standard, result.batch_source), strict=True))
        | msgspec.structs.asdict(level)
        for name, result in report.verifications.items()
        for level in result.levels
    )
    return _render([*about, *Level.__struct_fields__], rows)


CSV_TABLES = {"runs": render_runs_csv, "comparisons": render_comparisons_csv}
CSV_TABLES |= {"logs": render_logs_csv, "coverage": render_coverage_csv}


def _verdicts(report: Report) -> Iterator[dict[str, Any]]:
    for comparison in report.comparisons:
        for row in comparison.rows:
            codes = (one.code for one in comparison.warnings if one.evidence["side"] == row.side)
            yield asdict(row) | {
                "label_a": comparison.sides["A"].label,
                "label_b": comparison.sides[row.side].label,
                "margin": comparison.criteria.margin,
                "confidence": comparison.criteria.confidence,
                "warnings": " ".join(dict.fromkeys(codes)),
            }


def _render(columns: list[str], rows: Iterable[dict[str, Any]]) -> str:
    out = io.StringIO()
    # Text is always quoted, so that a spreadsheet that splits at semicolons keeps it in one cell.
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(columns)
    writer.writerows([_cell(row[name]) for name in columns] for row in rows)
    return out.getvalue()


def _cell(value: Any) -> Any:
    """Puts an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
