"""Draws the agents that each server serves, from the --json output of `benchmarks.agents fleet`.

python -m benchmarks.plot_lead fleet.json docs/lead.svg
"""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.harness.agent_workloads import FLEET_TOKENS_PER_S, FLEET_TTFT_MS
from benchmarks.plot import OURS, THEIRS

_RESULT = "fleet within the limits"


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    for name in "fleet", "picture":
        arguments.add_argument(name, type=Path)
    options = arguments.parse_args()
    result = json.loads(options.fleet.read_text())
    runs = {name: run for name, run in result["runs"].items() if _RESULT in run.get("cases", ())}
    if len(runs) < 2:
        arguments.error(f"{options.fleet} has the fleets of fewer than two servers")

    matplotlib.rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(8, 0.8 + 0.45 * len(runs)), layout="constrained")
    axes = figure.subplots()
    agents = [run["cases"][_RESULT]["agents"] for run in runs.values()]
    colors = [THEIRS if run["peer"] else OURS for run in runs.values()]
    axes.bar_label(axes.barh([*runs], agents, color=colors), fmt="{:.0f} agents", padding=4)
    limits = f"p90 TTFT within {FLEET_TTFT_MS / 1000:g} s, and {FLEET_TOKENS_PER_S} tokens a second"
    axes.set(xticks=[], xlabel=f"{limits} for the median turn")
    axes.invert_yaxis()
    axes.margins(x=0.13)
    axes.spines[["bottom", "right", "top"]].set_visible(False)
    figure.suptitle(
        f"Coding agents served: {result['model']}, random weights, one {result['card']}"
    )
    figure.savefig(options.picture)


if __name__ == "__main__":
    main()
