"""Shows where a step's time goes: each kind of kernel launch, beside its floor.

    python -m benchmarks.step [--model Qwen3.5-122B-A10B] [--weights fp8] [--tokens 1 8 64 8192]

Launches overlap, so each is charged the time from the previous one's end to its own end. Up to 256
tokens are run as a decode batch, and more as one prompt. `--ranks` times one TP rank's share,
without collectives. With `--beside N`, the tokens are always a prompt, beside N decoding requests.
Only a layer's time is then given, with prompt activations in bf16 and in FP8.
"""

import argparse
import itertools
import json
import statistics
from collections import defaultdict
from functools import partial

import torch
from msgspec.structs import replace
from torch.profiler import ProfilerActivity, profile

from benchmarks.harness.ceilings import measure_ceilings
from benchmarks.harness.kernel_timing import parser
from benchmarks.harness.shapes import add_model_options, random_shape
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.cuda.timing import GraphTimer
from redline.kernels.gpu import GpuKernels
from redline.kernels.ops.gemm.tiles import GemmShape
from redline.spec.cost.cards import Ceilings
from redline.spec.cost.floor import Cost, gemm_cost, step_costs
from redline.spec.layers.blocks import MoeSpec
from redline.spec.shape import ModelShape
from redline.worker.trial import TrialModel

_MOST_ROWS = 256
# An operation's floor is charged to the first kernel in decode, and to the second in prefill.
_CHARGED = {
    "attention": ("decode", "prefill"),
    "delta state": ("recur", "scan"),
}
_IN_SINGLE_TOKEN_MOE = "router", "experts", "mlp"  # the last is the shared expert


def experts_touched(kernels: GpuKernels, forward) -> float:
    """Runs a forward pass, and returns the mean number of distinct experts in a layer."""
    counts = []

    def counting(route, *arguments, **options):
        routing = route(*arguments, **options)
        counts.append(int((routing.ids.unique() >= 0).sum()))
        return routing

    routes = kernels.route, kernels.route_scored
    kernels.route, kernels.route_scored = (partial(counting, route) for route in routes)
    enabled, kernels.single_token_moe.enabled = kernels.single_token_moe.enabled, False
    try:
        forward()
    finally:
        kernels.route, kernels.route_scored = routes
        kernels.single_token_moe.enabled = enabled
    return statistics.mean(counts)


def gemms_of(kernels: GpuKernels, forward) -> list[GemmShape]:
    kernels.gemms.shapes = shapes = []
    try:
        forward()
    finally:
        kernels.gemms.shapes = None
    return shapes


def _single_token_moe_cost(shape: ModelShape) -> Cost:
    layer = next(layer for layer in shape.layers if isinstance(layer.mlp, MoeSpec))
    costs = step_costs(replace(shape, layers=(layer,)), 1, 1, 1)
    return Cost(sum(costs[each].bytes for each in _IN_SINGLE_TOKEN_MOE if each in costs), 0)


def profile_step(kernels: GpuKernels, trial: TrialModel, tokens: int, ceilings: Ceilings) -> dict:
    forward, shape, timer = trial.forward(tokens), trial.shape, GraphTimer()
    with kernels.runtime.dry_run():
        gemms = iter(gemms_of(kernels, forward))
    touched, prompt = experts_touched(kernels, forward), tokens > trial.rows
    costs = step_costs(
        shape, *((1, tokens, tokens) if prompt else (tokens, 1, trial.context)), touched
    )
    del costs["head"]
    layer_us = timer.microseconds(forward) / len(shape.layers)

    graph = timer.capture(forward)
    graph.replay()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        graph.replay()
        torch.cuda.synchronize()
    events = [e for e in trace.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.end)

    times, floors, summing = defaultdict(list), {}, False
    for before, event in itertools.pairwise(events):
        name = event.name if event.name.isidentifier() else "one of torch's"
        if name.endswith("gemm"):
            gemm = next(gemms)
            name = f"{'experts' if gemm.experts else 'dense'} {gemm.rows} x {gemm.k}"
            counts = tokens * gemm.choices, touched if gemm.experts else 1
            floors[name] = gemm_cost(gemm.format, gemm.rows, gemm.k, *counts)
            summing |= bool(gemm.experts)
        elif name == "moe_single_token":
            floors[name], summing = _single_token_moe_cost(shape), True
        elif name == "add_norm" and summing:
            name, summing = "experts' sum and norm", False
        times[name].append(event.time_range.end - before.time_range.end)
    for operation, names in _CHARGED.items():
        if (whole := costs.get(operation)) and (count := len(times.get(names[prompt], ()))):
            floors[names[prompt]] = Cost(whole.bytes / count, whole.flops / count)
    launches = [
        {
            "launch": name,
            "per_layer": len(each) / len(shape.layers),
            "us": statistics.median(each),
            "floor_us": floors[name].seconds(ceilings) * 1e6 if name in floors else 0.0,
        }
        for name, each in times.items()
    ]
    floor_us = sum(cost.seconds(ceilings) for cost in costs.values()) * 1e6 / len(shape.layers)
    totals = {"layer_us": layer_us, "floor_us": floor_us, "experts_touched": touched}
    return {"tokens": tokens, **totals, "launches": launches}


def compare_activations(
    kernels: GpuKernels, shape: ModelShape, options: argparse.Namespace
) -> dict[str, list[float]]:
    """A layer's microseconds for each prompt length."""
    sizes, timer = {"rows": options.beside + 1, "context": options.context}, GraphTimer()
    times = {}
    for name in "bf16", "fp8":
        variant = replace(shape, fp8_prompts=name == "fp8")
        trial = TrialModel(kernels, variant, options.layers, **sizes)
        steps = [trial.forward(tokens, options.beside) for tokens in options.tokens]
        with kernels.runtime.dry_run():
            for step in steps:
                step()
        times[name] = [round(timer.microseconds(s) / len(trial.shape.layers), 1) for s in steps]
    return times


def describe(step: dict) -> str:
    lines = [
        f"{step['tokens']} tokens: {step['layer_us']:.1f} us a layer, "
        f"{step['floor_us'] / step['layer_us']:.0%} of the floor of {step['floor_us']:.1f}; "
        f"{step['experts_touched']:.1f} experts touched"
    ]
    lines += [
        f"  {e['launch']:22}{e['per_layer']:5.2f} x{e['us']:8.1f} us  floor {e['floor_us']:7.1f}"
        for e in step["launches"]
    ]
    return "\n".join(lines)


def main() -> None:
    arguments = parser(__doc__, peers=False)
    add_model_options(arguments)
    arguments.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 64, 8192])
    arguments.add_argument("--layers", type=int, default=12)
    arguments.add_argument("--context", type=int, default=1152, help="of each decoding request")
    arguments.add_argument("--ranks", type=int, default=1, help="time one rank's share of these")
    arguments.add_argument("--dense-format", choices=["stored", "fp8"], default="stored")
    arguments.add_argument("--prompt-activations", choices=["auto", "bf16", "fp8"], default="auto")
    arguments.add_argument("--beside", type=int, help="requests that decode beside a prompt")
    options = arguments.parse_args()
    kernels, ceilings = GpuKernels(Runtime.open(torch.device("cuda:0"))), measure_ceilings()
    shape = random_shape(options.weights, options.model, options.ranks)
    usual = shape.declares_fp8_activations and kernels.runtime.card.has_wgmma
    fp8_prompts = {"auto": usual, "bf16": False, "fp8": True}[options.prompt_activations]
    shape = replace(shape, dense_format=options.dense_format, fp8_prompts=fp8_prompts)
    if options.beside is not None:
        times = compare_activations(kernels, shape, options)
        print(json.dumps({"card": kernels.runtime.card.name, "tokens": options.tokens, **times}))
        return
    rows = max((tokens for tokens in options.tokens if tokens <= _MOST_ROWS), default=1)
    trial = TrialModel(kernels, shape, options.layers, rows=rows, context=options.context)
    steps = [profile_step(kernels, trial, tokens, ceilings) for tokens in options.tokens]
    card = kernels.runtime.card.name
    share = f" (one rank of {options.ranks})" * (options.ranks > 1)
    if options.json:
        print(json.dumps({"card": card, "ceilings": ceilings._asdict(), "steps": steps}))
    else:
        dense = ", the dense ones in FP8" * (options.dense_format == "fp8")
        print(f"{card}, {options.model}{share}, random {options.weights} weights{dense}")
        print(*map(describe, steps), sep="\n")


if __name__ == "__main__":
    main()
