"""Times decoding through every interface, beside /generate with token ids.

    python -m benchmarks.interfaces [--simulated] [--loads 1x100 256x100000] [--cases chat ...]

It serves Qwen3.5-122B with random weights, and a synthetic tokenizer of the real size. A load is so
many streams with one cached prompt of about so many tokens. Once all the others decode, the last
stream starts, and its client times it from its first token to its end. The tools alone have about
26,000 tokens and the image about 900, so each case is compared with a prompt of as many ids.

--simulated needs no GPU. Its steps take as long as that model's on an H200 at a short context.
With --mtp it accepts a fixed share of its random drafts, and the cases whose grammars would forbid
those are left out. The command exits with 1 if a case is over 5% slower.
"""

import argparse
import asyncio
import json
import re
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from unittest.mock import patch

import httpx
import psutil
import uvloop

import redline
from benchmarks.harness import interface_cases as cases
from benchmarks.harness.conversation import Json
from benchmarks.harness.interface_cases import CASES, Case, Prompt, with_limit
from benchmarks.harness.servers import REDLINE, Server, started
from benchmarks.harness.shapes import HYBRID, write_config
from benchmarks.harness.simulated_server import SIMULATED, Pace, SimulatedWorker
from benchmarks.harness.vocabulary import write_tokenizer
from benchmarks.images import add_tower
from redline.engine.process.handle import start_core_thread
from redline.spec.model_config import read_shape
from redline.spec.settings.declaration import flag

# A step takes 3.6 ms for one stream and 40 ms for 256. With three drafts, a token takes 2.2 ms.
_PACE = Pace(
    forward=3.06e-3,
    sampling=0.4e-3,
    row=0.143e-3,
    prompt_token=1e-6,
    head_pass=0.76e-3,
    draft=0.04e-3,
    acceptance=0.75,
)
# The simulated device stores nothing, but the settings must find room for the model on the host.
_SHRUNK = {"hidden_size": 256, "num_experts": 8, "linear_num_value_heads": 16}
_SHRUNK |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "num_key_value_heads": 1}
_MOST_SLOWER = 0.05
_FEWEST_TOKENS, _BACKGROUND_TOKENS = 32, 4096
_ROOM = 32768  # in the context beyond the longest load, for tools, an image and the replies
_KEPT_READS = 32  # of a stream, which hold its last event
_FIRST_TOKEN = {
    cases.GENERATE: b"data: ",
    cases.CHAT: b"data: ",
    cases.MESSAGES: b"content_block_delta",
    cases.RESPONSES: b".delta",
}
_COUNT = re.compile(rb'"(?:completion|output)_tokens":(\d+)')


class Load(NamedTuple):
    streams: int
    prompt: int

    @classmethod
    def parse(cls, text: str) -> "Load":
        return cls(*map(int, text.split("x")))


class Timing(NamedTuple):
    token_ms: float
    first_token_ms: float
    chunk_ms: float  # between two arrivals; longer than a step if the server merges events
    front_us: float  # CPU time for each token of any stream
    core_us: float


# Runs a stream to its end, and returns its count of tokens. It calls its argument at each arrival
# from the first token on.
Stream = Callable[[Callable[[], None]], Awaitable[int]]


class Target(Protocol):
    def stream(self, route: str, body: Json) -> Stream: ...

    def cpu_seconds(self) -> tuple[float, float]:
        """Of the front end, and of the core."""


class HttpTarget:
    """Reads replies without parsing them, so that 256 streams leave the client nearly idle."""

    def __init__(self, client: httpx.Client) -> None:
        self._port = client.base_url.port
        [front] = [each for each in psutil.Process().children() if "--port" in each.cmdline()]
        # Linux's clocks of two processes' CPU time. `cpu_times` counts in steps of 10 ms.
        self._clocks = [~each.pid << 3 | 2 for each in (front, front.children()[0])]

    def cpu_seconds(self) -> tuple[float, float]:
        front, core = map(time.clock_gettime, self._clocks)
        return front, core

    def stream(self, route: str, body: Json) -> Stream:
        data = json.dumps(body).encode()
        request = b"POST %b HTTP/1.0\r\nContent-Length: %d\r\n\r\n" % (route.encode(), len(data))

        async def run(arrived: Callable[[], None]) -> int:
            reader, writer = await asyncio.open_connection("127.0.0.1", self._port, limit=2**22)
            latest: deque[bytes] = deque(maxlen=_KEPT_READS)
            try:
                writer.writelines((request, data))
                has_token = False
                while received := await reader.read(2**22):
                    latest.append(received)
                    if has_token := has_token or _FIRST_TOKEN[route] in received:
                        arrived()
            finally:
                writer.transport.abort()
            if not (counts := _COUNT.findall(end := b"".join(latest))):
                raise RuntimeError(f"{route} ended with {end[-500:]!r}")
            return int(counts[-1])

        return run


class EngineTarget:
    """The front end's time includes that of the caller, who reads each event."""

    def __init__(self, engine: redline.Engine) -> None:
        self._engine = engine
        [core] = [each for each in threading.enumerate() if each.name == "redline-core"]
        assert core.ident
        self._core_clock = time.pthread_getcpuclockid(core.ident)

    def cpu_seconds(self) -> tuple[float, float]:
        core = time.clock_gettime(self._core_clock)
        return time.process_time() - core, core

    def stream(self, route: str, body: Json) -> Stream:
        start = self._engine.async_chat if route == cases.CHAT else self._engine.async_generate

        async def run(arrived: Callable[[], None]) -> int:
            event: Json = {}
            async with aclosing(await start(**body)) as events:
                async for event in events:  # noqa: B007
                    arrived()
            return (event.get("usage") or event["meta_info"])["completion_tokens"]

        return run


async def time_case(target: Target, route: str, body: Json, streams: int, tokens: int) -> Timing:
    """Times the last of `streams`, which has so many tokens."""
    endless = target.stream(route, with_limit(route, body, _BACKGROUND_TOKENS))
    timed = target.stream(route, with_limit(route, body, tokens))
    arrivals: list[float] = []
    cpu_at_first: list[float] = []

    def arrived() -> None:
        arrivals.append(time.perf_counter())
        if not cpu_at_first:
            cpu_at_first.extend(target.cpu_seconds())

    async def run_beside(decoding: asyncio.Event) -> None:
        await endless(decoding.set)
        raise RuntimeError("a stream ended before the timed one")

    async with asyncio.TaskGroup() as group:
        decoding = [asyncio.Event() for _ in range(streams - 1)]
        others = [group.create_task(run_beside(each)) for each in decoding]
        for each in decoding:
            await each.wait()
        sent = time.perf_counter()
        made = await timed(arrived)
        cpu = [
            after - first for first, after in zip(cpu_at_first, target.cpu_seconds(), strict=True)
        ]
        for other in others:
            other.cancel()
    if made != tokens:
        raise RuntimeError(f"the timed stream had {made} of {tokens} tokens")
    span_ms = 1e3 * (arrivals[-1] - arrivals[0])
    return Timing(
        span_ms / (tokens - 1),
        1e3 * (arrivals[0] - sent),
        span_ms / max(len(arrivals) - 1, 1),
        *(1e6 * seconds / (streams * (tokens - 1)) for seconds in cpu),
    )


class Table:
    """Runs cases, and prints a row for each. The server's must come first, for their baselines."""

    def __init__(self, options: argparse.Namespace, vocab: int) -> None:
        self.worst = -1.0  # the share by which the slowest case is slower than its baseline
        self._options, self._vocab = options, vocab
        self._prompts: dict[tuple[int, bool], Prompt] = {}
        self._baselines: dict[tuple[Load, str], Timing] = {}

    def run_server(self, client: httpx.Client, chosen: dict[str, Case]) -> None:
        print(
            "| Streams | Prompt | Case | Token, ms | Slower | Chunk, ms | First token, ms "
            "| Front end, us | Core, us |"
        )
        print("|---" * 9 + "|")
        target = HttpTarget(client)
        for load in self._options.loads:
            for baseline in dict.fromkeys(case.baseline for case in chosen.values()):
                if (load.prompt, tools := CASES[baseline].tools) not in self._prompts:
                    prompt = Prompt(client, self._vocab, load.prompt, tools=tools)
                    self._prompts[load.prompt, tools] = prompt
                served = (name for name, case in chosen.items() if case.through == "server")
                own = [name for name in served if CASES[name].baseline == baseline]
                for name in dict.fromkeys([baseline, *own]):
                    self._run(target, load, name)

    def run_engine(self, engine: redline.Engine, names: list[str]) -> None:
        target = EngineTarget(engine)
        for load in self._options.loads:
            for name in names:
                self._run(target, load, name)

    def _run(self, target: Target, load: Load, name: str) -> None:
        case = CASES[name]
        prompt = self._prompts[load.prompt, case.tools]
        route, body = case.route, case.body(prompt)
        uvloop.run(time_case(target, route, body, 1, 2))  # caches the prompt and any grammar
        step = _PACE.forward + _PACE.sampling + _PACE.row * load.streams
        tokens = max(round(self._options.seconds / step), _FEWEST_TOKENS)
        timing = uvloop.run(time_case(target, route, body, load.streams, tokens))
        baseline = self._baselines.setdefault((load, case.baseline), timing)
        slower = timing.token_ms / baseline.token_ms - 1
        length = len(prompt.image_ids if case.image else prompt.ids)
        self.worst = max(self.worst, slower)
        print(
            f"| {load.streams} | {length:,} | {name} | {timing.token_ms:.2f} "
            f"| {slower:+.1%} | {timing.chunk_ms:.1f} | {timing.first_token_ms:.0f} "
            f"| {timing.front_us:.0f} | {timing.core_us:.0f} |",
            flush=True,
        )


def write_model(folder: Path, options: argparse.Namespace) -> int:
    """Returns the size of its vocabulary."""
    write_config(folder, "nvfp4", HYBRID, 4 if options.simulated else options.layers)
    path, vocab = folder / "config.json", read_shape(folder).vocab
    ids = {mark: at for at, mark in enumerate(cases.MARKS, vocab - len(cases.MARKS))}
    keys = "vision_start_token_id", "image_token_id", "vision_end_token_id", "eos_token_id"
    marks = map(ids.get, (*cases.IMAGE_MARKS, "<|im_end|>"))
    config = json.loads(path.read_text()) | dict(zip(keys, marks, strict=True))
    path.write_text(json.dumps(config | (_SHRUNK if options.simulated else {})))
    add_tower(folder, 1)  # decoding does not run it
    write_tokenizer(folder, vocab, cases.MARKS)
    template = options.chat_template.read_text() if options.chat_template else cases.TEMPLATE
    (folder / "chat_template.jinja").write_text(template)
    return vocab


def settings_of(options: argparse.Namespace) -> dict[str, Any]:
    streams, longest = (max(column) for column in zip(*options.loads, strict=True))
    settings: dict[str, Any] = {
        "context_length": longest + _ROOM,
        "max_running_requests": streams,
        "speculative_algorithm": "NEXTN" if options.mtp else "NONE",
        "log_level": "error",
    }
    if options.simulated:
        pool = 4 * (longest + _ROOM) + streams * _BACKGROUND_TOKENS
        settings |= {"device": "cpu", "max_total_tokens": pool, "chunked_prefill_size": 8192}
    return settings | options.settings


@contextmanager
def open_engine(folder: Path, options: argparse.Namespace) -> Iterator[redline.Engine]:
    simulated = partial(start_core_thread, worker=partial(SimulatedWorker, _PACE))
    device = patch("redline.engine.embedded.start_core_thread", simulated)
    with (
        device if options.simulated else nullcontext(),
        redline.Engine(folder, load_format="dummy", **settings_of(options)) as engine,
    ):
        yield engine


def main() -> int:
    arguments = argparse.ArgumentParser(description=__doc__)
    add = arguments.add_argument
    loads = [Load(streams, prompt) for prompt in (100, 100_000) for streams in (1, 256)]
    add("--loads", type=Load.parse, nargs="+", default=loads, metavar="STREAMSxTOKENS")
    add("--cases", nargs="+", choices=CASES, default=[*CASES], metavar="NAME")
    add("--seconds", type=float, default=1, help="of decoding in each case, roughly")
    add("--simulated", action="store_true", help="simulate the device")
    add("--mtp", action="store_true", help="speculate with the MTP head")
    add("--layers", type=int, help="default: all; fewer make the host's share of a step larger")
    add("--chat-template", type=Path, metavar="FILE", help="such as Qwen3.5's own")
    add("--settings", type=json.loads, default={}, metavar="JSON", help="more of Redline's")
    options = arguments.parse_args()
    usable = {name: case for name, case in CASES.items() if case.drafts_fit or not options.mtp}
    chosen = {name: case for name, case in usable.items() if name in options.cases}
    settings = settings_of(options).items()
    flags = [flag(name) if value is True else f"{flag(name)}={value}" for name, value in settings]

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        table = Table(options, write_model(folder, options))
        module = SIMULATED if options.simulated else REDLINE
        server = Server("Redline", module, flags, variables=_PACE.variables)
        with started(server, folder, tokenizer=True) as client:
            table.run_server(client, chosen)
        if names := [name for name, case in chosen.items() if case.through == "engine"]:
            with open_engine(folder, options) as engine:
                table.run_engine(engine, names)
    print(f"\nThe slowest case takes {table.worst:.1%} longer for a token than its ids.")
    return int(table.worst > _MOST_SLOWER)


if __name__ == "__main__":
    sys.exit(main())
