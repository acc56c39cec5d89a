"""Measures what the largest requests cost the server's memory, and another client's stream.

    python -m benchmarks.overload [--cases "text" "full queue"] [--choices 1]

The device is simulated, at 10 ms a step, so only the host's work can slow the other stream. Its
pace is the events that it receives a second, as a share of those on an idle server. Memory is the
peak of all the server's processes above their size before the first case. "full queue" sends
requests with 40 strict tools until the server turns one away. The command exits with 1 if a case
takes more than 4 GiB, halves the pace or gets an unexpected status.
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil

from benchmarks.harness.largest_requests import CASES, CHAT, CONTEXT, TEMPLATE, Case, chat, tools
from benchmarks.harness.servers import serving
from benchmarks.harness.simulated_server import SIMULATED
from redline.spec.files import raise_open_file_limit

_MAX_BYTES, _MIN_PACE = 4 * 2**30, 0.5
_QUEUE = "full queue"
_QUEUE_SENDERS = 2  # requests that the server has yet to read, at any time
_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 49152,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": CONTEXT,
    "rms_norm_eps": 1e-5,
    "eos_token_id": 2,
}


class Result(NamedTuple):
    outcome: str
    as_expected: bool
    seconds: float = 0.0
    peak_bytes: int = 0
    events_per_s: float = 0.0
    longest_pause: float = 0.0


def _follow_stream(url: str, events: Any, longest_pause: Any) -> None:
    """Runs in a process of its own, so that building large bodies cannot delay it."""
    body = {"prompt": "Hello", "max_tokens": CONTEXT - 10, "stream": True}
    with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=None) as reply:
        last = time.monotonic()
        for data in reply.iter_raw():
            now = time.monotonic()
            events.value += data.count(b"data: ")
            longest_pause.value, last = max(longest_pause.value, now - last), now


class Meter:
    """Owns the other client's stream, and watches the server's memory."""

    def __init__(self, url: str) -> None:
        [self._server] = [p for p in psutil.Process().children() if "--port" in p.cmdline()]
        self._events, self._pause = multiprocessing.Value("q"), multiprocessing.Value("d")
        self.reader = multiprocessing.Process(
            target=_follow_stream, args=(url, self._events, self._pause), daemon=True
        )
        self.reader.start()
        while not self._events.value:
            time.sleep(0.05)
        self._idle_bytes = self._resident_bytes()

    async def measure(self, work: Awaitable[Result]) -> Result:
        self._pause.value = 0
        began, events, peak = time.monotonic(), self._events.value, 0
        task = asyncio.ensure_future(work)
        while not task.done():
            await asyncio.wait([task], timeout=0.05)
            peak = max(peak, self._resident_bytes() - self._idle_bytes)
        await asyncio.sleep(began + 2 - time.monotonic())  # a shorter time gives no steady rate
        seconds = time.monotonic() - began
        rate = (self._events.value - events) / seconds
        return Result(*task.result()[:2], seconds, peak, rate, self._pause.value)

    def _resident_bytes(self) -> int:
        total = 0
        for process in self._server, *self._server.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
        return total


async def _post(port: int, route: str, body: bytes) -> tuple[asyncio.StreamReader, Any]:
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**20)
    head = f"POST {route} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n"
    writer.write(head.encode() + body)
    return reader, writer


async def _status(reader: asyncio.StreamReader) -> int:
    return int((await reader.readline()).split()[1])


async def send(port: int, case: Case, bodies: list[bytes]) -> Result:
    async def one(body: bytes) -> tuple[int, int]:
        reader, writer = await _post(port, case.route, body)
        with contextlib.closing(writer):
            if case.leaves_after:
                await asyncio.sleep(case.leaves_after)
                return case.status, 0
            status, size = await _status(reader), 0
            while data := await reader.read(2**20):
                size += len(data)
            return status, size

    statuses, sizes = zip(*await asyncio.gather(*map(one, bodies)), strict=True)
    outcome = "left" if case.leaves_after else f"{statuses[0]}, {sum(sizes) / 1e6:,.1f} MB"
    return Result(outcome, set(statuses) == {case.status})


async def fill_queue(port: int, choices: int) -> Result:
    """A streamed request has its status as soon as it has joined the queue."""
    writers, statuses = [], set()
    body = json.dumps(chat("Request NUMBER", tools=tools(40), n=choices, stream=True)).encode()

    async def sender() -> None:
        while statuses <= {200}:
            own = body.replace(b"NUMBER", b"%d" % len(writers))
            reader, writer = await _post(port, CHAT, own)
            statuses.add(status := await _status(reader))
            if status == 200:
                writer.transport.pause_reading()
                writers.append(writer)

    await asyncio.gather(*(sender() for _ in range(_QUEUE_SENDERS)))
    await asyncio.sleep(5)
    for writer in writers:
        writer.transport.abort()
    await asyncio.sleep(2)
    return Result(f"{len(writers) * choices:,} held", statuses == {200, 503})


async def _idle() -> Result:
    return Result("", True)


@contextlib.contextmanager
def simulated_server() -> Iterator[httpx.Client]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(_CONFIG))
        (folder / "chat.jinja").write_text(TEMPLATE)
        flags = ["--device", "cpu", "--tokenizer-path", _TOKENIZER, "--log-level", "warning"]
        flags += ["--chat-template", str(folder / "chat.jinja"), "--chunked-prefill-size", "8192"]
        flags += ["--max-total-tokens", str(16 * CONTEXT)]
        with serving(SIMULATED, folder, flags, tokenizer=True) as client:
            yield client


def work_of(name: str, port: int, choices: int) -> Callable[[], Awaitable[Result]]:
    if name == _QUEUE:
        return lambda: fill_queue(port, choices)
    case = CASES[name]()
    bodies = [json.dumps(body, separators=(",", ":")).encode() for body in case.bodies]
    return lambda: send(port, case, bodies)


def main() -> int:
    arguments = argparse.ArgumentParser(description=__doc__)
    names = [*CASES, _QUEUE]
    arguments.add_argument("--cases", nargs="+", choices=names, default=names, metavar="NAME")
    arguments.add_argument("--choices", type=int, default=1, help="of each queued request")
    options = arguments.parse_args()
    raise_open_file_limit()
    passed = True
    with simulated_server() as client:
        meter, port = Meter(str(client.base_url)), client.base_url.port or 0
        usual = asyncio.run(meter.measure(_idle())).events_per_s
        print(f"On the idle server, the other stream gets {usual:.0f} events a second.\n")
        print("| Request | Outcome | Seconds | Peak MiB | Pace | Longest pause, ms |")
        print("|---|---|---|---|---|---|")
        for name in options.cases:
            result = asyncio.run(meter.measure(work_of(name, port, options.choices)()))
            pace = result.events_per_s / usual
            passed &= result.as_expected and result.peak_bytes <= _MAX_BYTES and pace >= _MIN_PACE
            print(
                f"| {name} | {result.outcome} | {result.seconds:.0f} | {result.peak_bytes >> 20:,} "
                f"| {pace:.0%} | {1000 * result.longest_pause:.0f} |",
                flush=True,
            )
        passed &= client.get("/health_generate").is_success
        meter.reader.kill()
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
