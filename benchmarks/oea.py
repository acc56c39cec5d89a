"""Measures the speed and quality of Opportunistic Expert Activation, on the CPU with a real model.

    python -m benchmarks.oea [--model MODEL] [--baselines 1 2 3 4 6]

With ordinary routing, the model answers 16 questions greedily as one batch. Each baseline is fed
the same answers step by step. It has its own KV cache, so its errors carry over as in serving.
The figures are those of `redline quality`, which cannot measure this itself: it scores prompts, and
they are routed as usual.
"""

import argparse
import json
import statistics
import time
from typing import Any

import transformers
from rich.console import Console
from rich.table import Table
from torch import Tensor

from benchmarks.cpu import cpu_name, question_prompts
from benchmarks.harness.batched import Batched, require_plain_attention
from redline.checkpoint.hub import locate
from redline.checkpoint.progress import show_progress
from redline.kernels.cpu import CpuKernels
from redline.kernels.jit.threads import default_threads
from redline.kernels.ops.routing.cpu import Routing
from redline.lab.quality.divergence import divergence, same_top
from redline.models.load import load_model
from redline.spec.errors import RedlineError, SettingError
from redline.spec.model_config import read_shape


class SwitchedKernels(CpuKernels):
    """Kernels with a settable baseline, so that one copy of the weights serves all of them.

    They also count the distinct experts that each layer chooses.
    """

    def __init__(self) -> None:
        super().__init__()
        self.baseline = 0
        self.distinct: list[int] = []

    def route(
        self,
        logits: Tensor,
        k: int,
        renormalize: bool,
        count: Tensor,
        baseline: int = 0,
        held: range | None = None,
    ) -> Routing:
        routing = super().route(logits, k, renormalize, count, self.baseline, held)
        self.distinct.append(len(set(routing.ids.numpy().flat) - {-1}))
        return routing


def run(args: Any) -> dict[str, Any]:
    shape = read_shape(locate(args.model, weights=False))
    require_plain_attention(shape)
    top_k = shape.moe.top_k if shape.moe else 0
    if not all(0 < baseline < top_k for baseline in args.baselines):
        raise SettingError(f"baselines must be above 0 and below {top_k}")
    folder = locate(args.model)
    prompts = question_prompts(transformers.AutoTokenizer.from_pretrained(folder))
    context, kernels = max(map(len, prompts)) + args.steps, SwitchedKernels()
    model = load_model(folder, shape, kernels, context=context)
    first = Batched(model, shape, len(prompts), context)
    best = first.logits(first.feed(prompts)).argmax(1)
    sides = {0: first} | {baseline: first.fork() for baseline in args.baselines}

    figures: dict[int, list[tuple[float, ...]]] = {baseline: [] for baseline in sides}
    with show_progress("Decoding", args.steps) as advance:
        for _ in range(args.steps):
            tokens = best[:, None].tolist()
            for baseline, side in sides.items():  # alternating evens out machine noise
                kernels.baseline, kernels.distinct = baseline, []
                start = time.perf_counter()
                logits = side.logits(side.feed(tokens))
                seconds = time.perf_counter() - start
                logprobs, ids = (each.tolist() for each in side.logprobs(logits).topk(64))
                top = [dict(zip(*row, strict=True)) for row in zip(ids, logprobs, strict=True)]
                if not baseline:
                    ordinary, best = top, logits.argmax(1)
                kl = statistics.fmean(map(divergence, ordinary, top))
                agreement = statistics.fmean(map(same_top, ordinary, top))
                figures[baseline].append(
                    (kl, agreement, statistics.mean(kernels.distinct), seconds)
                )
            advance(1)
    return {
        "model": args.model,
        "cpu": cpu_name(),
        "threads": default_threads(),
        "batch": len(prompts),
        "scored_tokens": len(prompts) * args.steps,
        "rows": [summarize(baseline, steps) for baseline, steps in figures.items()],
    }


def summarize(baseline: int, steps: list[tuple[float, ...]]) -> dict[str, float]:
    kl, agreement, distinct, seconds = zip(*steps, strict=True)
    return {
        "baseline": baseline,
        "mean_kl": statistics.mean(kl),
        "top1_agreement": statistics.mean(agreement),
        "distinct_experts": statistics.mean(distinct),
        "step_ms": statistics.median(seconds) * 1e3,
    }


def show(result: dict[str, Any]) -> None:
    title = (
        f"{result['model']}, batch {result['batch']}, {result['scored_tokens']} tokens\n"
        f"{result['cpu']}, {result['threads']} threads"
    )
    columns = "Baseline", "Mean KL", "Top-1", "Experts a layer", "Step, ms", "Speed-up"
    table = Table(*columns, title=title)
    for row in result["rows"]:
        table.add_row(
            str(row["baseline"] or "off"),
            f"{row['mean_kl']:.4f}",
            f"{row['top1_agreement']:.1%}",
            f"{row['distinct_experts']:.1f}",
            f"{row['step_ms']:.0f}",
            f"{result['rows'][0]['step_ms'] / row['step_ms']:.2f}",
        )
    Console().print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--baselines", nargs="+", type=int, default=[1, 2, 3, 4, 6])
    parser.add_argument("--steps", type=int, default=32, help="each scores 16 tokens")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        result = run(args)
    except RedlineError as error:
        parser.error(str(error))
    if args.json:
        print(json.dumps(result))
    else:
        show(result)


if __name__ == "__main__":
    main()
