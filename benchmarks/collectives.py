"""Times this machine's all-reduce between ranks, and measures the link for `redline plan --link`.

    python -m benchmarks.collectives --ranks 8 --output link.json

Our all-reduce is timed from the ranks' partial outputs to the next layer's normed input. Beside it
runs NCCL's or Gloo's own all-reduce, followed by the same norm. The server cannot use that one,
because its order of addition depends on the message size. The floor is the time to send the fewest
bytes that any all-reduce must, at the link's rate.
"""

import argparse
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as processes

from redline.engine.executor.rank_links import with_best_backend
from redline.engine.ipc.listener import listen
from redline.kernels.batch import Batch, BlockOutput
from redline.parallel.all_reduce import AllReduce
from redline.parallel.group import CollectiveStats
from redline.parallel.links import large_rates, microseconds
from redline.parallel.ranks import Ranks, join, open_store
from redline.spec.cost.collectives import sums_in_one_round
from redline.spec.parallel import ParallelConfig, RankInfo


def _open_kernels(device: torch.device):
    if device.type == "cpu":
        from redline.kernels.cpu import CpuKernels

        kernels = CpuKernels(1)
        kernels.prepare("add_norm")
        return kernels
    from redline.kernels.cuda.runtime import Runtime
    from redline.kernels.gpu import GpuKernels

    return GpuKernels(Runtime.open(device))


def _row(kernels, choices: dict[str, Ranks], tokens: int, hidden: int) -> dict:
    device, usual = kernels.device, next(iter(choices.values())).tensor
    part = torch.zeros(tokens, hidden, device=device)
    residual, gain = part.clone(), part.new_ones(hidden)
    part = part.bfloat16() if device.type == "cuda" else part
    count, columns = part.new_full([1], tokens, dtype=torch.int32), [part[:, 0]] * 4

    def norm(branch: BlockOutput) -> None:
        kernels.add_norm(residual, branch, 1.0, gain, 1e-6, count)

    def all_reduce() -> None:
        dist.all_reduce(part, group=usual.handle)
        norm(BlockOutput(part))

    row = {"tokens": tokens, "bytes": part.nbytes}
    row["exchanges"] = 1 if sums_in_one_round(usual.size, part.nbytes) else 2
    for name, ranks in choices.items():
        sums = AllReduce(ranks, kernels, Batch(count, *columns, tables=None))
        row[f"{name}_us"] = microseconds(
            lambda sums=sums: norm(sums.attention(BlockOutput(part))), usual, device
        )
    row["all_reduce_us"] = microseconds(all_reduce, usual, device)
    return row


def _measure(rank: int, args: argparse.Namespace, port: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    device = torch.device("cpu" if args.device == "cpu" else f"cuda:{rank}")
    kernels, backend = _open_kernels(device), "gloo" if args.device == "cpu" else "nccl"
    torch.set_num_threads(1)
    ranks = join(
        RankInfo(ParallelConfig(args.ranks), rank),
        open_store("127.0.0.1", port),
        backend,
        CollectiveStats(),
    )
    choices, reason = {backend: ranks}, "the ranks run on the CPU"
    if device.type == "cuda":
        direct, name, reason = with_best_backend(ranks, device, args.hidden, None)
        choices[name] = direct
    rows = [_row(kernels, choices, tokens, args.hidden) for tokens in args.tokens]

    word, rate = torch.zeros(4, device=device), large_rates(ranks.tensor, device).all_gather
    latency = microseconds(lambda: ranks.tensor.all_gather(word), ranks.tensor, device)
    for row in rows:
        row["floor_us"] = 2 * (1 - 1 / args.ranks) * row["bytes"] / rate / 1e3
    if rank == 0:
        where = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU processes"
        link = {"link_gb_s": rate, "link_latency_us": latency, "backend": backend}
        about = {"device": where, "ranks": args.ranks, "hidden": args.hidden, "probe": reason}
        _report({"format_version": 1, **about, **link, "sums": rows}, args.output)
    ranks.tensor.all_gather(torch.zeros(1, device=device)).sum().item()
    sys.stdout.flush()
    os._exit(0)  # NCCL does not shut down while graphs hold its kernels


def _report(result: dict, output: Path | None) -> None:
    print(f"{result['ranks']} x {result['device']}, {result['hidden']} wide: {result['probe']}.")
    print("".join(f"{name:>15}" for name in result["sums"][0]))
    for row in result["sums"]:
        print("".join(f"{v:>15,}" if isinstance(v, int) else f"{v:>15,.1f}" for v in row.values()))
    print(
        f"An exchange by {result['backend']} takes {result['link_latency_us']:.1f} us, and a rank "
        f"sends {result['link_gb_s']:.2f} GB/s."
    )
    if output:
        output.write_text(json.dumps(result, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    gpus = torch.cuda.device_count()
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda" if gpus else "cpu")
    parser.add_argument("--ranks", type=int, default=max(gpus, 2))
    parser.add_argument("--hidden", type=int, default=6144)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 64, 256, 2048])
    parser.add_argument("--output", type=Path, help="a JSON file for `redline plan --link`")
    args = parser.parse_args()
    args.tokens.sort()
    if args.ranks < 2 or (args.device == "cuda" and args.ranks > gpus):
        parser.error(f"--ranks must be from 2 to the number of GPUs, {gpus}; or use --device cpu")
    if args.tokens[0] < 1 or args.hidden < 1 or args.hidden % (8 * args.ranks):
        parser.error("--tokens must be positive, and --hidden a multiple of 8 times --ranks")
    listener = listen("127.0.0.1", 0, "the loopback interface")
    store = open_store(*listener.getsockname(), listener.detach())
    processes.spawn(_measure, (args, store.port), args.ranks)


if __name__ == "__main__":
    main()
