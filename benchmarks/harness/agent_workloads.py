"""The workloads of `benchmarks.agents`. Each sends token ids with the lab's client."""

import asyncio
import random
from collections.abc import Iterator
from statistics import median
from time import monotonic
from typing import Any

import httpx
import numpy as np
import uvloop
from msgspec.structs import replace

from benchmarks.harness.dialects import Dialect, host_hits
from redline.lab.bench.agents.contexts import read_contexts
from redline.lab.bench.agents.figures import agent_figures
from redline.lab.bench.agents.scripts import write_scripts
from redline.lab.bench.metrics import measure
from redline.lab.bench.timeline import Timeline
from redline.lab.client.connection import Endpoint, Exchange
from redline.lab.client.history import TABLE_SIZE, Speller
from redline.lab.client.load import Job, Outcome
from redline.lab.client.progress import ignore_progress
from redline.lab.client.request_format import Block, Conversation, Turn
from redline.lab.client.senders import run_here
from redline.lab.client.workload import Workload

SHARED, OWN = 12_000, 28_000  # tokens in a conversation's first context
ADDED, OUTPUT = (200, 600, 1500, 3700), (60, 120, 240, 500)
FLEET_CONTEXT, _FLEET_WAIT_SECONDS = 128_000, 30
FLEET_TTFT_MS, FLEET_TOKENS_PER_S = 2000, 50
MOST_AGENTS, _MOST_RUNS = 128, 12
# A few long prompts can double a short run's work. With this seed, the mean lengths and waits of
# turns 1 to 4 and 5 to 8 are within 12% of the distribution's, for 24, 40 and 56 agents.
FLEET_SEED = 690
_LONG, _SHORT = 100_000, 200
_PROMPTS = 8192, 120_000
_DECODED = 512  # tokens in each reply whose speed is measured
SINGLE = 1, 0, _LONG  # requests, the tokens that they share, and each one's own
SEVERAL = (4, 0, 48_000), (32, 32_000, 256)
_FIRST_TEMPERATURE, _PROBES, _PROBE_REQUESTS = 10.0, 4, 8
_FILLER, _STREAM = 8192, 16_384
_SHORT_ARRIVES = 1 / 14  # of the time that the long prompt takes alone
_TIMEOUT_SECONDS = 600
_KEPT = (
    *("agents", "completed", "duration", "turn_throughput", "ideal_cache_hit_rate"),
    *("median_ttft_ms", "p90_ttft_ms", "p99_ttft_ms", "max_itl_ms"),
    *("median_per_user_decode_throughput", "p10_per_user_decode_throughput"),
)

Figures = dict[str, Any]


class Workloads:
    """Runs workloads one after another on one server. A request that fails raises RuntimeError.

    Every length is multiplied by `scale`. All servers get the same prompts, apart from their own
    replies.
    """

    def __init__(self, client: httpx.Client, dialect: Dialect, vocab: int, scale: float) -> None:
        self._client, self._dialect, self._scale = client, dialect, scale
        self._format = dialect.request_format(str(client.base_url).rstrip("/"))
        # Large vocabularies have special tokens at both ends.
        ids = range(1000, 100_000) if vocab >= 100_000 else range(vocab)
        self._speller = Speller(random.Random(0).choices(ids, k=TABLE_SIZE))
        self._cached: list[Any] = []  # prompts that the last workload left in the cache
        self._alone_seconds: float | None = None

    def warm_up(self) -> None:
        """The peers compile and load kernels at their first use."""
        lengths = *ADDED, *ADDED, 2 * _FILLER
        prompts = [self._prompt(f"warm-up {k}", tokens) for k, tokens in enumerate(lengths)]
        self._send(prompts, output=8, at_once=len(prompts))
        self._send([prompts[-1] + self._prompt("warm-up", _SHORT)], output=8)

    def force_acceptance(self, drafts: int, tokens_a_step: float) -> Figures:
        """Finds the temperature at which Redline yields so many tokens a step, and keeps it.

        The MTP head and the model share their sampling noise, so at a high temperature they often
        agree even with random weights. The odds that they do grow in step with the temperature.
        """

        def odds(tokens: float) -> float:
            chances = np.linspace(0.001, 0.999, 999)
            chance = np.interp(tokens, np.polyval(np.ones(drafts + 1), chances), chances)
            return float(chance / (1 - chance))

        temperature = _FIRST_TEMPERATURE
        for probe in range(_PROBES):
            self._format = replace(self._format, fields={"temperature": temperature})
            prompts = [self._prompt(f"probe {probe} {k}", _SHORT) for k in range(_PROBE_REQUESTS)]
            found = _decoding(self._send(prompts, _DECODED // 2, len(prompts)))["tokens_a_step"]
            temperature *= float(np.clip(odds(tokens_a_step) / odds(found), 1 / 4, 4))
        self._format = replace(self._format, fields={"temperature": temperature})
        return {"temperature": temperature}

    def prompts(self) -> Iterator[tuple[str, Figures]]:
        """The first token of new prompts. The shorter one is the median of three."""
        for tokens, repeats in zip(_PROMPTS, (3, 1), strict=True):
            prompts = [self._prompt(f"new {tokens} {k}", tokens) for k in range(repeats)]
            seconds = median(each.arrivals[0] - each.sent for each in self._send(prompts, 1, 1))
            yield f"prompt of {tokens:,}", {"ttft_ms": 1000 * seconds}

    def decode(self, requests: int, shared: int, own: int) -> tuple[str, Figures]:
        """Requests that decode together, once their contexts are in the cache."""
        prefix = self._prompt("decode", shared) if shared else []
        prompts = [prefix + self._prompt(f"decode {own} {k}", own) for k in range(requests)]
        self._send([prefix] * bool(shared), at_once=1)
        self._send(prompts * (requests > 1))
        name = f"{requests} that share {shared:,}" if shared else f"{requests} at {own:,}"
        return name, _decoding(self._send(prompts, _DECODED, requests))

    def rotation(self, conversations: int, turns: int) -> Figures:
        """*Fit* and *overflow*, which differ in their sizes and in the server's cache."""
        self._flush()
        job = self._job([self._conversation(number, turns) for number in range(conversations)])
        return self._measure(job, conversations, [])[1]

    def fleet(
        self,
        count: int,
        step: int,
        seconds: float,
        traces: str | None = None,
        seed: int = FLEET_SEED,
    ) -> Iterator[Figures]:
        """Serves `count` agents, and then `step` more or fewer, until the verdict changes.

        It stops after 12 runs in any case. An agent's context is read once, and it then goes on
        from where its last run left it. With `traces`, the agents replay those.
        """
        self._flush()
        pool = Workload(
            dataset_name="agentic",
            dataset_path=traces,
            seed=seed,
            max_concurrency=min(count + _MOST_RUNS * step, MOST_AGENTS),
            # A run starts with a part of a wait, so each may use up one more.
            duration=_MOST_RUNS * (seconds + _FLEET_WAIT_SECONDS * self._scale),
            agentic_length_scale=self._scale,
            agentic_wait_scale=self._scale,
            agentic_max_context=self._scaled(FLEET_CONTEXT),
            agentic_max_wait=_FLEET_WAIT_SECONDS * self._scale,
        )
        conversations, job = write_scripts(pool, None).conversations, self._job([])
        earlier: list[Outcome] = []
        verdicts: set[bool] = set()
        for _ in range(_MOST_RUNS):
            if False in verdicts and job.histories:  # the larger fleet may have evicted contexts
                self._send([job.histories[agent].prompt for agent in range(count)])
            active = dict(enumerate(conversations[:count]))
            job = replace(job, conversations=active, duration=seconds)
            job, figures = self._measure(job, count, earlier)
            speed = figures["median_per_user_decode_throughput"] or 0
            met = figures["p90_ttft_ms"] <= FLEET_TTFT_MS and speed >= FLEET_TOKENS_PER_S
            yield figures | {"agents": count, "within_limits": met}
            verdicts.add(met)
            count += step if met else -step
            if len(verdicts) == 2 or not 0 < count <= MOST_AGENTS:
                return

    def behind_long_prompt(self) -> Figures:
        """Sends a long prompt while a stream runs, and a short request just after it."""
        alone = self._read_long_prompt()
        coroutine = asyncio.wait_for(self._interleave(alone), _TIMEOUT_SECONDS)
        short, pause, long = uvloop.run(coroutine)
        return {
            "short_ttft_ms": 1000 * short,
            "longest_pause_ms": 1000 * pause,
            "long_alone_ms": 1000 * alone,
            "long_ttft_ms": 1000 * long,
            "long_slowdown": long / alone - 1,
        }

    def from_host(self, device_tokens: int) -> Figures:
        """Times a turn on a long context: on the device, and once others have pushed it out."""
        self._read_long_prompt()
        prompt = self._prompt("long", _LONG) + self._prompt("first turn", _SHORT)
        [on_device] = self._send([prompt])
        # Prompts that are on the host come back much sooner than new ones are computed.
        self._send(self._cached)
        lacking = 1.25 * device_tokens - sum(
            len(each) - self._scaled(SHARED) for each in self._cached
        )
        fillers = range(max(round(lacking / self._scaled(4 * _FILLER) + 0.5), 0))
        self._send([self._prompt(f"filler {number}", 4 * _FILLER) for number in fillers])
        before = host_hits(self._client)
        [on_host] = self._send([prompt + self._prompt("second turn", _SHORT)])
        return {
            "host_ttft_ms": 1000 * (on_host.arrivals[0] - on_host.sent),
            "device_ttft_ms": 1000 * (on_device.arrivals[0] - on_device.sent),
            "cache_hit_rate": (on_host.cached_tokens or 0) / on_host.prompt_estimate,
            "host_hit_rate": (host_hits(self._client) - before) / on_host.prompt_estimate,
        }

    def _measure(self, job: Job, count: int, earlier: list[Outcome]) -> tuple[Job, Figures]:
        """Returns a job that would go on from this one's end. `earlier` gains all its turns."""
        began = monotonic()
        job, read = read_contexts(job, count, 1, ignore_progress)
        earlier += _succeeded(read)
        reading, before = monotonic() - began, host_hits(self._client)
        result = run_here(job, ignore_progress)
        timeline = Timeline(_succeeded(result.outcomes))
        own = [each for each in earlier if each.conversation in job.conversations]
        figures = measure(timeline, {}, True) | agent_figures(job, [result], timeline, {}, own)
        earlier += result.outcomes
        self._cached = [history.prompt for history in result.histories.values()]
        tokens = figures["total_input_tokens"]
        kept = {name: figures.get(name) for name in _KEPT} | {
            "cache_hit_rate": (figures["total_cached_tokens"] or 0) / tokens,
            "host_hit_rate": (host_hits(self._client) - before) / tokens,
            "tokens_a_step": _tokens_a_step(result.outcomes),
            "reading_seconds": reading,
        }
        return replace(job, histories=result.histories), kept

    def _conversation(self, number: int, turns: int) -> Conversation:
        rng = random.Random(number)
        first = [Block("shared", self._scaled(SHARED)), Block(f"own {number}", self._scaled(OWN))]
        script = [Turn("", sum(block.tokens for block in first), 1, blocks=first, kept=0)]
        for turn in range(turns):
            added = Block(f"turn {number} {turn}", self._scaled(rng.choice(ADDED)))
            output = max(self._scaled(rng.choice(OUTPUT)), 2)
            script.append(Turn("", added.tokens, output, rng.random() * self._scale, [added]))
        return Conversation(script)

    def _read_long_prompt(self) -> float:
        """Returns the seconds that it took alone. It is read only once."""
        if self._alone_seconds is None:
            [outcome] = self._send([self._prompt("long", _LONG)])
            self._alone_seconds = outcome.arrivals[0] - outcome.sent
        return self._alone_seconds

    async def _interleave(self, alone: float) -> tuple[float, float, float]:
        """Returns the short request's first-token time, the stream's pause, and the long one's."""
        endpoint = Endpoint(self._format)

        def start(prompt: Any, output: int) -> tuple[Exchange, float]:
            exchange = endpoint.prepare(self._format.body(prompt, output, {}), None)
            group.create_task(endpoint.complete(exchange))
            return exchange, monotonic()

        async def until_a_token_after(moment: float) -> None:
            while not (stream.reply.done or stream.reply.arrivals[-1:].tolist() > [moment]):
                await asyncio.sleep(0.005)

        prompts = self._prompt("other long", _LONG), self._prompt("short", _SHORT)
        async with asyncio.TaskGroup() as group:
            # The stream is given far more tokens than it needs, and is closed afterwards.
            output = min(_STREAM, self._scaled(_LONG))
            stream, began = start(self._prompt("stream", _SHORT), output)
            await until_a_token_after(began)
            await until_a_token_after(monotonic())
            long, long_sent = start(prompts[0], 1)
            await asyncio.sleep(alone * _SHORT_ARRIVES)
            short, short_sent = start(prompts[1], 1)
            await asyncio.gather(long.finished, short.finished)
            await until_a_token_after(long.reply.ended)
            errors = [each.reply.error for each in (long, short, stream)]
            errors += ["the stream ended before the long prompt"] * stream.reply.done
            stream.abandon("closed")
        if error := next(filter(None, errors), None):
            raise RuntimeError(error)
        times = np.array(stream.reply.arrivals)
        pause = float(np.diff(times)[times[1:] > long_sent].max())
        return short.reply.arrivals[0] - short_sent, pause, long.reply.arrivals[0] - long_sent

    def _send(self, prompts: list[Any], output: int = 1, at_once: int = 2) -> list[Outcome]:
        each = (Conversation([Turn(prompt, len(prompt), output)]) for prompt in prompts)
        job = Job(self._format, dict(enumerate(each)), at_once, _TIMEOUT_SECONDS)
        return _succeeded(run_here(job, ignore_progress).outcomes)

    def _job(self, conversations: list[Conversation]) -> Job:
        numbered = dict(enumerate(conversations))
        return Job(self._format, numbered, timeout=_TIMEOUT_SECONDS, speller=self._speller)

    def _flush(self) -> None:
        self._dialect.flush(self._client)
        self._cached, self._alone_seconds = [], None

    def _prompt(self, key: str, tokens: int) -> Any:
        return self._speller.spell(Block(key, self._scaled(tokens)))

    def _scaled(self, tokens: int) -> int:
        return max(round(tokens * self._scale), 1)


def _decoding(outcomes: list[Outcome]) -> Figures:
    """The speed while all the requests decode."""
    start = max(each.arrivals[0] for each in outcomes)
    end = min(each.arrivals[-1] for each in outcomes)
    if end <= start:
        raise RuntimeError("the requests did not all run at once")
    tokens = sum(np.ptp(np.interp([start, end], each.arrivals, each.counts)) for each in outcomes)
    rate = float(tokens / (end - start))
    yielded = _tokens_a_step(outcomes)
    step_ms = 1000 * len(outcomes) * yielded / rate
    return {"decode_throughput": rate, "tokens_a_step": yielded, "step_ms": step_ms}


def _tokens_a_step(outcomes: list[Outcome]) -> float:
    """The servers send one event for each step."""
    return float(np.concatenate([np.diff(each.counts) for each in outcomes]).mean())


def _succeeded(outcomes: list[Outcome]) -> list[Outcome]:
    if errors := [each.error for each in outcomes if each.error]:
        raise RuntimeError(f"{len(errors)} of {len(outcomes)} requests failed: {errors[0]}")
    return outcomes
