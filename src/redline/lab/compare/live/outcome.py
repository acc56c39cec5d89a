"""Says what a search found: the launch line to use, its gain, and how each setting did."""

from typing import Any

import numpy as np

from redline.lab.compare.comparison import Comparison
from redline.lab.compare.criteria import METRICS
from redline.lab.compare.live.search import Search
from redline.lab.compare.wording import interval, percent
from redline.lab.io.tables import Section, Table, counted, figure

_SHOWN = 10


def describe(search: Search, final: Comparison) -> tuple[dict[str, Any], list[Section]]:
    """Returns the JSON and the text. B wins if it is better at some load, and worse at none."""
    rows, metric = [row for row in final.rows if row.decides], METRICS[search.metric]
    verdicts, ranking = {row.verdict for row in rows}, search.ranking
    won = "better" in verdicts and "worse" not in verdicts
    known = won or "worse" in verdicts or verdicts == {"same"}
    best = search.settings[search.finalists[won]] if known else None
    title = "No setting is confirmed; a larger --budget, --rounds or --margin may settle it"
    if best:
        title = f"{'Best found' if won else 'Found nothing better than A'}: {best.label}"
    gains = [
        f"{row.title} at {row.load}: {figure(row.a)} for A, {figure(row.b)} {metric.unit} for B"
        + (f", {percent(row.change)} ({interval(row)})" if row.low is not None else "")
        for row in rows
    ] or ["No two settings were compared."]
    if 0 in search.failures and rows:
        gains.append("The first values failed, so A is the first setting that ran.")
    settings: list[dict[str, Any]] = [
        {
            "label": search.settings[index].label,
            "trials": len(values := search.values(index)),
            "values": np.mean(values, 0).tolist() if values else [],
            "error": search.failures.get(index),
        }
        for index in (*ranking, *search.failures)
    ]
    cells = [
        [str(one["trials"]), ", ".join(map(figure, one["values"])), one["label"]]
        for one in settings[: min(len(ranking), _SHOWN)]
    ]
    header = ["Trials", f"{metric.title} ({metric.unit})", "Setting"]
    notes = [f"Failed: {one['label']}: {one['error']}" for one in settings[len(ranking) :]]
    tried = f"Tried {len(settings)} of {len(search.settings)} settings"
    if len(settings) < len(search.settings):
        notes.append("An untried setting may be better still. A smaller --margin tries more.")
    launch = best and best.command.shown
    document = {"best": best and best.label, "launch": launch, "metric": search.metric}
    return document | {"grid": len(search.settings), "settings": settings}, [
        Section(title, [f"$ {launch}" if launch else "", *gains]),
        Section(
            f"{tried}, in {counted(len(search.trials), 'trial')}", [Table(header, cells), *notes]
        ),
    ]
