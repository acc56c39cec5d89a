"""The sentences and tables of a comparison, which the terminal, HTML and Markdown share."""

from collections import Counter
from collections.abc import Sequence

from redline.lab.compare.comparison import Comparison
from redline.lab.compare.criteria import METRICS
from redline.lab.compare.differences import Difference
from redline.lab.compare.rows import Row
from redline.lab.compare.runs.cases import Load
from redline.lab.io.tables import Table, counted, figure, value_text
from redline.lab.records import RunRecord


def percent(change: float | None) -> str:
    if change is None:
        return "-"
    if change >= 100:
        return ">+9,999%"
    return f"{change:+,.0%}" if change >= 1 else f"{change:+z.1%}"


def interval(row: Row) -> str:
    return "-" if row.low is None else f"{percent(row.low)} to {percent(row.high)}"


def run_line(run: RunRecord) -> str:
    failed = f", {run.failed} failed" if run.failed else ""
    good = "" if run.output_goodput is None else f"goodput {figure(run.output_goodput)}, "
    return (
        f"{Load(run.max_concurrency, run.request_rate)}: {figure(run.output_throughput)} tok/s, "
        f"{good}mean TTFT {figure(run.mean_ttft_ms)} ms{failed}"
    )


def row_groups(comparison: Comparison, side: str) -> list[tuple[str, list[Row]]]:
    """Returns a side's rows grouped by case, each group with its heading."""
    groups: list[tuple[str, list[Row]]] = []
    for row in comparison.rows_of(side):
        if row.decides:
            unpaired = f"runs: {row.runs_a} of A, {row.runs_b} of {side}"
            runs = counted(row.runs_a, "round") if row.paired else unpaired
            groups.append((f"{row.load_label}; {row.workload}; {runs}", []))
        groups[-1][1].append(row)
    return groups


def rows_table(side: str, rows: Sequence[Row]) -> Table:
    cells = [
        [
            f"{row.title} ({METRICS[row.metric].unit})",
            figure(row.a),
            figure(row.b),
            percent(row.change),
            interval(row),
            f"{row.verdict} ({row.reason})" if row.reason else row.verdict,
        ]
        for row in rows
    ]
    header = ["Metric", "A", side, "Change", "Interval", "Verdict"]
    return Table(header, cells, frozenset({1, 2, 3, 4}))


def differences_table(side: str, differences: Sequence[Difference]) -> Table:
    cells = [
        [
            f"{one.kind}: {one.name}",
            *(value_text(value, 200, "not set") for value in (one.a, one.b)),
            f"no effect: {one.note}" if one.no_effect else one.note or "",
        ]
        for one in differences
    ]
    return Table(["Differs", "A", side, "Note"], cells)


def conclusion(comparison: Comparison, side: str) -> str:
    rows = comparison.rows_of(side)
    counts = [f"{n} {name}" for name, n in sorted(Counter(row.verdict for row in rows).items())]
    verdict = comparison.verdict_of(side)
    if verdict == "worse" and any(row.verdict == "better" for row in rows):
        claim = f"{side} is worse than A in some rows, and better in others"
    elif verdict == "same":
        claim = f"{side} is the same as A, within {comparison.criteria.margin * 100:g}%"
    elif verdict == "inconclusive":
        waiting = [row for row in rows if row.decides and row.verdict == "inconclusive"]
        claim = f"{side} against A is inconclusive" + "".join(
            f" in {row.title} at {row.load_label}" for row in waiting[:1]
        )
        claim += f" and at {len(waiting) - 1} more" * (len(waiting) > 1)
    else:
        claim = f"{side} is {verdict} than A"
    claim += f" ({', '.join(counts) or 'no load in common'})."
    if verdict != "worse" and (suspects := comparison.suspects(side)):
        claim += f" {', '.join(dict.fromkeys(row.title for row in suspects))} may be worse."
    return claim


def findings(comparison: Comparison, side: str) -> dict[str, str]:
    """Maps each verdict to the metrics that got it, for the deciding rows and every real change."""
    titles: dict[str, dict[str, None]] = {}
    for row in comparison.rows_of(side):
        if row.decides or row.verdict in ("better", "worse"):
            titles.setdefault(row.verdict, {})[row.title] = None
    return {verdict: ", ".join(names) for verdict, names in titles.items()}


def method(comparison: Comparison) -> str:
    criteria = comparison.criteria
    return (
        f"The intervals hold together with {criteria.confidence * 100:g}% confidence. "
        f"'same' means within {criteria.margin * 100:g}%."
    )
