"""Seconds from launch to the first token, with random weights: Redline, then SGLang.

    python -m benchmarks.start [--model Qwen3.5-122B-A10B] [--weights nvfp4] [--starts 3]

A server's first start fills its caches of compiled kernels. Its figure is the median of the others.
"""

import importlib.util
import json
import shlex
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from benchmarks.contest import parser
from benchmarks.launch import serving
from benchmarks.model import add_model_options, write_config
from benchmarks.server import sglang_flags

_FLAGS = "--disable-radix-cache --context-length 9000 --max-running-requests 64"  # as SGLang's
_REQUEST = {"input_ids": list(range(1000, 1016)), "sampling_params": {"max_new_tokens": 1}}


def time_start(module: str, folder: Path, flags: str) -> dict[str, Any]:
    launched = time.perf_counter()
    with serving(module, folder, shlex.split(flags)) as client:
        client.post("/generate", json=_REQUEST).raise_for_status()
        seconds = time.perf_counter() - launched
        phases = client.get("/server_info").json().get("startup_seconds", {})
    return {"seconds": seconds, "phases": phases}


def time_starts(folder: Path, count: int, module: str, flags: str) -> dict[str, Any]:
    starts = [time_start(module, folder, flags) for _ in range(count)]
    warm = statistics.median(start["seconds"] for start in starts[1:])
    return {"warm_seconds": warm, "starts": starts}


def main() -> None:
    arguments = parser(__doc__)
    add_model_options(arguments)
    arguments.add_argument("--layers", type=int, help="default: all")
    arguments.add_argument("--starts", type=int, default=2, help="of each server")
    arguments.add_argument("--flags", default="", help="more flags for Redline")
    arguments.add_argument("--sglang-flags", default="", help="more flags for SGLang")
    options = arguments.parse_args()
    if options.starts < 2:
        arguments.error("--starts must be at least 2: the first only fills the caches")

    results, failure = {}, {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        configure = partial(write_config, folder, options.weights, options.model, options.layers)
        measure = partial(time_starts, folder, options.starts)
        configure()
        results["redline"] = measure("redline.launch_server", f"{_FLAGS} {options.flags}")
        if not options.no_peers and importlib.util.find_spec("sglang"):
            configure(peer=True)
            try:
                results["sglang"] = measure("benchmarks.peers.sglang_server", sglang_flags(options))
            except (RuntimeError, httpx.HTTPError) as error:
                failure["sglang_error"] = repr(error)

    if options.json:
        what = {name: vars(options)[name] for name in ("model", "layers", "weights")}
        print(json.dumps({**what, **results, **failure}))
        return
    print(f"{options.layers or 'All'} layers of {options.model}, random {options.weights} weights")
    for server, result in results.items():
        first, *_, last = result["starts"]
        phases = "".join(f", {name} {seconds:.1f}" for name, seconds in last["phases"].items())
        print(f"{server:8}{result['warm_seconds']:6.1f} s (first {first['seconds']:.1f}){phases}")
    if "sglang" in results:
        ours, theirs = (result["warm_seconds"] for result in results.values())
        print(f"Redline takes {ours / theirs:.2f} of SGLang's time")
    if failure:
        print(f"No figure for SGLang: {failure['sglang_error']}")


if __name__ == "__main__":
    main()
