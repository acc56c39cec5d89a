"""Computes the geometry of the charts. The HTML template only draws what it gets from here."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import NamedTuple

from redline.lab.compare.rows import Row
from redline.lab.compare.runs.cases import Case
from redline.lab.diagnosis.summary import LogSummary
from redline.lab.io.tables import figure
from redline.lab.report.axes import Axis, from_zero, logarithmic
from redline.lab.report.contents import Sweep

_LEFT, _RIGHT, _TOP, _BOTTOM = 66, 24, 18, 46
_LABEL_WIDTH, _LABEL_HEIGHT = 62, 14
_LATENCIES = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Gap between tokens",
    "e2e_latency": "Whole request",
}
_OVER_TIME = (
    ("tokens_per_s", "Output", "tok/s"),
    ("running", "Running", "requests"),
    ("peak_queue", "Waiting", "requests"),
    ("peak_usage", "Cache in use", "of the pool"),
)
_LONGEST_GAP = 30  # seconds without a log line before a curve breaks; vLLM logs every ten
_MOST_TIMELINES, _MOST_POINTS = 8, 120  # for one sweep, and in one timeline
_PERCENTILES = ("median", "p90", "p95", "p99")


class Point(NamedTuple):
    x: float
    y: float
    tooltip: str
    label: str = ""
    doubtful: bool = False  # one of the point's runs has a warning


class Line(NamedTuple):
    sweep: int
    style: str
    points: list[Point]


class Block(NamedTuple):
    """A rectangle, in pixels from the chart's top left corner."""

    x: float
    y: float
    width: float
    height: float
    state: str
    label: str  # empty if it would overlap its neighbour
    tooltip: str


class Chart(NamedTuple):
    """A chart of lines or of bars, with all positions in pixels from its top left corner."""

    title: str
    x_title: str
    y_title: str
    width: int
    height: int
    box: tuple[int, int, int, int]  # left, top, right and bottom of the plot
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[Line]
    bands: Sequence[Block] = ()  # a verification's buckets, behind its bars
    bars: Sequence[Block] = ()


class Whisker(NamedTuple):
    """A confidence interval drawn in a table cell.

    Positions are percentages of the cell's width, and are None if they lie outside it.
    """

    centre: float | None
    low: float | None
    high: float | None
    bounded: bool
    margin: float


def throughput_chart(sweeps: Mapping[int, Sweep]) -> Chart | None:
    lines = []
    for index, sweep in sweeps.items():
        points = []
        for case in sweep.cases:
            each, total = case.typical("per_user_throughput"), case.typical("output_throughput")
            if each and total:
                tooltip = f"{sweep.label}, {case.label}: {figure(total)} tok/s, {figure(each)} each"
                points.append(Point(each, total, tooltip, case.label, _doubtful(case)))
        lines.append(Line(index, "median", points))
    titles = "Throughput against speed per user", "Tokens a second per user", "Output tok/s"
    return _lay_out(titles, (1040, 420), lines, from_zero, from_zero)


def latency_charts(sweeps: Mapping[int, Sweep]) -> list[Chart]:
    """Plots latency against the request rate if a sweep varies that, or else against users."""
    charts, loads = [], partial(logarithmic, mark_values=True)
    for by_rate in (False, True):
        for name, title in _LATENCIES.items():
            lines = [
                Line(index, percentile, _latencies(sweep, percentile, name, by_rate))
                for index, sweep in sweeps.items()
                if _varies_rate(sweep) == by_rate
                for percentile in _PERCENTILES
            ]
            titles = title, "Requests a second" if by_rate else "Concurrent users", "ms"
            charts.append(_lay_out(titles, (510, 290), lines, loads, logarithmic))
    return [chart for chart in charts if chart]


def timeline_charts(index: int, sweep: Sweep) -> list[Chart]:
    """Plots the output of each load's runs over time. A long sweep shows evenly spaced loads."""
    charts = []
    for case in sweep.cases[:: -math.ceil(len(sweep.cases) / _MOST_TIMELINES)][::-1]:
        lines = []
        for run in case.runs[-_MOST_TIMELINES:]:
            rates = run.output_timeline[:-1]  # the last second is not whole
            step = math.ceil(len(rates) / _MOST_POINTS) or 1
            means = {at: fmean(rates[at : at + step]) for at in range(0, len(rates), step)}
            points = [
                Point(at, y, f"{figure(y)} tok/s") for at, y in means.items() if 0 <= y < 1e15
            ]
            lines.append(Line(index, "over-time", points if len(points) > 1 else []))
        titles = case.label, "Seconds", "Output tok/s"
        charts.append(_lay_out(titles, (330, 190), lines, from_zero, from_zero))
    return [chart for chart in charts if chart]


def log_charts(log: LogSummary) -> list[Chart]:
    """Plots a log over time. A curve breaks where the server was idle for more than two spans."""
    spans, charts = log.document["timeline"], []
    for key, title, unit in _OVER_TIME:
        lines: list[Line] = []
        last = -math.inf
        for span in spans:
            if span["offset"] - last > max(3 * span["seconds"], _LONGEST_GAP):
                lines.append(Line(0, "over-time", []))
            last, tooltip = span["offset"], f"{span['time']}: {figure(span[key])} {unit}"
            lines[-1].points.append(Point(last / 60, span[key], tooltip))
        if len(spans) > 1 and any(span[key] for span in spans):
            titles = title, f"Minutes from {spans[0]['time']}", unit
            charts.append(_lay_out(titles, (510, 290), lines, from_zero, from_zero))
    return [chart for chart in charts if chart]


def whiskers(rows: Sequence[Row], margin: float) -> list[Whisker]:
    """Puts all rows on one log scale that fits every change. A very wide interval is clipped."""

    def ratio(change: float) -> float:
        return math.log(max(1 + change, 1e-30))

    changes = [abs(ratio(row.change)) for row in rows if row.change is not None]
    reach = max(0.1, 3 * margin, 1.4 * max(changes, default=0))

    def position(change: float | None) -> float | None:
        if change is None or abs(ratio(change)) > reach:
            return None
        return round(50 + 48 * ratio(change) / reach, 2)

    band = round(48 * ratio(margin) / reach, 2)
    return [
        Whisker(
            position(row.change), position(row.low), position(row.high), row.low is not None, band
        )
        for row in rows
    ]


def _varies_rate(sweep: Sweep) -> bool:
    loads = [case.load for case in sweep.cases]
    users = {load.concurrency for load in loads}
    return len(users) == 1 and any(load.request_rate for load in loads)


def _latencies(sweep: Sweep, percentile: str, name: str, by_rate: bool) -> list[Point]:
    metric = f"{percentile}_{name}_ms"
    points = []
    for case in sweep.cases:
        users = case.load.concurrency or case.typical("concurrency") or case.typical("completed")
        load = case.load.request_rate if by_rate else users
        if load and hasattr(case.runs[0], metric) and (value := case.typical(metric)):
            tooltip = f"{sweep.label}, {case.label}: {percentile} {figure(value)} ms"
            points.append(Point(load, value, tooltip, doubtful=_doubtful(case)))
    return sorted(points)


def _doubtful(case: Case) -> bool:
    return any(run.warnings for run in case.runs)


def _lay_out(
    titles: tuple[str, str, str],
    size: tuple[int, int],
    lines: list[Line],
    x_axis: Callable[[list[float]], Axis],
    y_axis: Callable[[list[float]], Axis],
) -> Chart | None:
    if not (points := [point for line in lines for point in line.points]):
        return None
    across, up = x_axis([point.x for point in points]), y_axis([point.y for point in points])
    right, bottom = size[0] - _RIGHT, size[1] - _BOTTOM
    labelled: list[tuple[float, float]] = []

    def x_of(value: float) -> float:
        return round(_LEFT + across.share(value) * (right - _LEFT), 1)

    def y_of(value: float) -> float:
        return round(bottom - up.share(value) * (bottom - _TOP), 1)

    def placed(point: Point) -> Point:
        x, y = x_of(point.x), y_of(point.y)
        if not point.label or any(
            abs(x - u) < _LABEL_WIDTH and abs(y - v) < _LABEL_HEIGHT for u, v in labelled
        ):
            return point._replace(x=x, y=y, label="")
        labelled.append((x, y))
        return point._replace(x=x, y=y)

    return Chart(
        *titles,
        *size,
        box=(_LEFT, _TOP, right, bottom),
        x_ticks=[(x_of(tick), _tick(tick)) for tick in across.ticks],
        y_ticks=[(y_of(tick), _tick(tick)) for tick in up.ticks],
        lines=[
            line._replace(points=list(map(placed, line.points))) for line in lines if line.points
        ],
    )


def _tick(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
