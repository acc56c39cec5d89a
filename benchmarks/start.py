"""Times a launch up to the first token, with random weights: Redline, and then its peers.

    python -m benchmarks.start [--model Qwen3.5-122B-A10B] [--weights nvfp4] [--starts 3]

A server's first start fills its caches of compiled kernels, so its figure is the median of the
later starts. All have the limits and CUDA graph sizes of `benchmarks.server`.
"""

import statistics
from typing import Any

from benchmarks.harness.kernel_timing import parser
from benchmarks.harness.servers import (
    Runs,
    Server,
    describe_start,
    finish,
    first_token,
    model_folders,
    run_servers,
)
from benchmarks.server import add_options, peer_servers, redline_server
from redline.spec.model_config import read_shape


def report(runs: Runs) -> list[str]:
    warm = {name: run["warm_seconds"] for name, run in runs.items() if "warm_seconds" in run}
    lines = []
    for name, seconds in warm.items():
        first, *_, last = runs[name]["starts"]
        others = f"first {first['seconds']:.1f} s, last {describe_start(last)}"
        lines.append(f"{name:24}{seconds:6.1f} s; {others}")
        if runs[name]["peer"] and "Redline" in warm:
            lines.append(f"Redline takes {warm['Redline'] / seconds:.2f} of that time")
    return lines


def main() -> None:
    arguments = parser(__doc__)
    add_options(arguments)
    arguments.add_argument("--starts", type=int, default=2, help="of each server")
    options = arguments.parse_args()
    if options.starts < 2:
        arguments.error("--starts must be at least 2: the first only fills the caches")

    def run(server: Server, results: dict[str, Any]) -> None:
        starts = results["starts"] = []
        for _ in range(options.starts):
            start: dict[str, Any] = {}
            with first_token(server, folders, start):
                starts.append(start)
        results["warm_seconds"] = statistics.median(start["seconds"] for start in starts[1:])

    with model_folders(options) as folders:
        shape = read_shape(folders.ours)
        runs = run_servers([redline_server(options, shape), *peer_servers(options, shape)], run)

    what = {name: vars(options)[name] for name in ("model", "layers", "weights")}
    title = f"{options.layers or 'All'} layers of {options.model}, random {options.weights} weights"
    finish(options, what, runs, [title, *report(runs)])


if __name__ == "__main__":
    main()
