"""Shows on one card what it can of the all-reduce between ranks.

    python -m benchmarks.links sums [--hidden 6144]
    python -m benchmarks.links overlap [--model GLM-5] [--weights nvfp4] [--ranks 8]

`sums` times the one-launch sum with its norm, with a stream for each rank. `overlap` runs one
rank's share of a prompt, whole and as two halves, with copies through the host for the link.
Those copies take no SM, while NCCL's kernels would.
"""

import argparse
import dataclasses
import os
from functools import partial

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.harness.one_card_ranks import HostCopyGroup, StreamRanks
from benchmarks.harness.shapes import add_model_options, random_shape
from redline.kernels.batch import BlockOutput
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.cuda.timing import GraphTimer
from redline.kernels.gpu import GpuKernels
from redline.kernels.ops.norm.gpu import add_norm
from redline.parallel.ranks import first_alone
from redline.spec.cost.collectives import forward_exchanges
from redline.spec.parallel import ParallelConfig
from redline.worker.trial import TrialModel, some_layers

_SUMS_IN_GRAPH = 25


def sum_microseconds(
    runtime: Runtime, ranks: int, tokens: int, hidden: int, on_device: bool = False
) -> float:
    team, device = StreamRanks(runtime, ranks, hidden, on_device), runtime.device
    parts = torch.randn(ranks, tokens, hidden, device=device).bfloat16()
    residuals, gain = torch.zeros_like(parts, dtype=torch.float32), parts.new_ones(hidden).float()
    count = torch.tensor([tokens], dtype=torch.int32, device=device)

    def launch(box):
        branch = BlockOutput(parts[box.rank], mailbox=box)
        for _ in range(_SUMS_IN_GRAPH):
            normed = add_norm(runtime, residuals[box.rank], branch, 1.0, gain, 1e-6, count)
        return normed

    results = team.capture(launch)
    with team.deadline(0.5):
        microseconds = team.replay(6) / _SUMS_IN_GRAPH
    assert all(torch.equal(each, results[0]) for each in results)
    return microseconds


def linked_trial(kernels: GpuKernels, shape, ranks: int, layers: int, tokens: int) -> TrialModel:
    """Rank 0 of `ranks`, whose steps of `tokens` run as halves."""
    group = HostCopyGroup(ranks, 4 * tokens * shape.hidden)
    alone = dataclasses.replace(
        first_alone(ParallelConfig(ranks)), tensor=group, attention=group, overlap_tokens=tokens
    )
    return TrialModel(kernels, shape, layers, rows=1, ranks=alone)


def whole_forward(trial: TrialModel, tokens: int):
    forward, model = trial.forward(tokens), trial.model

    def run():
        ranks, model.ranks = model.ranks, dataclasses.replace(model.ranks, overlap_tokens=2**31)
        try:
            return forward()
        finally:
            model.ranks = ranks

    return run


def gemm_share_beside_copies(timer: GraphTimer, forward) -> float:
    """The share of the GEMMs' time in a profile during which a copy crossed the link."""
    graph = timer.capture(forward)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        graph.replay()
        torch.cuda.synchronize()
    gemms = [e.time_range for e in trace.events() if e.name.startswith("gemm")]
    copies = [e.time_range for e in trace.events() if "DtoH" in e.name or "HtoD" in e.name]
    shared = sum(max(0, min(a.end, b.end) - max(a.start, b.start)) for a in gemms for b in copies)
    return shared / sum(each.end - each.start for each in gemms)


def overlap_row(kernels: GpuKernels, trial: TrialModel, shape, tokens: int) -> dict:
    """Times are for a layer, and include a share of the embedding's exchange."""
    group, timer, layers = trial.model.ranks.attention, GraphTimer(), len(trial.shape.layers)
    halves, whole, sent = (
        trial.forward(tokens),
        whole_forward(trial, tokens),
        group.stats.sent_bytes,
    )
    with kernels.runtime.dry_run():
        halves()
        sent = group.stats.sent_bytes - sent
        whole()
    planned = forward_exchanges(some_layers(shape, layers), ParallelConfig(group.size), tokens)
    row = {"sent_bytes": sent, "planned_bytes": sum(each.sent_bytes for each in planned)}
    time = partial(timer.microseconds, replays=1)
    row |= {"whole_us": time(whole) / layers, "halves_us": time(halves) / layers}
    row["gemms_beside_copies"] = gemm_share_beside_copies(timer, halves)
    group.has_link = False
    row |= {"whole_no_link_us": time(whole) / layers, "halves_no_link_us": time(halves) / layers}
    group.has_link = True
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("sums").add_argument("--hidden", type=int, default=6144)
    add_model_options(overlap := commands.add_parser("overlap"))
    for name, default in ("--ranks", 8), ("--layers", 4), ("--tokens", 8192):
        overlap.add_argument(name, type=int, default=default)
    options = parser.parse_args()
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"  # or streams may share a hardware queue
    runtime = Runtime.open(torch.device("cuda:0"))
    print(runtime.card.name)
    if options.command == "sums":
        for on_device, place in enumerate(["host memory", "the card's memory"]):
            for ranks in 2, 4, 8:
                time = partial(sum_microseconds, runtime, ranks, hidden=options.hidden)
                times = (f"{n}: {time(n, on_device=bool(on_device)):.1f}" for n in (1, 2, 4))
                print(f"{ranks} ranks in {place}, us by tokens:", *times, sep="  ")
        return
    kernels, shape = GpuKernels(runtime), random_shape(options.weights, options.model)
    trial = linked_trial(kernels, shape, options.ranks, options.layers, options.tokens)
    print(f"{options.model}, one rank of {options.ranks}, random {options.weights} weights")
    for name, value in overlap_row(kernels, trial, shape, options.tokens).items():
        print(f"{name:24}{value:16,.2f}")


if __name__ == "__main__":
    main()
