"""Draws Redline's rates beside the best peer's, from the --json output of `benchmarks.server`.

python -m benchmarks.plot_lead server.json docs/lead.svg
"""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.harness.shapes import PREFILL
from benchmarks.plot import OURS, THEIRS


def draw_case(axes, title: str, ours: float, theirs: float) -> None:
    bars = axes.bar(["Redline", "Best peer"], [ours, theirs], color=[OURS, THEIRS], width=0.7)
    axes.bar_label(bars, fmt="{:,.0f}", padding=2)
    axes.set(title=f"{title}: {ours / theirs:.2f} times", yticks=[])
    axes.title.set_size("medium")
    axes.margins(y=0.2)
    axes.spines[["left", "right", "top"]].set_visible(False)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    for name in "server", "picture":
        arguments.add_argument(name, type=Path)
    options = arguments.parse_args()
    result = json.loads(options.server.read_text())
    if "best_peer" not in result:
        arguments.error(f"{options.server} is of a run without a peer")

    matplotlib.rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(9.5, 2.2), layout="constrained")
    for axes, case in zip(
        figure.subplots(1, len(result["redline"])), result["redline"], strict=True
    ):
        rates = (result[server][case]["tokens_per_s"] for server in ("redline", "best_peer"))
        draw_case(
            axes, f"Prefill of {PREFILL:,}" if case == "prefill" else case.capitalize(), *rates
        )
    what = f"{result['model']}, random {result['weights'].upper()} weights"
    figure.suptitle(f"Tokens a second over HTTP: {what}, one {result['card']}")
    figure.savefig(options.picture)


if __name__ == "__main__":
    main()
