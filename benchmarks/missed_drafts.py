"""Measures what the default speculation costs when no draft is ever accepted.

    python -m benchmarks.missed_drafts [--batches 1 8 64] [--tokens 256]

Qwen3.5 runs with random weights, once with `NONE` and once with its default. Sampling is greedy,
so a random MTP head guesses wrong, and a presence penalty keeps the text from repeating itself. The
scheduler has first seen one such request, as it would have in a running server.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import redline
from benchmarks.harness.shapes import FORMATS, HYBRID, write_config

_PROMPT = 16


class Run(NamedTuple):
    seconds: float
    outputs: list[list[int]]
    tokens_a_step: float


def generate(engine: Any, batch: int, tokens: int) -> Run:
    prompts = np.random.default_rng(batch).integers(3, 250, (batch, _PROMPT)).tolist()
    sampling = {"temperature": 0, "presence_penalty": 2, "repetition_penalty": 2}
    sampling |= {"max_new_tokens": tokens, "ignore_eos": True}
    began = time.perf_counter()
    replies = engine.generate(input_ids=prompts, sampling_params=sampling)
    seconds = time.perf_counter() - began
    lengths = [reply["meta_info"].get("spec_accept_length", 1) for reply in replies]
    return Run(seconds, [reply["output_ids"] for reply in replies], float(np.mean(lengths)))


def measure(folder: Path, batches: list[int], tokens: int, **settings: Any) -> list[Run]:
    sizes = {"max_running_requests": max(batches), "context_length": 2 * (_PROMPT + tokens)}
    with redline.Engine(
        folder, load_format="dummy", skip_tokenizer_init=True, **sizes, **settings
    ) as engine:
        return [generate(engine, batch, tokens) for batch in (1, *batches)][1:]


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--weights", choices=FORMATS, default="nvfp4")
    arguments.add_argument("--config", type=Path, help="a folder with another model's config.json")
    arguments.add_argument("--batches", nargs="+", type=int, default=[1, 8, 64])
    arguments.add_argument("--tokens", type=int, default=256, help="for each request")
    arguments.add_argument("--json", action="store_true", help="print one JSON document instead")
    options = arguments.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), options.weights, HYBRID)
        work = options.config or Path(folder), options.batches, options.tokens
        sides = measure(*work, speculative_algorithm="NONE"), measure(*work)
    rows = []
    for batch, off, on in zip(options.batches, *sides, strict=True):
        if off.outputs != on.outputs:
            raise RuntimeError("speculation changed an answer")
        rates = {"off": batch * options.tokens / off.seconds, "loss": 1 - off.seconds / on.seconds}
        rows.append({"batch": batch, **rates, "tokens_a_step": on.tokens_a_step})
    if options.json:
        print(json.dumps({"batches": rows}))
        return
    for row in rows:
        print(
            "batch {batch:3}: {off:7.1f} tokens a second with NONE; the default loses {loss:.1%}, "
            "at {tokens_a_step:.3f} tokens a step".format(**row)
        )


if __name__ == "__main__":
    main()
