"""The report as GitHub's Markdown."""

import re
from collections.abc import Iterable, Iterator

from redline.lab.compare import wording
from redline.lab.compare.comparison import Comparison
from redline.lab.grid import Grid
from redline.lab.records import RunWarning
from redline.lab.redaction import printable
from redline.lab.report.contents import Report

__all__ = ["render_markdown"]

# Also what GitHub would make a link, a mention or a formula of. A _ inside a word is plain.
_ACTIVE = re.compile(r"[\\`*\[\]<>|&~$@#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def render_markdown(report: Report) -> str:
    blocks = [f"# {_text(report.title)}", _text(report.summary)]
    if report.series:
        blocks += _runs(report)
    if report.logs:
        blocks.append("## Logs")
    for log in report.logs:
        for index, (title, parts) in enumerate(log.sections):
            if shown := [_table(p) if isinstance(p, Grid) else _text(p.strip()) for p in parts]:
                blocks += [f"{'####' if index else '###'} {_text(title)}", *shown]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _runs(report: Report) -> list[str]:
    blocks = [
        "## Runs",
        "Latencies are in milliseconds. Repeats are joined by their geometric mean.",
    ]
    for sweep in report.sweeps:
        about = ". ".join(filter(None, (sweep.about, sweep.knee)))
        blocks += [f"### {_text(sweep.label)}", f"Measured: {_text(about)}", _table(sweep.grid)]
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
            yield _table(wording.rows_grid(side, rows))
        yield "#### Differences"
        yield (
            _table(wording.differences_grid(side, differences))
            if differences
            else "No setting, version or workload is known to differ."
        )


def _warnings(warnings: Iterable[RunWarning]) -> str:
    return "\n".join(
        f"- {_code(one.code)}: {_text(one.message)}"
        + (f" Try {_code(one.command)}" if one.command else "")
        for one in warnings
    )


def _table(grid: Grid) -> str:
    rule = ["--:" if column in grid.numeric else "---" for column in range(len(grid.header))]
    rows = [grid.header, rule, *grid.rows]
    return "\n".join(f"| {' | '.join(map(_text, row))} |" for row in rows)


def _text(text: str) -> str:
    return _ACTIVE.sub(r"\\\g<0>", printable(text))


def _code(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text or not text else ""
    return f"{fence}{padding}{printable(text)}{padding}{fence}"
