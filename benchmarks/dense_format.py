"""Measures what `--dense-format fp8` costs in quality, on the CPU with a real model.

    python -m benchmarks.dense_format [--model MODEL] [--tokens 128]

The model as stored answers 16 questions greedily. Those answers are then scored with the layers in
FP8, with the LM head in FP8, and with both.
"""

import argparse
import json
from typing import Any

import torch
import transformers
from msgspec.structs import replace
from torch import Tensor

from benchmarks.cpu import question_prompts
from benchmarks.harness.batched import Batched, divergence, require_plain_attention
from redline.checkpoint.hub import locate
from redline.kernels.cpu import CpuKernels
from redline.models.load import load_model
from redline.spec.errors import RedlineError
from redline.spec.model_config import read_shape


def run(name: str, steps: int) -> dict[str, Any]:
    folder = locate(name)
    shape, kernels = read_shape(folder), CpuKernels()
    require_plain_attention(shape)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = question_prompts(tokenizer)
    context = max(map(len, tokens)) + steps
    stored, rounded = (
        Batched(load_model(folder, each, kernels, context=context), shape, len(tokens), context)
        for each in (shape, replace(shape, dense_format="fp8"))
    )
    # Each variant names the model that supplies its layers, and the one that supplies its LM head.
    ways = {"fp8": (rounded, rounded), "layers": (rounded, stored), "head": (stored, rounded)}
    figures: dict[str, list[Tensor]] = {way: [] for way in ways}
    running = torch.ones(len(tokens), dtype=torch.bool)
    for _ in range(steps):
        hidden = {each: each.feed(tokens) for each in (stored, rounded)}
        expected = stored.logprobs(stored.logits(hidden[stored]))
        best = expected.argmax(1)
        for way, (layers, head) in ways.items():
            found = head.logprobs(head.logits(hidden[layers]))
            kl = divergence(expected, found)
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
