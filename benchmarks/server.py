"""The headline benchmark: Redline and then each peer at its best, over HTTP with random weights.

    python -m benchmarks.server --model Qwen3.5-122B-A10B --weights nvfp4 [--dense-format fp8]

One client drives all the servers, which have the same limits, and caches with room for every
request. They have the same CUDA graph sizes too, except that vLLM's end at 2,048 tokens. Decode
follows prompts of 1,024 tokens. Its time is the difference between runs of 272 and 16 output
tokens, which cancels prefill and HTTP. The time to the first token includes any compiling, so run
the command twice for that figure.

Each peer that is installed runs in several configurations, and the best in each column counts.
`--peers`, `--sglang-experts`, `--sglang-plain` and `--vllm-plain` narrow that.

The floor has every step write the recurrent state, which Redline does only in every third.
Qwen3.8-Flash-Next's random n-gram table repeats about a million rows on both sides, so it is far
smaller than the published one.
"""

import argparse
import random
import shlex
import statistics
from typing import Any

import httpx
import torch
from msgspec.structs import replace

from benchmarks.harness.ceilings import measure_ceilings
from benchmarks.harness.dialects import Dialect, generate
from benchmarks.harness.kernel_timing import parser
from benchmarks.harness.servers import (
    REDLINE,
    Runs,
    Server,
    add_server_options,
    finish,
    first_token,
    model_folders,
    run_servers,
)
from benchmarks.harness.shapes import DEEPSEEK, HYBRID, PREFILL, add_model_options
from benchmarks.peers import sglang_setup, vllm_setup
from benchmarks.peers.installed import PEERS, add_peer_options, wanted
from benchmarks.step import experts_touched
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.gpu import GpuKernels
from redline.spec.buckets import buckets
from redline.spec.cost.floor import step_costs
from redline.spec.cost.memory import cache_bytes_per_token, state_pages
from redline.spec.model_config import read_shape
from redline.spec.shape import ModelShape
from redline.spec.step import PAGE_TOKENS
from redline.worker.trial import TrialModel

BATCHES = 1, 8, 64
PROMPT, SHORT, LONG = 1024, 16, 272
_REPEATS = 3  # only the cheap cases are repeated: decode at batch 1, and prefill
_CONTEXT = 9000
_LIMITS = f"""--disable-radix-cache --context-length {_CONTEXT} --chunked-prefill-size {PREFILL}
    --max-running-requests {max(BATCHES)}"""
_VLLM_LIMITS = f"""--no-enable-prefix-caching --max-model-len {_CONTEXT}
    --max-num-batched-tokens {PREFILL} --max-num-seqs {max(BATCHES)}"""
_TOKENS = 90_000  # the KV cache's capacity
_FEWEST_PROMPT_TOKENS = 16  # the size of Redline's smallest prefill graph
_SGLANG_POOLS = {
    HYBRID: f"--max-mamba-cache-size {max(BATCHES)}",
    # This fits 64 requests. SGLang's pages hold 256 tokens here, and by default its sliding-window
    # pool gets only a tenth.
    DEEPSEEK: "--max-total-tokens 131072 --swa-full-tokens-ratio 1",
}
_OURS, _DENSE_FP8 = "Redline", "Redline, FP8 dense"

Floors = dict[str, float]  # tokens a second, by case


def measure(client: httpx.Client, dialect: Dialect) -> dict[str, dict]:
    def run(batch: int, prompt: int, new: int) -> tuple[float, int]:
        """Returns the seconds that a batch took, and how many different last tokens it gave."""
        prompts = [random.choices(range(1000, 100_000), k=prompt) for _ in range(batch)]
        seconds, replies = generate(client, dialect, prompts, new)
        return seconds, len({reply[-1] for reply in replies})

    random.seed(0)
    for batch in BATCHES:  # the peers compile and load kernels at their first use
        run(batch, min(PROMPT, 2 * PREFILL // batch), 8)
    run(1, PREFILL, 1)
    results = {}
    for batch in BATCHES:
        rates = []
        for _ in range(_REPEATS if batch == 1 else 1):
            short, _ = run(batch, PROMPT, SHORT)
            long, distinct = run(batch, PROMPT, LONG)
            rates.append(batch * (LONG - SHORT) / (long - short))
        # Far fewer distinct tokens than requests would mean that routing had collapsed.
        results[f"batch {batch}"] = _summary(rates) | {"distinct_last_tokens": distinct}
    rates = [PREFILL / run(1, PREFILL, 1)[0] for _ in range(_REPEATS)]
    return results | {"prefill": _summary(rates)}


def _summary(rates: list[float]) -> dict[str, Any]:
    return {"tokens_per_s": statistics.median(rates), "samples": rates}


def floors(shape: ModelShape) -> tuple[Floors, Floors]:
    """Returns the floors as stored and with FP8 dense weights.

    A trial of a few layers shows how many experts each case really touches.
    """
    ceilings = measure_ceilings()
    kernels = GpuKernels(Runtime.open(torch.device("cuda:0")))
    trial, stored, rounded = TrialModel(kernels, shape, 4), {}, {}
    cases = {f"batch {batch}": (batch, 1, PROMPT + (SHORT + LONG) // 2) for batch in BATCHES}
    for name, (requests, tokens, context) in (cases | {"prefill": (1, PREFILL, PREFILL)}).items():
        touched = experts_touched(kernels, trial.forward(requests * tokens))
        for rates, held in (stored, shape), (rounded, replace(shape, dense_format="fp8")):
            costs = step_costs(held, requests, tokens, context, touched).values()
            rates[name] = requests * tokens / sum(cost.seconds(ceilings) for cost in costs)
    return stored, rounded


def add_options(arguments: argparse.ArgumentParser) -> None:
    add_model_options(arguments)
    add_server_options(arguments)
    add_peer_options(arguments)
    arguments.add_argument(
        "--sglang-experts",
        nargs="+",
        choices=sglang_setup.EXPERTS,
        help="run SGLang with each of these kernels for NVFP4 (default: all that are installed)",
    )


def redline_server(options: argparse.Namespace, shape: ModelShape) -> Server:
    flags = shlex.split(f"{_LIMITS} --max-total-tokens {_with_state(shape)} {options.flags}")
    return Server(_OURS, REDLINE, flags)


def peer_servers(options: argparse.Namespace, shape: ModelShape) -> list[Server]:
    graphs = buckets(max(BATCHES)), buckets(PREFILL, _FEWEST_PROMPT_TOKENS)
    servers = []
    if wanted(options, "sglang"):
        limits = f"{_LIMITS} --mem-fraction-static 0.97 --max-total-tokens {_TOKENS}"
        limits += f" {_SGLANG_POOLS.get(options.model, '')}"
        servers += sglang_setup.candidate_servers(options, limits, *graphs)
    if wanted(options, "vllm"):
        # It rounds a hybrid's requests up to blocks of about 2,000 tokens, and all must still fit.
        size = 2 * _with_state(shape) * cache_bytes_per_token(shape, "bf16")
        limits = f"{_VLLM_LIMITS} --kv-cache-memory-bytes {size}"
        servers += vllm_setup.candidate_servers(options, limits, *graphs)
    return servers


def _with_state(shape: ModelShape) -> int:
    """The cache's tokens where recurrent state is kept in its pages. SGLang has a separate pool."""
    return _TOKENS + max(BATCHES) * PAGE_TOKENS * state_pages(shape, "bf16")


def best_peer(runs: Runs, engine: str = "") -> dict[str, dict]:
    """Returns each case's figures from the fastest of the peers, or of one's configurations."""
    peers = (run for name, run in runs.items() if run["peer"] and name.startswith(engine))
    measured = [run["cases"] for run in peers if "cases" in run]
    return {
        case: max((cases[case] for cases in measured), key=lambda each: each["tokens_per_s"])
        for case in (measured[0] if measured else ())
    }


def report(runs: Runs, stored: Floors, rounded: Floors) -> list[str]:
    measured = {name: run["cases"] for name, run in runs.items() if "cases" in run}
    rates = {name: [cases[c]["tokens_per_s"] for c in stored] for name, cases in measured.items()}
    peers = {name: own for name, own in rates.items() if runs[name]["peer"]}
    if len(peers) > 1:
        peers = {"the best peer": [best_peer(runs)[c]["tokens_per_s"] for c in stored]} | peers
    rows = [("tokens a second", list(stored))]
    for name, own in rates.items():
        rows.append((name, [f"{rate:,.0f}" for rate in own]))
        if name not in peers:
            floor = (rounded if name == _DENSE_FP8 else stored).values()
            shares = [f"{rate / most:.1%}" for rate, most in zip(own, floor, strict=True)]
            rows.append(("  share of its floor", shares))
            for peer, theirs in peers.items():
                ratios = [f"{a / b:.3f}" for a, b in zip(own, theirs, strict=True)]
                rows.append((f"  times {peer}", ratios))
        cases = [measured[name][case] for case in stored]
        rows.append(("  spread of repeats", [_spread(case["samples"]) for case in cases]))
        rows.append(("  distinct last tokens", [c.get("distinct_last_tokens", "") for c in cases]))
    return [f"{label:32}{''.join(f'{cell:>10}' for cell in row)}".rstrip() for label, row in rows]


def _spread(samples: list[float]) -> str:
    return f"{max(samples) / min(samples) - 1:.1%}" if len(samples) > 1 else ""


def main() -> None:
    arguments = parser(__doc__)
    add_options(arguments)
    arguments.add_argument("--dense-format", choices=["fp8"], help="also run Redline with this")
    options = arguments.parse_args()

    def run(server: Server, results: dict[str, Any]) -> None:
        with first_token(server, folders, results) as client:
            results["cases"] = measure(client, server.dialect)

    with model_folders(options) as folders:
        shape = read_shape(folders.ours)
        stored, rounded = floors(shape)
        torch.cuda.empty_cache()
        ours = redline_server(options, shape)
        dense = Server(_DENSE_FP8, REDLINE, [*ours.flags, "--dense-format", "fp8"])
        runs = run_servers(
            [ours, *[dense] * bool(options.dense_format), *peer_servers(options, shape)], run
        )

    card = torch.cuda.get_device_name()
    document = {"card": card, "model": options.model, "layers": len(shape.layers)}
    document |= {"weights": options.weights, "floors": stored, "dense_fp8_floors": rounded}
    sides = {"redline": runs[_OURS].get("cases"), "best_peer": best_peer(runs)}
    sides |= {peer: best_peer(runs, name) for peer, name in PEERS.items()}
    document |= {side: cases for side, cases in sides.items() if cases}
    title = (
        f"{card}, {len(shape.layers)} layers of {options.model}, random {options.weights} weights"
    )
    finish(options, document, runs, [title, *report(runs, stored, rounded)])


if __name__ == "__main__":
    main()
