"""Where a step of Qwen3-30B-A3B goes: each launch of a layer, against its floor.

    python -m benchmarks.step [--weights fp8] [--tokens 1 8 64 8192]

Launches overlap, so each is charged the time from the previous one's end to its own. Up to 256
tokens are decoding requests with 1,152 tokens of context; more are one prompt.
"""

import json
import statistics
from typing import Any

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.ceilings import measure_ceilings
from benchmarks.contest import parser
from benchmarks.model import FORMATS, random_shape
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.cuda.timing import Stopwatch
from redline.kernels.gpu import GpuKernels
from redline.spec.floor import Ceilings, step_costs
from redline.worker.trial import TrialModel

_PRODUCTS = "qkv", "output", "router", "experts up", "experts down"


def experts_touched(kernels: GpuKernels, forward) -> float:
    """The distinct experts in a layer, on average."""
    route, counts = kernels.route, []

    def counting(*arguments, **options):
        routing = route(*arguments, **options)
        counts.append(int((routing.ids.unique() >= 0).sum()))
        return routing

    kernels.route = counting
    try:
        forward()
    finally:
        del kernels.route
    return statistics.mean(counts)


def profile_step(kernels: GpuKernels, trial: TrialModel, tokens: int, ceilings: Ceilings) -> dict:
    forward, layers, stopwatch = trial.forward(tokens), trial.shape.layers, Stopwatch()
    with kernels.runtime.rehearsal():
        forward()
    touched = experts_touched(kernels, forward)
    decoding = tokens <= 256
    size = (tokens, 1, 1152) if decoding else (1, tokens, tokens)
    floors = {
        name: cost.seconds(ceilings) * 1e6 / layers
        for name, cost in step_costs(trial.shape, *size, touched).items()
        if name != "head"
    }
    layer_us = stopwatch.microseconds(forward) / layers

    graph = stopwatch.capture(forward)
    graph.replay()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        graph.replay()
        torch.cuda.synchronize()
    events = [e for e in trace.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.end)
    per_layer = len(events) // layers
    ends = np.array([event.time_range.end for event in events[: layers * per_layer + 1]])
    times = np.median(np.diff(ends).reshape(layers, per_layer), 0)

    launches: list[dict[str, Any]] = []
    products, attention = iter(_PRODUCTS), "decode" if decoding else "prefill"
    for event, us in zip(events[1 + per_layer :], times, strict=False):
        name = next(products) if event.name == "matmul" else event.name
        name = "attention" if name == attention else name
        launches.append({"launch": name, "us": float(us), "floor_us": floors.get(name, 0.0)})
    totals = {"layer_us": layer_us, "floor_us": sum(floors.values()), "experts_touched": touched}
    return {"tokens": tokens, **totals, "launches": launches}


def describe(step: dict) -> str:
    lines = [
        f"{step['tokens']} tokens: {len(step['launches'])} launches and {step['layer_us']:.1f} us "
        f"a layer, {step['floor_us'] / step['layer_us']:.0%} of the floor; "
        f"{step['experts_touched']:.1f} experts touched"
    ]
    lines += [
        f"  {e['launch']:14}{e['us']:8.1f} us  floor {e['floor_us']:7.1f}" for e in step["launches"]
    ]
    return "\n".join(lines)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--weights", choices=FORMATS, default="fp8")
    arguments.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 64, 8192])
    arguments.add_argument("--layers", type=int, default=12)
    options = arguments.parse_args()
    kernels, ceilings = GpuKernels(Runtime.open(torch.device("cuda:0"))), measure_ceilings()
    trial = TrialModel(kernels, random_shape(options.weights), options.layers)
    steps = [profile_step(kernels, trial, tokens, ceilings) for tokens in options.tokens]
    card = kernels.runtime.card.name
    if options.json:
        print(json.dumps({"card": card, "ceilings": ceilings._asdict(), "steps": steps}))
    else:
        print(f"{card}, random {options.weights} weights", *map(describe, steps), sep="\n")


if __name__ == "__main__":
    main()
