"""Times one MoE layer, from given routing to the weighted sum, beside its peers and the floor.

python -m benchmarks.experts [--formats nvfp4 int4_g128 fp8] [--routing uniform skewed]
"""

import itertools
import statistics
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.harness.kernel_timing import OURS, KernelBenchmark, parser
from benchmarks.peers.experts import PEERS, Layer
from redline.kernels.gpu import GpuKernels
from redline.kernels.ops.gemm import reference
from redline.kernels.ops.gemm.packing import PIECE_BYTES, Tiled
from redline.kernels.ops.norm.gpu import sum_block_output
from redline.kernels.selftest.inputs import Inputs
from redline.spec.cost.floor import gemm_cost

EXPERTS, CHOICES = 256, 8
# The hidden size and expert width of Qwen3.5-122B-A10B, and of one rank of GLM-5 at TP 8.
SHAPES = {"qwen": (3072, 1024), "glm": (6144, 256)}
_CHECKED_TOKENS = 4
_TUNING_SEED, _TIMING_SEED = 1, 2


def make_calls(seed: int, tokens: int, hidden: int, routing: str) -> list[tuple]:
    """Gives each call its own routing, so that it does not find its experts' weights in L2."""
    inputs, calls = Inputs(torch.device("cuda"), seed * 10_000 + tokens), []
    for _ in range(16 if tokens <= 8 else 4 if tokens <= 256 else 2):
        scores = -(inputs.around_one(tokens, EXPERTS) - 0.5).log()
        if routing == "skewed":  # Zipf's law: the n-th most popular is wanted 1/n as much
            scores *= inputs.around_one(EXPERTS).argsort() + 1
        ids = scores.topk(CHOICES, largest=False).indices.int()
        weights = inputs.around_one(tokens, CHOICES).softmax(1)
        calls.append((inputs.normal(tokens, hidden), weights, ids, inputs.ints([tokens])))
    return calls


def our_layer(
    kernels: GpuKernels,
    up: Tiled,
    down: Tiled,
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    count: Tensor,
) -> Tensor:
    routing = kernels.router.group(ids, weights, EXPERTS, count)
    return sum_block_output(kernels.runtime, kernels.experts(x, up, down, routing), count)


def expected_rows(layer: Layer, call: tuple) -> Tensor:
    x, weights, ids = (tensor[-_CHECKED_TOKENS:] for tensor in call[:3])
    values = reference.experts(x, *layer, ids).unflatten(0, ids.shape)
    return (values * weights[..., None]).sum(1)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    formats = ["nvfp4", "int4_g128", "int4_g32", "fp8", "fp8_channel"]
    arguments.add_argument("--formats", nargs="+", choices=PIECE_BYTES, default=formats)
    arguments.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 64, 256, 2048, 8192])
    routings = ["uniform", "skewed"]
    arguments.add_argument("--routing", nargs="+", choices=routings, default=routings)
    arguments.add_argument("--tune", type=Path, metavar="TABLE", help="first tune, into this file")
    options = arguments.parse_args()
    bench = KernelBenchmark(options)
    kernels, inputs = bench.kernels, Inputs(bench.kernels.device)

    for shape, form in itertools.product(options.shapes, options.formats):
        hidden, width = SHAPES[shape]
        layer = Layer.random(inputs, form, hidden, width, EXPERTS)
        packed = kernels.pack([layer.gate, layer.up], gated=True), kernels.pack([layer.down])
        ours = partial(our_layer, kernels, *packed)
        if options.tune:
            batches = [make_calls(_TUNING_SEED, n, hidden, "uniform") for n in options.tokens]
            bench.tune(options.tune, ours, batches)
        peers = {}
        for name, (formats, build) in PEERS.items():
            if form in formats and not options.no_peers:
                with bench.peer(name):
                    peers[name] = build(layer)

        for routing, tokens in itertools.product(options.routing, options.tokens):
            calls = make_calls(_TIMING_SEED, tokens, hidden, routing)
            candidates = {OURS: ours}
            for name, variants in peers.items():
                with bench.peer(name):
                    candidates |= {f"{name}: {each}": run for each, run in variants(tokens).items()}
            touched = statistics.mean(ids.unique().numel() for _, _, ids, _ in calls)
            cost = gemm_cost(form, 3 * width, hidden, tokens * CHOICES, touched)
            case = {"shape": shape, "format": form, "routing": routing, "tokens": tokens}
            expected = expected_rows(layer, calls[0])
            bench.compare(case, candidates, calls, expected, cost.seconds(bench.ceilings))
    bench.finish()


if __name__ == "__main__":
    main()
