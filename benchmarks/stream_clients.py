"""A load generator's process: it only stores bytes while streams run, and reads them afterwards."""

import asyncio
import gc
import http.client
import io
import random
import resource
import time
from dataclasses import dataclass
from multiprocessing.synchronize import Barrier
from typing import Any, NamedTuple

import msgspec
import uvloop

ROUTES = "/v1/completions", "/generate"
_START_SECONDS = 60
_CONNECTS_AT_ONCE = 64
_OPEN_FILES = 65536

_barrier: Barrier


@dataclass(frozen=True)
class Workload:
    port: int
    route: str
    vocab: int
    prompt: int
    new: int
    patience: float  # seconds


class Outcome(NamedTuple):
    """Times are of `time.monotonic`, which a machine's processes share."""

    began: float
    ended: float
    cpu_seconds: float
    chunks: int  # events, other than the usage
    last_texts: set[str]


def prepare(barrier: Barrier) -> None:
    """Runs once in each process. All of them pass the barrier to start a run."""
    global _barrier
    _barrier = barrier
    gc.disable()
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def run_streams(workload: Workload, seeds: range) -> Outcome:
    """One stream for each seed, all at once. Raises unless every one is whole."""
    requests = [_request(workload, seed) for seed in seeds]
    _barrier.wait(_START_SECONDS)
    began, cpu = time.monotonic(), time.process_time()
    replies = uvloop.run(_exchange(workload, requests))
    ended, cpu = time.monotonic(), time.process_time() - cpu
    texts = [_verified_texts(workload, reply) for reply in replies]
    return Outcome(began, ended, cpu, sum(map(len, texts)), {each[-1][-8:] for each in texts})


class _Stream(asyncio.Protocol):
    def __init__(self, request: bytes) -> None:
        self._request = request
        self._parts: list[bytes] = []
        self.reply: asyncio.Future[list[bytes]] = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: Any) -> None:
        transport.write(self._request)

    def data_received(self, data: bytes) -> None:
        self._parts.append(data)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.reply.done():
            self.reply.set_result(self._parts)


class _Recording(io.BytesIO):
    """Stands in for the socket that `http.client` reads."""

    def makefile(self, mode: str) -> "_Recording":
        return self


def _request(workload: Workload, seed: int) -> bytes:
    ids = random.Random(seed).choices(range(workload.vocab), k=workload.prompt)
    sampling = {"temperature": 0, "max_tokens": workload.new, "ignore_eos": True}
    if workload.route == "/generate":
        fields = {"input_ids": ids, "sampling_params": sampling}
    else:
        fields = {"prompt": ids, "stream_options": {"include_usage": True}, **sampling}
    body = msgspec.json.encode({"stream": True, **fields})
    head = (
        f"POST {workload.route} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


async def _exchange(workload: Workload, requests: list[bytes]) -> list[list[bytes]]:
    streams: list[_Stream] = []

    async def connect(request: bytes) -> None:
        streams.append(stream := _Stream(request))
        loop = asyncio.get_running_loop()
        await loop.create_connection(lambda: stream, "127.0.0.1", workload.port)

    async with asyncio.timeout(workload.patience):
        for first in range(0, len(requests), _CONNECTS_AT_ONCE):
            await asyncio.gather(*map(connect, requests[first : first + _CONNECTS_AT_ONCE]))
        return [await stream.reply for stream in streams]


def _verified_texts(workload: Workload, parts: list[bytes]) -> list[str]:
    response = http.client.HTTPResponse(_Recording(b"".join(parts)))
    response.begin()
    body = response.read()
    if response.status != 200 or not body.endswith(b"data: [DONE]\n\n"):
        raise RuntimeError(f"a stream failed with status {response.status}: {body[-300:]!r}")
    lines = body.split(b"\n\n")[:-2]
    events = [msgspec.json.decode(line.removeprefix(b"data: ")) for line in lines]
    if "error" in events[-1]:
        raise RuntimeError(f"a stream failed: {events[-1]['error']['message']}")
    if workload.route == "/generate":
        usage, texts = events[-1]["meta_info"], [event["text"] for event in events]
    else:
        usage, texts = events[-1]["usage"], [event["choices"][0]["text"] for event in events[:-1]]
    counts = usage["prompt_tokens"], usage["completion_tokens"]
    if counts != (workload.prompt, workload.new) or not any(texts):
        raise RuntimeError(f"a stream had {counts} tokens in and out, and the text {texts}")
    return texts
