"""Measures the host's time and memory for a token, at usual sizes and at ten times each.

    python -m benchmarks.host [--prompt 1000] [--new 200] [--queue 32] [--batch 32]

Streamed requests to /v1/completions pass through the real parser, tokenizer, socket, scheduler,
stop search and event writer. There is no HTTP, and the worker is a stub that takes no time. Time is
CPU time, and memory is what Python and NumPy allocate. A prompt token's cost comes from a run with
one new token for each request, at its peak memory. A new token's cost is what a full run adds to
that, at its end.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from benchmarks.harness.shapes import write_config
from benchmarks.harness.simulated_server import Pace, SimulatedWorker
from benchmarks.harness.vocabulary import FIRST_WORD, write_tokenizer
from redline.api.openai.completions import CompletionCall
from redline.engine.frontend.client import CoreClient
from redline.engine.frontend.input_processor import InputProcessor
from redline.engine.frontend.json_text import parse_json
from redline.engine.frontend.request_state import Call, RequestState
from redline.engine.launch import Launch, prepare
from redline.engine.process.handle import start_core_thread

_VOCAB = 8192
_REPEATS = 2


class Cost(NamedTuple):
    input_s: float  # CPU seconds to parse and tokenize the requests
    rest_s: float  # CPU seconds for everything after that
    kept_bytes: int  # allocated at the end, while the finished requests are still held
    peak_bytes: int


async def serve(
    launch: Launch, processor: InputProcessor, bodies: list[bytes], traced: bool
) -> Cost:
    core, ended = CoreClient(1), asyncio.Event()
    # Feed the front end in small reads. It would otherwise merge the steps that pile up, and look
    # cheaper than it is beside a real device.
    core.data_received = _one_at_a_time(core)

    def listen(call: Call, state: RequestState) -> None:
        msgspec.json.encode(call.events(state), enc_hook=list)
        if not core.live:
            ended.set()

    with closing(start_core_thread(launch, partial(SimulatedWorker, Pace(0)))) as handle:
        await core.connect(handle.socket)
        await core.wait_ready()
        if traced:
            tracemalloc.start()
        start, own_start = time.process_time(), time.thread_time()
        # All requests are parsed first, or the stub would finish each before the next arrives.
        calls = [CompletionCall(parse_json(body), processor, launch.settings) for body in bodies]
        for call in calls:
            core.submit(call.sequences, lambda each, call=call: listen(call, each))
        input_seconds = time.thread_time() - own_start
        await ended.wait()
        seconds, memory = time.process_time() - start, tracemalloc.get_traced_memory()
        tracemalloc.stop()
    wanted = sum(json.loads(body)["max_tokens"] for body in bodies)
    if core.stats.generated_tokens != wanted:
        raise RuntimeError(f"{core.stats.generated_tokens} of {wanted} tokens came")
    return Cost(input_seconds, seconds - input_seconds, *memory)


def _one_at_a_time(core: CoreClient) -> Callable[[bytes], None]:
    received = core.data_received

    def in_slices(data: bytes) -> None:
        for start in range(0, len(data), 4096):
            received(data[start : start + 4096])

    return in_slices


def measure(launch: Launch, processor: InputProcessor, requests: int, prompt: int, new: int) -> str:
    rng = random.Random(0)
    decode = processor.need_tokenizer("prompt").decode
    texts = [decode(rng.choices(range(FIRST_WORD, _VOCAB), k=prompt)) for _ in range(requests)]

    def run(tokens: int, traced: bool = False) -> Cost:
        rest = {"max_tokens": tokens, "stream": True, "stop": ["\nUser:", " END"]}
        bodies = [json.dumps({"prompt": text, **rest}).encode() for text in texts]
        return asyncio.run(serve(launch, processor, bodies, traced))

    short, whole = ([run(tokens) for _ in range(_REPEATS)] for tokens in (1, new))
    reading = min(each.input_s for each in short + whole)
    filling, all_steps = (min(each.rest_s for each in runs) for runs in (short, whole))
    least, most = (run(tokens, traced=True) for tokens in (1, new))
    figures = (
        f"{(reading + filling) / (requests * prompt) * 1e6:.2f}",
        f"{(all_steps - filling) / (requests * (new - 1)) * 1e6:.1f}",
        f"{least.peak_bytes / (requests * prompt):.0f}",
        f"{(most.kept_bytes - least.kept_bytes) / (requests * (new - 1)):.0f}",
    )
    return " | ".join(figures)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    arguments.add_argument("--prompt", type=int, default=1000, help="tokens in")
    arguments.add_argument("--new", type=int, default=200, help="tokens out")
    arguments.add_argument("--queue", type=int, default=32, help="requests that wait at first")
    arguments.add_argument("--batch", type=int, default=32, help="requests that run")
    options = arguments.parse_args()
    prompt, new, queue, batch = options.prompt, options.new, options.queue, options.batch

    with tempfile.TemporaryDirectory() as name:
        write_config(Path(name), "fp8", layers=1)
        write_tokenizer(Path(name), _VOCAB)
        context = 10 * (prompt + new)
        launch = prepare(
            {
                "model": name,
                "device": "cpu",
                "load_format": "dummy",
                "speculative_algorithm": "NONE",
                "json_model_override_args": {
                    "vocab_size": _VOCAB,
                    "max_position_embeddings": context,
                },
                "max_running_requests": batch,
                "max_total_tokens": batch * context,
                "chunked_prefill_size": 8192,
            }
        )
        processor = InputProcessor(launch)
        print("| Case | Prompt token, us | New token, us | Prompt token, B | New token, B |")
        print("|---" * 5 + "|")
        for case, sizes in {
            "Usual": (batch + queue, prompt, new),
            "Prompt x 10": (batch + queue, 10 * prompt, new),
            "Output x 10": (batch + queue, prompt, 10 * new),
            "Queue x 10": (batch + 10 * queue, prompt, new),
        }.items():
            print(f"| {case} | {measure(launch, processor, *sizes)} |", flush=True)


if __name__ == "__main__":
    main()
