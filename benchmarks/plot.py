"""Draws the share of the floor by batch size, from the other benchmarks' --json output.

python -m benchmarks.plot experts.json server.json docs/floor.svg
"""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.harness.shapes import PREFILL

OURS, THEIRS = "#c8102e", "#6b7280"
_SHAPES = {"qwen": ("Qwen3.5", "o-"), "glm": ("GLM-5", "s--")}


def draw_experts(axes, rows: list[dict], form: str) -> None:
    for shape, (name, style) in _SHAPES.items():
        case = shape, form, "uniform"
        mine = [row for row in rows if (row["shape"], row["format"], row["routing"]) == case]
        shares = {row["tokens"]: row["floor_us"] / row["us"] for row in mine}
        axes.plot(shares.keys(), shares.values(), style, color=OURS, label=f"Redline, {name}")
        shares = {
            row["tokens"]: row["floor_us"] / min(row["peers_us"].values())
            for row in mine
            if row["peers_us"]
        }
        axes.plot(shares.keys(), shares.values(), style, color=THEIRS, label=f"Best peer, {name}")
    label(axes, f"Expert layer, {form.upper()}", sorted({row["tokens"] for row in rows}))


def draw_server(axes, result: dict) -> None:
    floors = result["floors"]
    sizes = [PREFILL if case == "prefill" else int(case.split()[1]) for case in floors]
    for key, name, color in ("redline", "Redline", OURS), ("best_peer", "Best peer", THEIRS):
        if rates := result.get(key):
            shares = [rates[case]["tokens_per_s"] / floor for case, floor in floors.items()]
            axes.plot(sizes[:-1], shares[:-1], "o-", color=color, label=name)
            axes.plot(sizes[-1], shares[-1], "o", color=color)  # the last point is prefill
    label(axes, f"{result['model']} {result['weights'].upper()} over HTTP", sizes)


def label(axes, title: str, sizes: list[int]) -> None:
    axes.set(title=title, xscale="log", xlabel="Tokens in the step", ylim=(0, 1))
    axes.set_xticks(sizes, map(str, sizes))
    axes.minorticks_off()
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower center", fontsize="small", frameon=False)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    for name in "experts", "server", "picture":
        arguments.add_argument(name, type=Path)
    options = arguments.parse_args()
    experts, server = (json.loads(path.read_text()) for path in (options.experts, options.server))

    matplotlib.rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    first, second, third = figure.subplots(1, 3, sharey=True)
    draw_experts(first, experts["rows"], "nvfp4")
    draw_experts(second, experts["rows"], "fp8")
    draw_server(third, server)
    first.set_ylabel("Share of the floor")
    figure.suptitle(f"{' and '.join(sorted({experts['card'], server['card']}))}, random weights")
    figure.savefig(options.picture)


if __name__ == "__main__":
    main()
