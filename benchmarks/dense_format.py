"""What `--dense-format fp8` costs in quality, on the CPU with a real model.

    python -m benchmarks.dense_format [--model MODEL] [--tokens 128]

The model as stored answers 16 questions greedily. Each way to round it then scores those answers.
"""

import argparse
import json
from typing import Any

import torch
import transformers
from msgspec.structs import replace
from torch import Tensor

from benchmarks.cpu import QUESTIONS
from benchmarks.oea import make_batch
from redline.checkpoint.hub import locate
from redline.kernels.batch import KvPages, Tables
from redline.kernels.cpu import CpuKernels
from redline.models.load import Model, load_model
from redline.spec.errors import RedlineError
from redline.spec.memory import pages_for
from redline.spec.model_config import read_shape
from redline.spec.shape import ModelShape
from redline.spec.step import PAGE_TOKENS


class Batched:
    """A model with a cache, whose rows all grow at once."""

    def __init__(self, model: Model, shape: ModelShape, rows: int, context: int) -> None:
        self.model, self._lengths = model, [0] * rows
        pages = torch.arange(rows * pages_for(context), dtype=torch.int32).view(rows, -1)
        history = pages.new_zeros(pages.numel(), PAGE_TOKENS)
        self._tables = Tables(pages, history, pages.new_zeros(rows))
        size = shape.layers, 2, pages.numel(), shape.kv_heads, PAGE_TOKENS, shape.head_dim
        self._caches = [KvPages(*layer) for layer in torch.zeros(size, dtype=torch.bfloat16)]

    def feed(self, tokens: list[list[int]]) -> Tensor:
        """The hidden state of each row's last token."""
        counts = torch.tensor([len(each) for each in tokens])
        starts, self._lengths = self._lengths, (torch.tensor(self._lengths) + counts).tolist()
        positions = torch.cat([*map(torch.arange, starts, self._lengths)])
        rows = torch.arange(len(tokens)).repeat_interleave(counts)
        ids = torch.tensor([token for each in tokens for token in each])
        batch = make_batch(self._tables, ids, rows, positions)
        return self.model.forward(batch, self._caches)[counts.cumsum(0) - 1]


def run(name: str, steps: int) -> dict[str, Any]:
    folder = locate(name)
    shape, kernels = read_shape(folder), CpuKernels()
    if shape.delta or shape.indexer:
        raise RedlineError("this benchmark takes only models with plain attention")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": "system", "content": ""}, {"role": "user", "content": q}] for q in QUESTIONS]
    tokens = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    count, context = torch.tensor([len(tokens)]).int(), max(map(len, tokens)) + steps
    stored, rounded = (
        Batched(load_model(folder, each, kernels, context=context), shape, len(tokens), context)
        for each in (shape, replace(shape, dense_format="fp8"))
    )
    # Which of the two gives the layers, and which the head.
    ways = {"fp8": (rounded, rounded), "layers": (rounded, stored), "head": (stored, rounded)}

    def logprobs(head: Batched, hidden: Tensor) -> Tensor:
        return (head.model.logits(hidden, count).double() / shape.logits_divisor).log_softmax(1)

    figures: dict[str, list[Tensor]] = {way: [] for way in ways}
    running = torch.ones(len(tokens), dtype=torch.bool)
    for _ in range(steps):
        hidden = {each: each.feed(tokens) for each in (stored, rounded)}
        expected = logprobs(stored, hidden[stored])
        best = expected.argmax(1)
        for way, (layers, head) in ways.items():
            found = logprobs(head, hidden[layers])
            kl = (expected.exp() * (expected - found)).sum(1)
            figures[way].append(torch.stack([kl, found.argmax(1) == best], 1)[running])
        running &= best != tokenizer.eos_token_id
        tokens = best[:, None].tolist()
    scores = {way: torch.cat(each) for way, each in figures.items()}
    return {
        "model": name,
        "scored_tokens": len(scores["fp8"]),
        "weight_bytes": {"stored": stored.model.weight_bytes, "fp8": rounded.model.weight_bytes},
        "rows": [
            {"rounded": way, "mean_kl": kl, "top1_agreement": agreement}
            for way, each in scores.items()
            for kl, agreement in [each.mean(0).tolist()]
        ],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tokens", type=int, default=128, help="the most in an answer")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error("--tokens must be at least 1")
    try:
        result = run(args.model, args.tokens)
    except RedlineError as error:
        parser.error(str(error))
    if args.json:
        print(json.dumps(result))
        return
    print(f"{result['model']}, {result['scored_tokens']} tokens")
    for row in result["rows"]:
        kl, agreement = row["mean_kl"], row["top1_agreement"]
        print(f"{row['rounded']:8}mean KL {kl:.4f}, same top token {agreement:.1%}")


if __name__ == "__main__":
    main()
