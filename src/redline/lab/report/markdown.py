"""Renders a report as GitHub-flavoured Markdown."""

import re
from collections.abc import Iterable, Iterator

from redline.lab.compare import wording
from redline.lab.compare.comparison import Comparison
from redline.lab.io.redaction import printable
from redline.lab.io.tables import Section, Table
from redline.lab.records import RunWarning
from redline.lab.report.contents import Report
from redline.lab.verify.wording import sections

# These characters are escaped: Markdown's own, and those that GitHub turns into a link, a mention
# or a formula. An underscore inside a word is safe.
_ACTIVE = re.compile(r"[\\`*\[\]<>|&~$@#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def render_markdown(report: Report) -> str:
    blocks = [f"# {_text(report.title)}", _text(report.summary)]
    if report.series:
        blocks += _runs(report)
    if report.logs:
        blocks.append("## Logs")
    for log in report.logs:
        blocks += _sections(log.sections)
    if report.verifications:
        blocks.append("## Verifications")
    for result in report.verifications.values():
        blocks += _sections(sections(result))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _sections(parts: Iterable[Section]) -> Iterator[str]:
    for index, (title, blocks) in enumerate(parts):
        if shown := [_table(b) if isinstance(b, Table) else _paragraph(b.strip()) for b in blocks]:
            yield from (f"{'####' if index else '###'} {_text(title)}", *shown)


def _paragraph(text: str) -> str:
    return _code(text[2:]) if text.startswith("$ redline verify ") else _text(text)


def _runs(report: Report) -> list[str]:
    blocks = [
        "## Runs",
        "Latencies are in milliseconds. Repeats are joined by their geometric mean.",
    ]
    for sweep in report.sweeps:
        about = ". ".join(filter(None, (sweep.about, sweep.knee)))
        blocks += [f"### {_text(sweep.label)}", f"Measured: {_text(about)}", _table(sweep.table)]
    if report.comparisons:
        blocks.append("## Comparisons")
    for comparison in report.comparisons:
        blocks += _comparison(comparison)
    return [*blocks, "## Warnings", _warnings(report.warnings) or "No run has a warning."]


def _comparison(comparison: Comparison) -> Iterator[str]:
    baseline = _text(comparison.sides["A"].label)
    for side, differences in comparison.differences.items():
        if not (groups := wording.row_groups(comparison, side)):
            continue
        yield f"### A: {baseline}; {side}: {_text(comparison.sides[side].label)}"
        yield f"**{wording.conclusion(comparison, side)}** {wording.method(comparison)}"
        yield _warnings(one for one in comparison.warnings if one.evidence["side"] == side)
        for title, rows in groups:
            yield f"#### {_text(title)}"
            yield _table(wording.rows_table(side, rows))
        yield "#### Differences"
        yield (
            _table(wording.differences_table(side, differences))
            if differences
            else "No setting, version or workload is known to differ."
        )


def _warnings(warnings: Iterable[RunWarning]) -> str:
    return "\n".join(
        f"- {_code(one.code)}: {_text(one.message)}"
        + (f" Try {_code(one.command)}" if one.command else "")
        for one in warnings
    )


def _table(table: Table) -> str:
    rule = ["--:" if column in table.numeric else "---" for column in range(len(table.header))]
    rows = [table.header, rule, *table.rows]
    return "\n".join(f"| {' | '.join(map(_text, row))} |" for row in rows)


def _text(text: str) -> str:
    return _ACTIVE.sub(r"\\\g<0>", printable(text))


def _code(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text or not text else ""
    return f"{fence}{padding}{printable(text)}{padding}{fence}"
