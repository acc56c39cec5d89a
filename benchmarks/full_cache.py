"""Measures throughput as the running requests outgrow the KV cache.

    python -m benchmarks.full_cache [--run FOLDER] [--capacity 32768] [--length 1024]

Demand is the number of tokens that a full batch would hold at its end, divided by the cache's
capacity. By default the real scheduler runs without a device, and each step is charged its floor
for Qwen3-30B-A3B on an H200, so the figures are the same on any machine. `--run` times the real
engine instead, with random weights in the shape of that folder's config.
"""

import argparse
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import redline
from benchmarks.harness.shapes import random_shape
from redline.scheduler.config import SchedulerConfig
from redline.scheduler.scheduler import Scheduler
from redline.spec.cost.cards import find_card
from redline.spec.cost.floor import step_costs
from redline.spec.sampling import Sampling
from redline.spec.step import PAGE_TOKENS, SpanKind, Step, StepResult

DEMANDS = 0.5, 1, 1.25, 1.5, 2, 4
# Each workload is the share of a request that is prompt. The first grows most after admission.
WORKLOADS = {"long replies": 0.06, "even": 0.5, "long prompts": 0.9}
_WAVES = 8  # at every demand, the requests add up to so many full caches

Request = tuple[list[int], int]  # a prompt, and how many tokens to generate


class Outcome(NamedTuple):
    seconds: float
    preemptions: int


def requests_for(capacity: int, length: int, prompt_share: float) -> list[Request]:
    """Returns requests with lengths spread evenly from 0.5 to 1.5 times `length`."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(length // 2, length * 3 // 2, _WAVES * capacity // length)
    prompts = np.maximum(lengths * prompt_share, 1).astype(int)
    return [
        (rng.integers(0, 256, prompt).tolist(), int(total - prompt))
        for prompt, total in zip(prompts, lengths, strict=True)
    ]


def simulate(requests: list[Request], capacity: int, rows: int) -> Outcome:
    config = SchedulerConfig(
        rows=rows,
        pages=capacity // PAGE_TOKENS,
        context=capacity,
        vocab=256,
        chunk_tokens=8192,
        reuse="prompts",
    )
    scheduler, steps, seconds, generated = Scheduler(config), [], 0.0, 0
    for number, (prompt, new) in enumerate(requests):
        scheduler.submit(number, np.array(prompt, np.int32), Sampling(max_new_tokens=new))
    while not scheduler.idle:
        if len(steps) < 2 and (plan := scheduler.plan()):
            steps.append(plan.step)
            continue
        step = steps.pop(0)
        reads = len(step.read_tokens)
        outputs = scheduler.commit(
            StepResult(np.ones(reads, np.int32), np.zeros(reads, np.float32))
        )
        seconds += _step_seconds(step)
        generated += len(np.frombuffer(outputs.tokens, np.int32))
    if generated != sum(new for _, new in requests):
        raise RuntimeError("a request was lost")
    return Outcome(seconds, scheduler.load().preemptions)


def _step_seconds(step: Step) -> float:
    """Returns a step's floor: the GEMMs for all its tokens, plus each span's attention."""
    decoding, ends = step.kinds == SpanKind.DECODE, step.starts + step.lengths
    seconds = _floor(len(step.token_ids), 1, 1)
    if rows := int(decoding.sum()):
        context = max(int(ends[decoding].mean()) // 16 * 16, 1)
        seconds += _floor(rows, 1, context) - _floor(rows, 1, 1)
    for length, end in zip(step.lengths[~decoding].tolist(), ends[~decoding].tolist(), strict=True):
        seconds += _floor(1, length, end) - _floor(1, length, length)
    return seconds


@cache
def _floor(requests: int, tokens: int, context: int) -> float:
    shape, ceilings = _subject()
    costs = step_costs(shape, requests, tokens, context)
    return sum(cost.seconds(ceilings) for cost in costs.values())


@cache
def _subject() -> tuple:
    return random_shape("fp8"), find_card("h200").ceilings


def run(folder: Path, requests: list[Request], capacity: int, rows: int) -> Outcome:
    """Times the real engine. On a CPU it counts CPU time, so give the engine one thread."""
    sizes = {
        "max_total_tokens": capacity,
        "max_running_requests": rows,
        "speculative_algorithm": "NONE",
    }
    with redline.Engine(folder, load_format="dummy", skip_tokenizer_init=True, **sizes) as engine:
        on_gpu = engine.get_server_info()["device"] == "cuda"
        clock = time.perf_counter if on_gpu else time.process_time
        start = clock()
        replies = engine.generate(
            input_ids=[prompt for prompt, _ in requests],
            sampling_params=[{"max_new_tokens": new, "ignore_eos": True} for _, new in requests],
        )
        seconds = clock() - start
    if [len(reply["output_ids"]) for reply in replies] != [new for _, new in requests]:
        raise RuntimeError("a request was lost")
    return Outcome(seconds, sum(reply["meta_info"]["num_retractions"] for reply in replies))


def sweep(
    measure: Callable[[list[Request], int, int], Outcome],
    capacity: int,
    length: int,
    prompt_share: float,
    demands: tuple[float, ...] = DEMANDS,
) -> dict[float, tuple[float, int]]:
    """Returns the generated tokens a second and the number of preemptions at each demand."""
    requests = requests_for(capacity, length, prompt_share)
    tokens, rates = sum(new for _, new in requests), {}
    for demand in demands:
        outcome = measure(requests, capacity, max(round(demand * capacity / length), 1))
        rates[demand] = tokens / outcome.seconds, outcome.preemptions
    return rates


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    arguments.add_argument("--run", type=Path, metavar="FOLDER", help="with a config.json")
    arguments.add_argument("--capacity", type=int, default=32768, help="of the cache, in tokens")
    arguments.add_argument("--length", type=int, default=1024, help="of a request, on average")
    options = arguments.parse_args()
    measure = partial(run, options.run) if options.run else simulate
    print("Each cell: the share of the row's best throughput, and preemptions")
    print(f"| Workload | Best, tokens/s | {' | '.join(f'{each:g}x' for each in DEMANDS)} |")
    print("|---" * (2 + len(DEMANDS)) + "|")
    for name, share in WORKLOADS.items():
        rates = sweep(measure, options.capacity, options.length, share).values()
        best = max(rate for rate, _ in rates)
        cells = " | ".join(f"{rate / best:.0%} ({preemptions})" for rate, preemptions in rates)
        print(f"| {name} | {best:,.0f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
