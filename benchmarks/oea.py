"""What Opportunistic Expert Activation gains and costs, on the CPU with a real model.

    python -m benchmarks.oea [--model MODEL] [--baselines 1 2 3 4 6]

Ordinary routing answers 16 different questions greedily, as one batch. Each baseline is fed the
same answers, step by step, with a cache of its own, so its errors carry over as in serving.
"""

import argparse
import json
import statistics
import time
from typing import Any

import torch
import transformers
from rich.console import Console
from rich.table import Table
from torch import Tensor

from benchmarks.cpu import QUESTIONS, cpu_name
from redline.checkpoint.hub import locate
from redline.checkpoint.progress import show_progress
from redline.kernels.batch import Batch, KvPages, Tables
from redline.kernels.cpu import CpuKernels
from redline.kernels.cpu_threads import default_threads
from redline.kernels.routing.cpu import Routing
from redline.models.load import load_model
from redline.spec.errors import RedlineError, SettingError
from redline.spec.memory import pages_for
from redline.spec.model_config import read_shape
from redline.spec.step import PAGE_TOKENS


class SwitchedKernels(CpuKernels):
    """Lets one copy of the weights serve every baseline, and counts the experts chosen."""

    def __init__(self) -> None:
        super().__init__()
        self.baseline = 0
        self.distinct: list[int] = []

    def route(
        self, logits: Tensor, k: int, renormalize: bool, count: Tensor, baseline: int = 0
    ) -> Routing:
        routing = super().route(logits, k, renormalize, count, self.baseline)
        self.distinct.append(len(set(routing.ids.numpy().flat) - {-1}))
        return routing


def make_batch(tables: Tables, ids: Tensor, rows: Tensor, positions: Tensor) -> Batch:
    slots = tables.pages[rows, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
    columns = torch.tensor([len(ids)]), ids, rows, positions, slots
    return Batch(*(column.int() for column in columns), tables)


def run(args: Any) -> dict[str, Any]:
    shape = read_shape(locate(args.model, weights=False))
    if not all(0 < baseline < shape.experts_per_token for baseline in args.baselines):
        raise SettingError(f"baselines must be above 0 and below {shape.experts_per_token}")
    folder = locate(args.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": "system", "content": ""}, {"role": "user", "content": q}] for q in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    lengths, rows = torch.tensor([len(prompt) for prompt in prompts]), torch.arange(len(prompts))
    context = int(lengths.max()) + args.steps
    kernels = SwitchedKernels()
    model = load_model(folder, shape, kernels, context=context)

    pages = torch.arange(len(rows) * pages_for(context), dtype=torch.int32).view(len(rows), -1)
    tables = Tables(pages, pages.new_zeros(pages.numel(), PAGE_TOKENS), pages.new_zeros(len(rows)))
    size = shape.layers, 2, pages.numel(), shape.kv_heads, PAGE_TOKENS, shape.head_dim
    arenas = {0: torch.zeros(size, dtype=torch.bfloat16)}

    def logits_of(batch: Batch, baseline: int, reads: Tensor | slice) -> Tensor:
        kernels.baseline, kernels.distinct = baseline, []
        hidden = model.forward(batch, [KvPages(*layer) for layer in arenas[baseline]])
        return model.logits(hidden[reads], batch.count)

    ids = torch.tensor([token for prompt in prompts for token in prompt])
    positions = torch.cat([torch.arange(len(prompt)) for prompt in prompts])
    batch = make_batch(tables, ids, rows.repeat_interleave(lengths), positions)
    tokens = logits_of(batch, 0, lengths.cumsum(0) - 1).argmax(1)
    arenas |= {baseline: arenas[0].clone() for baseline in args.baselines}

    figures: dict[int, list[tuple[float, ...]]] = {baseline: [] for baseline in arenas}
    with show_progress("Decoding", args.steps) as advance:
        for step in range(args.steps):
            batch = make_batch(tables, tokens, rows, lengths + step)
            for baseline in arenas:  # in turns, so that a busy machine slows all alike
                start = time.perf_counter()
                logits = logits_of(batch, baseline, slice(None))
                seconds = time.perf_counter() - start
                logprobs = (logits.double() / shape.logits_divisor).log_softmax(1)
                if not baseline:
                    ordinary, tokens = logprobs, logprobs.argmax(1)
                kl = float((ordinary.exp() * (ordinary - logprobs)).sum(1).mean())
                agreement = float((logprobs.argmax(1) == tokens).float().mean())
                figures[baseline].append(
                    (kl, agreement, statistics.mean(kernels.distinct), seconds)
                )
            advance(1)
    return {
        "model": args.model,
        "cpu": cpu_name(),
        "threads": default_threads(),
        "batch": len(rows),
        "scored_tokens": len(rows) * args.steps,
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
