"""Agents' workloads on Redline and then on its peers, with device and host caches of equal bytes.

    python -m benchmarks.agents [WORKLOAD ...] [--peers vllm] [--layers N] [--one-start] [--mtp]

  fit       16 conversations of 40,000 tokens take 5 turns each. The device holds them all.
  overflow  24 take 2 turns each. The device holds about half of them.
  fleet     The most agents with real lengths and waits that are served within the limits.
  behind    A 200-token request behind a prompt of 100,000, and a running stream's longest pause.
  host      A turn on a context of 100,000 tokens that others have pushed out to the host.
  prompts   The first token of new prompts of 8,192 and 120,000 tokens.
  single    One request decodes at a context of 100,000 tokens.
  several   4 requests decode at 48,000 tokens, and then 32 that share 32,000.

The model is Qwen3.5-122B-A10B with random weights. Workloads that need the same cache share one
start of each server: overflow, behind and host; and the others. Each result is printed as soon as
it is known, and the servers' logs go to standard error.

In fit and overflow, a conversation shares 12,000 tokens and has 28,000 of its own. A turn waits up
to 1 s, adds the last reply and 200, 600, 1,500 or 3,700 tokens, and asks for 60, 120, 240 or 500.
The fleet's waits end at 30 s. A few long prompts can double a minute's work, so its --seed should
be one whose first turns have the means of all turns. All contexts are read before the clock starts.

In behind, the stream is running when the long prompt arrives. In host, the turn adds 200 tokens;
Redline waits for all its pages, while SGLang copies them layer by layer during the step. Single and
several decode 512 tokens on cached contexts, and the rate is taken while all requests run.

Both peers get Humming's experts, FlashAttention-3, and decode and prefill graphs. SGLang gets
HiCache, and its device bytes are divided between KV cache and state slots. vLLM's host cache rules
out ReplaySSM, and its MTP head has Triton's default tiles. Each run prints a peer's flags, and what
it lacked. With --mtp, Redline gets the temperature at which the sampling noise, which its drafts
share, gives the forced acceptance.
"""

import argparse
import math
import shlex
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from time import monotonic
from typing import Any, NamedTuple

import httpx
from msgspec.structs import replace

from benchmarks.harness.agent_workloads import (
    ADDED,
    FLEET_CONTEXT,
    FLEET_SEED,
    MOST_AGENTS,
    OUTPUT,
    OWN,
    SEVERAL,
    SHARED,
    SINGLE,
    Figures,
    Workloads,
)
from benchmarks.harness.dialects import VLLM
from benchmarks.harness.servers import (
    REDLINE,
    Folders,
    Runs,
    Server,
    add_server_options,
    finish,
    first_token,
    model_folders,
    run_servers,
)
from benchmarks.harness.shapes import FORMATS, HYBRID, PREFILL, random_shape
from benchmarks.peers import sglang_setup, vllm_setup
from benchmarks.peers.installed import add_peer_options, wanted
from redline.lab.client.server_facts import ServerFacts, effective_settings
from redline.spec.cost.memory import cache_bytes_per_token, state_pages
from redline.spec.model_config import read_shape
from redline.spec.settings.tiers import GB
from redline.spec.shape import ModelShape
from redline.spec.step import PAGE_TOKENS

_SMALL_CACHE = "overflow", "behind", "host"
WORKLOADS = *_SMALL_CACHE, "fit", "prompts", "single", "several", "fleet"  # they run in this order
_DRAFTS, _ACCEPTANCE = 3, 3.39  # Qwen3.5's published tokens a step, on coding prompts
_MOST_DECODING = max(requests for requests, _, _ in SEVERAL)
_FIT, _OVERFLOW = (16, 5), (24, 2)  # conversations, and the turns of each
_FLEET_OWN = 65_000  # the mean context of a fleet's agent, without the shared prefix
_HOST_GB, _CARD_GB = 64, 64  # the second is about what an H200 has left beside all 48 layers
_RUNNING = 64
_SGLANG_SLOTS = 5  # the state slots that its hybrid cache takes for each running request
# This is two of vLLM's blocks. A long prompt then leaves half of each step to short ones.
_VLLM_CHUNK = 4400
# The peers pay for the padding up to a graph's size, so they get finer ones than Redline's.
_GRAPHS = sorted({1, *(size << bits for size in (2, 3) for bits in range(13))})
_LABELS = {
    "agents": ("agents", "d"),
    "turn_throughput": ("turns a second", ".2f"),
    "cache_hit_rate": ("hit rate", ".1%"),
    "ideal_cache_hit_rate": ("ideal hit rate", ".1%"),
    "host_hit_rate": ("hits from the host", ".1%"),
    "median_ttft_ms": ("median TTFT, ms", ",.0f"),
    "p90_ttft_ms": ("p90 TTFT, ms", ",.0f"),
    "median_per_user_decode_throughput": ("median decode, tok/s", ",.1f"),
    "ttft_ms": ("TTFT, ms", ",.0f"),
    "decode_throughput": ("decode, tok/s", ",.1f"),
    "tokens_a_step": ("tokens a step", ".2f"),
    "step_ms": ("a step, ms", ".2f"),
    "temperature": ("temperature", ".3g"),
    "short_ttft_ms": ("short request's TTFT, ms", ",.0f"),
    "longest_pause_ms": ("stream's longest pause, ms", ",.0f"),
    "long_alone_ms": ("long prompt alone, ms", ",.0f"),
    "long_slowdown": ("long prompt is slower by", ".1%"),
    "host_ttft_ms": ("TTFT from the host, ms", ",.0f"),
    "device_ttft_ms": ("TTFT from the device, ms", ",.0f"),
}
# The report gives a ratio for these, and for all times.
_RATIOS = {"agents", "turn_throughput", "median_per_user_decode_throughput", "decode_throughput"}


class Start(NamedTuple):
    """One start of a server, and what runs on it."""

    workloads: list[str]
    device_tokens: int | None  # None means all that the card has
    whole_card: bool = False  # if so, `device_tokens` is what Redline found room for


@dataclass(frozen=True)
class Sizes:
    """The caches' sizes, and that of a request's recurrent state, in the peers' tokens."""

    token_bytes: int  # with the MTP head's layer, if it runs
    own_token_bytes: int  # Redline's, whose head caches FP8
    state: int
    scale: float
    share: float  # of the real model's bytes that a conversation takes here

    @classmethod
    def of(cls, shape: ModelShape, scale: float, mtp: bool = False) -> "Sizes":
        loaded = replace(shape, uses_draft_head=mtp)
        shapes = loaded, loaded.with_rounded_draft_cache(), shape, random_shape("bf16", HYBRID)
        theirs, ours, plain, real = (cache_bytes_per_token(each, "bf16") for each in shapes)
        state = state_pages(shape, "bf16") * PAGE_TOKENS * plain // theirs
        return cls(theirs, ours, state, scale, scale * plain / real)

    def own(self, turns: int) -> float:
        """The tokens of a conversation after so many turns, without the shared prefix."""
        return self.scale * (OWN + turns * (fmean(ADDED) + fmean(OUTPUT)))

    @property
    def overflow(self) -> int:
        count, turns = _OVERFLOW
        half = (self.scale * SHARED + count * (self.own(turns) + self.state)) / 2
        return _in_pages(half)

    @property
    def fit(self) -> int:
        """What SGLang needs to run all at once, which is more than Redline does, and a tenth."""
        count, turns = _FIT
        slots = _SGLANG_SLOTS * _MOST_DECODING
        return _in_pages(1.1 * (self.scale * SHARED + count * self.own(turns) + slots * self.state))

    def tokens_in(self, gigabytes: float) -> int:
        return _in_pages(gigabytes * GB / self.token_bytes)

    def overflowing(self, device_tokens: int) -> int:
        """How many conversations it takes for a cache of this size to hold half of them."""
        return max(round(_OVERFLOW[0] * device_tokens / self.overflow), _OVERFLOW[0])


def _least_running(workloads: list[str]) -> int:
    """Fit needs more slots than its 16 requests take, or SGLang evicts idle conversations."""
    return _MOST_DECODING if {"fit", "several"} & {*workloads} else 1


def _in_pages(tokens: float) -> int:
    return math.ceil(tokens / PAGE_TOKENS) * PAGE_TOKENS


def plan_starts(options: argparse.Namespace, sizes: Sizes) -> list[Start]:
    chosen = [name for name in WORKLOADS if name in (options.workloads or WORKLOADS)]
    if options.device_gb:
        return [Start(chosen, sizes.tokens_in(options.device_gb))]
    large, fit = [name for name in chosen if name not in _SMALL_CACHE], sizes.fit
    if options.one_start:
        return [Start(chosen, fit if {"fit", "several"} & {*chosen} else sizes.overflow)]
    small = [name for name in chosen if name not in large]
    if small == ["behind"] and large:  # any cache will do for it
        small, large = [], chosen
    card = None if sizes.share == 1 else max(sizes.tokens_in(_CARD_GB * sizes.share), fit)
    starts = Start(small, sizes.overflow), Start(large, card if "fleet" in large else fit)
    return [start for start in starts if start.workloads]


def host_gigabytes(options: argparse.Namespace, sizes: Sizes) -> float:
    """SGLang takes only whole gigabytes, so all servers get those where there is one."""
    size = _HOST_GB * sizes.share if options.host_gb is None else options.host_gb
    return round(size) if size >= 1 else size


def redline_server(options: argparse.Namespace, sizes: Sizes, start: Start) -> Server:
    flags = f"--context-length {_context(sizes)} --max-running-requests {_RUNNING}"
    flags += f" --hicache-size {host_gigabytes(options, sizes)}"
    if start.device_tokens:
        tokens = _in_pages(start.device_tokens * sizes.token_bytes / sizes.own_token_bytes)
        flags += f" --max-total-tokens {tokens}"
    flags += f" --speculative-algorithm NEXTN --speculative-num-steps {_DRAFTS}" * options.mtp
    return Server("Redline", REDLINE, shlex.split(f"{flags} {options.flags}"))


def sglang_server(options: argparse.Namespace, sizes: Sizes, start: Start) -> Server:
    """Divides the device's bytes between SGLang's two pools, so that the most requests can run."""
    assert start.device_tokens
    own = sizes.own(_FIT[1] if "fit" in start.workloads else _OVERFLOW[1])
    if "fleet" in start.workloads:  # idle agents need state slots too, or they lose their contexts
        own = sizes.scale * _FLEET_OWN
    room = start.device_tokens - sizes.scale * SHARED
    running = max(int(room / (own + _SGLANG_SLOTS * sizes.state)), _least_running(start.workloads))
    slots = _SGLANG_SLOTS * running
    limits = f"""--context-length {_context(sizes)} --max-running-requests {running}
        --chunked-prefill-size {PREFILL} --mem-fraction-static 0.97 --max-mamba-cache-size {slots}
        --max-total-tokens {start.device_tokens - slots * sizes.state} --enable-metrics"""
    if host := host_gigabytes(options, sizes):
        limits += f" --enable-hierarchical-cache --hicache-size {math.ceil(host)}"
    if "fleet" in start.workloads:  # or each chunk of a long prompt would leave a state behind
        limits += " --mamba-max-states-per-path 2"
    experts = sglang_setup.expert_kernels(options)[0]
    # The hybrid prefix cache allows its opt-in ReplaySSM only with drafts. Without that, each draft
    # of a running request would take another state.
    limits += " --enable-linear-replayssm-spec" * (options.mtp and not options.sglang_plain)
    server = sglang_setup.best_server(options, limits, *_graphs(running), experts, plain=True)
    return sglang_setup.with_forced_drafts(server, _DRAFTS, _ACCEPTANCE) if options.mtp else server


def vllm_server(options: argparse.Namespace, sizes: Sizes, start: Start) -> Server:
    """Like Redline, vLLM keeps the KV cache and recurrent state in one pool."""
    assert start.device_tokens
    host = host_gigabytes(options, sizes) * GB
    limits = f"""--max-model-len {_context(sizes)} --max-num-seqs {_RUNNING}
        --max-num-batched-tokens {PREFILL} {vllm_setup.prefix_cache_flags(host)}
        --long-prefill-token-threshold {min(_VLLM_CHUNK, _context(sizes))}"""
    if start.whole_card:  # it would fail to start with more bytes than it has room for
        limits += " --gpu-memory-utilization 0.97"
    else:
        limits += f" --kv-cache-memory-bytes {start.device_tokens * sizes.token_bytes}"
    # Its opt-in ReplaySSM refuses to start with the host's cache.
    server = vllm_setup.best_server(options, limits, *_graphs(_RUNNING), plain=host > 0)
    return vllm_setup.with_forced_drafts(server, _DRAFTS, _ACCEPTANCE) if options.mtp else server


def _context(sizes: Sizes) -> int:
    return math.ceil(1.024 * FLEET_CONTEXT * sizes.scale)


def _graphs(running: int) -> tuple[list[int], list[int]]:
    """A peer's decode batches and prefill token counts."""
    decode = [*(size for size in _GRAPHS if size < running), running]
    return decode, [size for size in _GRAPHS if 64 <= size <= PREFILL]


_PEERS = {"sglang": sglang_server, "vllm": vllm_server}


class Benchmark:
    """Starts each server as often as the workloads need, and prints each result as it comes."""

    def __init__(self, options: argparse.Namespace, folders: Folders) -> None:
        self._options, self._folders = options, folders
        self.shape = read_shape(folders.ours)
        self._sizes = Sizes.of(self.shape, options.scale, options.mtp)
        self._makers: dict[str, Callable[[argparse.Namespace, Sizes, Start], Server]] = {}
        self._starts = plan_starts(options, self._sizes)
        self._began = monotonic()
        self.card: str | None = None

    def servers(self) -> list[Server]:
        """Only the names count. A peer's flags must wait for the size of Redline's cache."""
        start, servers = Start([], self._sizes.overflow), []
        names = self._options.peers or _PEERS
        peers = (_PEERS[name] for name in names if wanted(self._options, name))
        for make in redline_server, *peers:
            servers.append(make(self._options, self._sizes, start))
            self._makers[servers[-1].name] = make
        return servers

    def run(self, named: Server, results: dict[str, Any]) -> None:
        results |= {"cases": {}, "starts": []}
        for place, start in enumerate(self._starts):
            if named.peer and not start.device_tokens:
                raise RuntimeError("Redline did not show what the card holds; give --device-gb")
            server = self._makers[named.name](self._options, self._sizes, start)
            results["flags"] = server.flags
            with first_token(server, self._folders, results) as client:
                caches = self._caches(client, server)
                if not server.peer:
                    self.card = ServerFacts(client.get("/server_info").json(), {}).gpu_name
                    tokens = round(caches["device_gb"] * GB / self._sizes.token_bytes)
                    start = Start(start.workloads, tokens, whole_card=not start.device_tokens)
                    self._starts[place] = start
                results["starts"].append(
                    caches | {"workloads": start.workloads, "flags": server.flags}
                )
                self._say(f"{server.name} is up", _describe_caches(caches))
                workloads = Workloads(client, server.dialect, self.shape.vocab, self._options.scale)
                workloads.warm_up()
                if self._options.mtp and not server.peer:
                    forced = workloads.force_acceptance(_DRAFTS, _ACCEPTANCE)
                    self._say(f"{server.name}'s acceptance is forced", _describe(forced))
                for name in start.workloads:
                    for case, figures in self._cases(workloads, name, start, server):
                        results["cases"][case] = figures
                        self._say(f"{server.name}, {case}", _describe(figures))

    def _cases(
        self, workloads: Workloads, name: str, start: Start, server: Server
    ) -> Iterator[tuple[str, Figures]]:
        assert start.device_tokens
        if name == "fit":
            yield name, workloads.rotation(*_FIT)
        elif name == "overflow":
            count = self._sizes.overflowing(start.device_tokens)
            yield name, workloads.rotation(count, self._options.turns)
        elif name == "behind":
            yield name, workloads.behind_long_prompt()
        elif name == "host":
            yield name, workloads.from_host(start.device_tokens)
        elif name == "prompts":
            yield from workloads.prompts()
        elif name == "single":
            yield workloads.decode(*SINGLE)
        elif name == "several":
            yield from (workloads.decode(*case) for case in SEVERAL)
        else:
            most, options = 0, self._options
            first = options.agents[min([*self._makers].index(server.name), len(options.agents) - 1)]
            work = options.seconds, options.traces, options.seed
            for figures in workloads.fleet(first, options.step, *work):
                yield f"fleet of {figures['agents']}", figures
                most = figures["agents"] if figures["within_limits"] else most
            yield "fleet within the limits", {"agents": most}

    def _caches(self, client: httpx.Client, server: Server) -> dict[str, float]:
        """The sizes that the server says it has, which it may have limited."""
        if server.dialect is VLLM:
            config = client.get("/server_info?config_format=json").json()["vllm_config"]
            cache = config["cache_config"]
            tokens = cache["num_gpu_blocks"] * cache["block_size"]
            return {
                "device_gb": tokens * self._sizes.token_bytes / GB,
                "host_gb": (cache["kv_offloading_size"] or 0) * 2**30 / GB,
                "running": config["scheduler_config"]["max_num_seqs"],
            }
        info = client.get("/server_info").json()
        settings = effective_settings(info)
        slots = settings["max_mamba_cache_size"] if server.peer else 0
        tokens = info["max_total_num_tokens"] + slots * self._sizes.state
        token_bytes = self._sizes.token_bytes if server.peer else self._sizes.own_token_bytes
        return {
            "device_gb": tokens * token_bytes / GB,
            "host_gb": settings["hicache_size"],
            "running": settings["max_running_requests"],
        }

    def _say(self, title: str, text: str) -> None:
        file = sys.stderr if self._options.json else sys.stdout
        print(f"[{monotonic() - self._began:4.0f} s] {title}: {text}", file=file, flush=True)


def _describe(figures: Figures) -> str:
    return "; ".join(
        f"{label} {figures[key]:{style}}"
        for key, (label, style) in _LABELS.items()
        if figures.get(key) is not None
    )


def _describe_caches(caches: dict[str, Any]) -> str:
    return (
        f"{caches['device_gb']:.3g} GB on the device, {caches['host_gb']:.3g} GB on the host, "
        f"{caches['running']} running requests"
    )


def report(runs: Runs) -> list[str]:
    sides = {name: run.get("cases", {}) for name, run in runs.items()}
    rows = [("", [*sides, *["ratio"] * (len(sides) > 1)])]
    for case in dict.fromkeys(case for cases in sides.values() for case in cases):
        rows.append((case, []))
        for key, (label, style) in _LABELS.items():
            values = [cases.get(case, {}).get(key) for cases in sides.values()]
            cells = ["-" if value is None else format(value, style) for value in values]
            ours, *others = values
            theirs = [value for value in others if value]
            if ours and theirs and (key in _RATIOS or key.endswith("_ms")):
                ratio = ours / max(theirs) if key in _RATIOS else min(theirs) / ours
                cells.append(f"{ratio:.2f}")
            if any(value is not None for value in values):
                rows.append((f"  {label}", cells))
    lines = [f"{label:30}{''.join(f'{cell:>17}' for cell in row)}".rstrip() for label, row in rows]
    if len(sides) > 1:
        lines.append("Each ratio is against the best peer in its row. Above 1, Redline is ahead.")
    return lines + [
        f"{name} had, for {', '.join(start['workloads'])}: {_describe_caches(start)}"
        for name, run in runs.items()
        for start in run.get("starts", ())
    ]


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    arguments = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = arguments.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help="default: all")
    add("--no-peers", action="store_true", help="run only Redline")
    add("--json", action="store_true", help="print one JSON document at the end")
    add("--weights", choices=FORMATS, default="nvfp4")
    add_server_options(arguments)
    add_peer_options(arguments)
    add(
        "--one-start",
        action="store_true",
        help="run all on fit's cache, or without fit on overflow's; overflow then has as many "
        "conversations as make the device hold half",
    )
    add(
        "--mtp",
        action="store_true",
        help=f"all servers draft {_DRAFTS} tokens with the MTP head, and are forced to yield "
        f"{_ACCEPTANCE} tokens a step",
    )
    add("--device-gb", type=float, help="as --one-start, with a cache of this size")
    add("--host-gb", type=float, help=f"default: {_HOST_GB}, or less in step with --layers")
    add("--turns", type=int, default=_OVERFLOW[1], help="of each conversation in overflow")
    add(
        "--agents",
        type=int,
        nargs="+",
        default=[48, 24],
        help="the fleet's first size: for Redline, and then for each peer",
    )
    add("--step", type=int, default=4, help="agents between two sizes of the fleet")
    add("--seconds", type=float, default=60, help="for each size of the fleet")
    add("--traces", help="a trace, or a folder of them, for the fleet to replay")
    add("--seed", type=int, default=FLEET_SEED, help="of the fleet's turns, drawn or replayed")
    add("--scale", type=float, default=1, help="multiplies every length and wait")
    add("--config", type=Path, help="a config.json to serve instead")
    arguments.set_defaults(model=HYBRID)
    options = arguments.parse_args(argv)
    if unknown := set(options.workloads) - set(WORKLOADS):
        arguments.error(f"{min(unknown)} is none of {', '.join(WORKLOADS)}")
    if min(options.turns, options.step, *options.agents) < 1 or not options.seconds > 0:
        arguments.error("--turns, --agents, --step and --seconds must be positive")
    if max(options.agents) > MOST_AGENTS:
        arguments.error(f"--agents must be at most {MOST_AGENTS}")
    if not 0.001 <= options.scale <= 2:
        arguments.error("--scale must be from 0.001 to 2")
    if options.layers is not None and options.layers < 4:
        arguments.error("--layers must be at least 4, since only each fourth has a KV cache")
    return options


def main() -> None:
    options = parse()
    with model_folders(options, options.config) as folders:
        benchmark = Benchmark(options, folders)
        runs = run_servers(benchmark.servers(), benchmark.run)
    model, layers = str(options.config or HYBRID), len(benchmark.shape.layers)
    weights = "" if options.config else f" {options.weights}"
    title = f"{benchmark.card or 'No GPU'}, {layers} layers of {model}, random{weights} weights"
    title += f", lengths and waits times {options.scale:g}" * (options.scale != 1)
    title += f", MTP forced to {_ACCEPTANCE} tokens a step" * options.mtp
    document = {"card": benchmark.card, "model": model, "layers": layers, "scale": options.scale}
    finish(options, document | {"mtp": options.mtp}, runs, [title, *report(runs)])


if __name__ == "__main__":
    main()
