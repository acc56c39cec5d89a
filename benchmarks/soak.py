"""Overloads a server for minutes, checks every answer, and then checks for leaks.

    python -m benchmarks.soak [--minutes 20] [--device cuda] [--model FOLDER] [--flags "..."]

Each job is first answered alone, with an empty cache. Then ten times as many clients as the batch
holds send those jobs again and again, and a fifth of the admitted ones disconnect. Each request
must end with exactly the answer that it got alone, or with a 503 that has Retry-After. After each
round the server idles, and its pages, file descriptors and memory are compared with those after the
warm-up. The default model is a tiny hybrid with an MTP head, in which one token's embedding is NaN.

The cache has all three tiers, and each is too small for the jobs' prompts. Every tier must give
hits, while the host's memory and the disk's files stay within their sizes.
"""

import argparse
import asyncio
import contextlib
import json
import random
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import pynvml

from benchmarks.harness.soak_jobs import NAN_TOKEN, Answer, Job, jobs, send
from benchmarks.harness.soak_tiers import TierWatch, describe_tiers, tier_flags
from redline.engine.probe import probe_hardware
from redline.lab.compare.live.command import Command
from redline.lab.compare.live.launch import launched
from redline.spec.hardware import Gpu

_MAKE_TINY = Path(__file__).parents[1] / "tests" / "make_tiny.py"
_OVERLOAD, _DISCONNECT_SHARE = 10, 0.2
_ROUNDS, _WARM_UP = 3, 0.1  # the warm-up adds this share to the time
_TIMEOUT_SECONDS = 900  # for one request, which may wait behind nine full batches
_SLACK_MIB, _SLACK_SHARE = 16, 0.05  # allocators keep some freed memory
_IDLE_SECONDS, _IDLE_CPU_SHARE = 3, 0.02


@dataclass
class Usage:
    """The resources that an idle server holds. Each pair is the HTTP process, then the engine."""

    used_tokens: int
    requests: int
    descriptors: tuple[int, int]
    memory_mib: tuple[int, int]
    device_mib: int
    cpu_share: float

    def above(self, idle: "Usage") -> Iterator[str]:
        """Yields a message for each resource that has grown since `idle` was measured."""
        if self.used_tokens or self.requests:
            yield f"at rest, {self.requests} requests hold {self.used_tokens} tokens of the cache"
        if sum(self.descriptors) > sum(idle.descriptors):
            yield f"descriptors rose from {idle.descriptors} to {self.descriptors}"
        names = "the HTTP process's", "the engine's"
        for name, before, after in zip(names, idle.memory_mib, self.memory_mib, strict=True):
            if after > before + max(_SLACK_MIB, _SLACK_SHARE * before):
                yield f"{name} memory rose from {before} to {after} MiB"
        if self.device_mib > idle.device_mib + _SLACK_MIB:
            yield f"the device's memory in use rose from {idle.device_mib} to {self.device_mib} MiB"
        if self.cpu_share > _IDLE_CPU_SHARE:
            yield f"at rest, the server used {self.cpu_share:.0%} of a core"


class Soak:
    """The clients of one soak.

    It counts correct endings in `outcomes`, and all others in `faults`.
    """

    def __init__(self, url: str, server: psutil.Process, work: list[Job], seed: int) -> None:
        self.outcomes: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self._url, self.server, self._jobs = url, server, work
        self._rng = random.Random(seed)
        self._alone: dict[Job, Answer] = {}
        self._begun = self._disconnects = 0
        self._latency = 1.0  # a running mean, in seconds

    @contextlib.asynccontextmanager
    async def session(self) -> AsyncIterator[aiohttp.ClientSession]:
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(_TIMEOUT_SECONDS)
        async with aiohttp.ClientSession(self._url, connector=connector, timeout=timeout) as opened:
            yield opened

    async def get(self, route: str) -> str:
        async with self.session() as session, session.get(route) as response:
            response.raise_for_status()
            return await response.text()

    async def answer_alone(self) -> None:
        async with self.session() as session:
            for job in self._jobs:
                await self.get(f"/flush_cache?timeout={_TIMEOUT_SECONDS}")
                answer = self._alone[job] = Answer()
                await send(session, job, answer)
                told = answer.error or all(each.ending for each in answer.choices.values())
                if answer.status != job.expected_status or not told:
                    self.faults[f"{job.kind}, alone: {answer.status} {answer.error}"] += 1

    async def overload(self, clients: int, seconds: float, tiers: TierWatch) -> None:
        end = time.monotonic() + seconds
        async with self.session() as session:
            others = (self._client(session, end) for _ in range(clients))
            load = asyncio.gather(self._operator(session, end), *others)
            # This goes on after `end`, since the queue then still holds much of the round's work.
            while not load.done():
                tiers.sample(await self.get("/metrics"))
                await asyncio.wait([load], timeout=1)
            await load

    async def rest(self, gpu: int | None) -> Usage:
        with contextlib.suppress(aiohttp.ClientResponseError):  # /v1/loads will show any leak
            await self.get("/flush_cache?timeout=30")
        await asyncio.sleep(1)
        load = json.loads(await self.get("/v1/loads"))["aggregate"]
        await asyncio.sleep(1)
        sides = [self.server], self.server.children(recursive=True)
        family = [*sides[0], *sides[1]]
        before = sum(sum(each.cpu_times()[:2]) for each in family)
        await asyncio.sleep(_IDLE_SECONDS)
        cpu = sum(sum(each.cpu_times()[:2]) for each in family) - before
        front, engine = (sum(each.num_fds() for each in side) for side in sides)
        sizes = [sum(each.memory_info().rss for each in side) >> 20 for side in sides]
        return Usage(
            load["total_tokens"],
            load["total_reqs"],
            (front, engine),
            (sizes[0], sizes[1]),
            0 if gpu is None else _device_bytes(family) >> 20,
            round(cpu / _IDLE_SECONDS, 3),
        )

    async def _operator(self, session: aiohttp.ClientSession, end: float) -> None:
        """Checks health and metrics, as a cluster would, and tries to flush a busy cache."""
        while time.monotonic() < end:
            for route in "/health", "/health_generate", "/metrics", "/flush_cache":
                async with session.get(route) as response:
                    if response.status not in ((200, 400) if "flush" in route else (200,)):
                        self.faults[f"{route}: {response.status} {await response.text()}"] += 1
            await asyncio.sleep(1)

    async def _client(self, session: aiohttp.ClientSession, end: float) -> None:
        rng = self._rng
        while (began := time.monotonic()) < end:
            job, answer = rng.choice(self._jobs), Answer()
            self._begun += 1
            # If a request ends before it can disconnect, the next one disconnects instead.
            disconnects = self._disconnects < _DISCONNECT_SHARE * self._begun
            self._disconnects += disconnects
            try:
                if disconnects:
                    await self._disconnect(session, job, answer)
                else:
                    await send(session, job, answer, pause=rng.choice([0] * 19 + [2]))
            except (aiohttp.ClientError, TimeoutError, ValueError) as error:
                self.faults[f"{job.kind}: {error!r}"] += 1
                await asyncio.sleep(1)
                continue
            self._disconnects -= disconnects and bool(answer.status)
            self._begun -= answer.status == 503  # the share counts only admitted requests
            self._judge(job, answer)
            if answer.status == 200:
                self._latency += (time.monotonic() - began - self._latency) / 20
            elif answer.retry_after:
                await asyncio.sleep(float(answer.retry_after))

    async def _disconnect(self, session: aiohttp.ClientSession, job: Job, answer: Answer) -> None:
        """Disconnects in the middle of the body, after a few events, or at a random time."""
        way = self._rng.random()
        if way < 0.1:
            host, _, port = self._url.removeprefix("http://").partition(":")
            _, writer = await asyncio.open_connection(host, int(port))
            head = f"POST {job.route} HTTP/1.1\r\nHost: {host}:{port}\r\n"
            head += f"Content-Type: application/json\r\nContent-Length: {len(job.body)}\r\n\r\n"
            writer.write(head.encode() + job.body[: len(job.body) // 2])
            await asyncio.sleep(0.1)
            writer.transport.abort()
        elif way < 0.7 and job.stream:
            await send(session, job, answer, events=self._rng.randint(1, 8))
        else:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._rng.uniform(0, self._latency)):
                    await send(session, job, answer)

    def _judge(self, job: Job, answer: Answer) -> None:
        alone = self._alone[job]
        if not answer.status:
            outcome = "vanished"
            right = alone.status != 200 or all(
                part.begins(alone.choices[at]) for at, part in answer.choices.items()
            )
        elif answer.status == 503:
            outcome, right = "turned away", bool(answer.retry_after) and "queue" in answer.error
        elif alone.status == 200:
            outcome, right = "exact", answer == alone
        else:
            outcome = f"{job.kind}, refused as when alone"
            right = (answer.status, answer.error) == (alone.status, alone.error)
        if right:
            self.outcomes[outcome] += 1
        else:
            self.faults[f"{job.kind}: not as when alone: {answer.status} {answer.error}"] += 1


def _card(gpu: int) -> Gpu:
    return probe_hardware(gpus=True).gpus[gpu]


def _device_bytes(family: list[psutil.Process]) -> int:
    """Returns the server's GPU memory, or all cards' if a container hides the process ids."""
    pynvml.nvmlInit()
    try:
        cards = [*map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))]
        users = [each for c in cards for each in pynvml.nvmlDeviceGetComputeRunningProcesses(c)]
        ours = {process.pid for process in family}
        held = sum(each.usedGpuMemory or 0 for each in users if each.pid in ours)
        return held or sum(pynvml.nvmlDeviceGetMemoryInfo(card).used for card in cards)
    finally:
        pynvml.nvmlShutdown()


def write_model(folder: Path) -> None:
    from safetensors.torch import load_file, save_file

    command = [sys.executable, _MAKE_TINY, "qwen3_5_moe", folder]
    if (made := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise SystemExit(f"{made.stderr}\nThe model needs `make install-dev`; or give --model.")
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["model.language_model.embed_tokens.weight"][NAN_TOKEN] = float("nan")
    save_file(tensors, path)


async def run(soak: Soak, seconds: float) -> dict[str, Any]:
    info = json.loads(await soak.get("/server_info"))
    gpu = info["base_gpu_id"] if info["device"] == "cuda" else None
    clients = _OVERLOAD * info["max_running_requests"]
    await soak.answer_alone()
    levels = {"start": await soak.rest(gpu)}
    tiers = TierWatch(soak.server, info)
    rounds = {f"round {number + 1}": seconds / _ROUNDS for number in range(_ROUNDS)}
    for name, length in {"warm-up": seconds * _WARM_UP, **rounds}.items():
        await soak.overload(clients, length, tiers)
        levels[name] = await soak.rest(gpu)
        print(f"{name}: {dict(soak.outcomes)} {dict(soak.faults)}", file=sys.stderr, flush=True)
    soak.faults.update(levels[name].above(levels["warm-up"]))
    tiers.sample(metrics := await soak.get("/metrics"))
    soak.faults.update(tiers.faults())
    totals = re.findall(r"^\w+:(\w+)_total\{[^,}]*\} (\S+)", metrics, re.M)
    return {
        "device": "CPU" if gpu is None else _card(gpu).name,
        "clients": clients,
        "totals": {name: round(float(value)) for name, value in totals},
        "tiers": tiers.figures(),
        "levels": {name: asdict(each) for name, each in levels.items()},
    }


def report(result: dict[str, Any]) -> str:
    totals, outcomes = result["totals"], result["outcomes"]
    lines = [
        f"{result['device']}: {result['clients']} clients for {result['minutes']:g} minutes",
        *(f"{count:9,} {name}" for name, count in outcomes.items()),
        f"{totals['generation_tokens']:,} tokens generated, {totals['cached_tokens']:,} found in "
        f"the cache, {totals['num_retracted_requests']:,} preemptions",
        *describe_tiers(result["tiers"]),
        "At rest    Tokens held  Descriptors  Memory, MiB     GPU, MiB  CPU",
    ]
    for name, each in result["levels"].items():
        pairs = ("{} + {}".format(*each[key]) for key in ("descriptors", "memory_mib"))
        cells = f"{each['used_tokens']}", *pairs, f"{each['device_mib']}"
        lines.append(f"{name:9}{''.join(f'{c:>13}' for c in cells)}  {each['cpu_share']:.1%}")
    lines += [f"FAULT, {count} times: {fault}" for fault, count in result["faults"].items()]
    return "\n".join([*lines, "Failed." if result["faults"] else "Passed."])


def main() -> int:
    arguments = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    arguments.add_argument("--minutes", type=float, default=20)
    arguments.add_argument("--device", default="auto", help="as the server's flag")
    arguments.add_argument("--model", help="a checkpoint with a chat template, to serve as it is")
    arguments.add_argument("--running", type=int, default=16, help="requests in the batch")
    arguments.add_argument("--jobs", type=int, default=120, help="different requests")
    arguments.add_argument("--seed", type=int, default=0)
    arguments.add_argument("--flags", default="", help="more flags for the server")
    arguments.add_argument("--json", action="store_true", help="print one JSON document instead")
    options = arguments.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped too

    with tempfile.TemporaryDirectory() as name:
        folder, log = Path(name, "model"), Path(name, "log")
        if not options.model:
            write_model(folder)
        # The cache is too small for a full batch, and the queue for all the clients' sequences.
        tokens = max(320 * options.running, 4096)
        flags = f"""--device {options.device} --context-length 2048
            --max-running-requests {options.running} --max-queued-requests {10 * options.running}
            --max-total-tokens {tokens}
            --speculative-algorithm {"NGRAM" if options.model else "NEXTN"} {options.flags}"""
        work = jobs(options.jobs, options.seed, with_nan=not options.model)
        words = sys.executable, "-m", "redline", "serve", options.model or str(folder)
        tiers = tier_flags(Path(options.model or folder).expanduser(), tokens, Path(name, "cache"))
        command = Command((*words, *tiers, *shlex.split(flags)))
        with launched(command, None, _TIMEOUT_SECONDS, log_path=log) as (url, server):
            process = psutil.Process(server.pid)
            soak = Soak(url, process, work, options.seed)
            try:
                result = asyncio.run(run(soak, options.minutes * 60))
            except (aiohttp.ClientError, TimeoutError, psutil.Error) as error:
                raise SystemExit(f"{log.read_text()[-4000:]}\nFailed: {error!r}") from None
            children = process.children(recursive=True)
            server.terminate()
            if server.wait(_TIMEOUT_SECONDS) or psutil.wait_procs(children, 30)[1]:
                soak.faults["SIGTERM did not end every process, with status 0"] += 1
        soak.faults.update(re.findall(r".*(?:Traceback|, because of \w+ in:).*", log.read_text()))
    if not soak.outcomes["exact"]:
        soak.faults["no request was answered"] += 1
    outcomes = dict(soak.outcomes.most_common())
    result |= {"minutes": options.minutes, "outcomes": outcomes, "faults": dict(soak.faults)}
    print(json.dumps(result) if options.json else report(result))
    return bool(soak.faults)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        sys.exit(main())
    sys.exit(130)
