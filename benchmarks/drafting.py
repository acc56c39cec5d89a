"""Times a speculative step with Qwen3.5's MTP head, beside a plain step and their floors.

    python -m benchmarks.drafting [--batches 1 8 64] [--drafts 3] [--context 100000]

The whole model runs through the worker with random weights, and two steps are in flight. The
temperature is so high that the sampling noise decides the tokens. The MTP head uses the same noise,
so nearly every draft is accepted and must be replayed, which makes the slowest kind of step. The
result says nothing about real acceptance rates. Only a context's last 1,024 tokens are computed,
and the cache of the others is random.
"""

import json
import time
from pathlib import Path

import msgspec
import numpy as np
import torch

from benchmarks.harness.ceilings import measure_ceilings
from benchmarks.harness.kernel_timing import parser
from benchmarks.harness.shapes import FORMATS, HYBRID, random_shape
from benchmarks.step import experts_touched
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.gpu import GpuKernels
from redline.spec.cost.floor import draft_costs, step_costs
from redline.spec.cost.memory import state_pages
from redline.spec.sampling import Sampling
from redline.spec.shape import ModelShape
from redline.spec.step import FEEDBACK, PAGE_TOKENS, REJECTED, SAMPLE, Admission, SpanKind, Step
from redline.worker.base import Worker
from redline.worker.config import WorkerConfig
from redline.worker.start import start_worker
from redline.worker.trial import TrialModel

PROMPT, OUTPUT, STEPS = 1024, 512, 40
_TEMPERATURE = 100.0


def ints(values) -> np.ndarray:
    return np.array(values, np.int32)


def admit(worker: Worker, config: WorkerConfig, row: int) -> None:
    pages = np.arange(config.pages, dtype=np.int32).reshape(config.rows, -1)[row]
    table = [(row, index, page) for index, page in enumerate(pages[config.state_pages :])]
    end = config.context - OUTPUT
    worker.page_pools[0][:, pages[: config.state_pages]] = 0
    sampling = Sampling(temperature=_TEMPERATURE, seed=row)
    admission = Admission(row, end, sampling, pages[: config.state_pages])
    prompt = np.random.default_rng(row).integers(config.shape.vocab, size=PROMPT)
    columns = (
        [row],
        [end - PROMPT],
        [PROMPT],
        [SpanKind.PREFILL],
        prompt,
        [PROMPT - 1],
        [SAMPLE],
        table,
    )
    worker.submit(Step(*map(ints, columns), (admission,), followers=ints([0])))
    worker.collect()


def time_steps(worker: Worker, batch: int, first: int, length: int) -> tuple[float, float]:
    """Returns the seconds of a step, and the tokens that it yields for each request."""
    tokens, made = batch * length, 0
    for number in range(STEPS + 1):
        if number < STEPS:
            spans = [first + number * length], [length], [SpanKind.DECODE]
            reads = [FEEDBACK] * tokens, range(tokens), [SAMPLE] * tokens, np.empty((0, 3))
            worker.submit(Step(*map(ints, (range(batch), *(c * batch for c in spans), *reads))))
        if number:
            made += np.count_nonzero(worker.collect().tokens > REJECTED)
        if number == 1:
            began = time.perf_counter()
    return (time.perf_counter() - began) / (STEPS - 1), made / STEPS / batch


def start(shape: ModelShape, rows: int, context: int) -> tuple[Worker, WorkerConfig]:
    state = state_pages(shape, "bf16")
    config = WorkerConfig(
        folder=Path(),
        shape=shape,
        device="cuda:0",
        cache_dtype="bfloat16",
        rows=rows,
        pages=rows * (state + (context + OUTPUT) // PAGE_TOKENS),
        context=context + OUTPUT,
        step_tokens=max(PROMPT, rows * (1 + shape.drafts)),
        graph_rows=rows,
        dummy_weights=True,
        state_pages=state,
    )
    worker = start_worker(config)
    for chunk in worker.page_pools[0]:
        chunk.view(torch.bfloat16).normal_()
        chunk.view(torch.int16).bitwise_and_(~1)  # so that no byte is a NaN of FP8
    return worker, config


def measure(shape: ModelShape, batches: list[int], context: int) -> list[dict]:
    (worker, config), results = start(shape, max(batches), context), []
    for batch in batches:
        for row in range(batch):
            admit(worker, config, row)
        for first, length in (context, 1), (context + STEPS, 1 + shape.drafts):
            seconds, tokens = time_steps(worker, batch, first, length)
            step = {"step_ms": seconds * 1e3, "tokens_a_step": tokens}
            results.append({"batch": batch, "drafts": length - 1, **step})
    worker.close()
    return results


def add_floors(shape: ModelShape, results: list[dict], context: int) -> None:
    ceilings, kernels = measure_ceilings(), GpuKernels(Runtime.open(torch.device("cuda:0")))
    trial = TrialModel(kernels, shape, 4)
    for result in results:
        batch, drafts = result["batch"], result["drafts"]
        touched = [experts_touched(kernels, trial.forward(batch * n)) for n in (1 + drafts, 1)]
        costs = [*step_costs(shape, batch, 1 + drafts, context + STEPS, touched[0]).values()]
        costs += drafts * [*draft_costs(shape, batch, context + STEPS, touched[1]).values()]
        result["floor_ms"] = sum(cost.seconds(ceilings) for cost in costs) * 1e3


def main() -> None:
    arguments = parser(__doc__, peers=False)
    arguments.add_argument("--weights", choices=FORMATS, default="nvfp4")
    arguments.add_argument("--batches", nargs="+", type=int, default=[1, 8, 64])
    arguments.add_argument("--drafts", type=int, choices=range(1, 9), default=3)
    arguments.add_argument("--context", type=int, default=PROMPT, help="of each request")
    options = arguments.parse_args()
    context = max(PROMPT, options.context // PAGE_TOKENS * PAGE_TOKENS)
    shape = random_shape(options.weights, HYBRID).with_rounded_draft_cache()
    speculating = msgspec.structs.replace(
        shape, uses_draft_head=True, rounds_draft_head=True, drafts=options.drafts
    )
    results = measure(speculating, options.batches, context)
    add_floors(speculating, results, context)
    card = torch.cuda.get_device_name()
    if options.json:
        print(json.dumps({"card": card, "weights": options.weights, "steps": results}))
        return
    print(f"{card}, {HYBRID}, random {options.weights} weights; noise forces the acceptance")
    for each in results:
        print(
            f"batch {each['batch']:3}, {each['drafts']} drafts: {each['step_ms']:6.2f} ms a step, "
            f"{each['floor_ms'] / each['step_ms']:.0%} of its floor of {each['floor_ms']:.2f}; "
            f"{each['tokens_a_step']:.2f} tokens a step"
        )


if __name__ == "__main__":
    main()
