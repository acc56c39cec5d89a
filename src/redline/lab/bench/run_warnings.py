"""Checks a run for the ways in which its figures can mislead.

Each check returns a message, its evidence, and the flags of a better run. docs/bench.md lists the
thresholds.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from redline.lab.bench.timeline import Timeline, most_at_once
from redline.lab.client.server_facts import ServerFacts
from redline.lab.client.server_monitor import ServerActivity
from redline.lab.client.target import BACKENDS, Target
from redline.lab.client.workload import MAX_PROCESSES, MAX_STREAMS, Workload, bench_command
from redline.lab.io.tables import counted
from redline.lab.records import RunRecord, RunWarning
from redline.spec.errors import SettingError

BUSY_SHARE = 0.85  # a sender that uses this share of a core falls behind
_LEAST_SECONDS, _AMPLE_SECONDS = 2, 10
_LEAST_REQUESTS = 5
_LEAST_WAVES, _AMPLE_WAVES = 2, 4


@dataclass(frozen=True)
class Evidence:
    """What the checks know about a run, beyond its record."""

    target: Target
    workload: Workload
    timeline: Timeline
    facts: ServerFacts
    activity: ServerActivity = field(default_factory=ServerActivity)
    busy_share: float = 0.0  # the share of a core that the busiest sender used
    lag: float = 0.0  # the event loop's lag in the slowest sender, in seconds
    shared_tokens: int = 0  # prompt tokens that the workload intends to be cache hits
    overhead: int = 0  # tokens that the server's template adds to every prompt
    eos_ignored: bool = True
    skipped: tuple[str, ...] = ()
    seconds: float = math.inf  # for how long the senders ran


class _Finding(NamedTuple):
    message: str
    evidence: dict[str, Any]
    instead: dict[str, Any]  # the flags to change, in snake case


def find_warnings(record: RunRecord, run: Evidence) -> list[RunWarning]:
    found = {"failed-requests": _failed_requests(record), "dataset-rows-skipped": _skipped(run)}
    if record.completed and not _mostly_failed(record):
        codes = [code for code in _CHECKS if not (run.workload.agentic and code in _WITHOUT_WAITS)]
        found |= {code: _CHECKS[code](record, run) for code in codes}
    return [
        RunWarning(code, each.message, _rounded(each.evidence), _command(run, each.instead))
        for code, each in found.items()
        if each
    ]


def warnings_from_totals(record: RunRecord) -> list[RunWarning]:
    """Runs the checks that need only totals, for a record that another client wrote."""
    rate, achieved = record.request_rate, record.request_throughput
    if not achieved and record.completed and record.duration:
        achieved = record.completed / record.duration
    found = {"failed-requests": _failed_requests(record)}
    if not _mostly_failed(record):
        if rate and achieved and achieved > 0.8 * rate:
            found["rate-limited"] = _kept_pace(record, achieved)
        found["concurrency-not-reached"] = _concurrency_not_reached(record)
        found["too-short"] = _too_short(record)
    return [RunWarning(code, f.message, _rounded(f.evidence)) for code, f in found.items() if f]


def _mostly_failed(record: RunRecord) -> bool:
    """If so, the other checks are skipped, since the few successes do not describe the run."""
    return (record.failed or 0) > (record.completed or 0)


def _rate_limited(record: RunRecord, run: Evidence) -> _Finding | None:
    """Fires if requests kept arriving for most of the run and no backlog built up."""
    line = run.timeline
    starts = np.array([each.turn == 0 for each in line.successes])
    if not record.request_rate or starts.sum() < 2:
        return None
    share = float(np.ptp(line.due[starts])) / line.duration
    delays = (line.ended - line.due)[starts] / line.outputs[starts]
    third = max(len(delays) // 3, 1)
    steady = np.median(delays[-third:]) <= 1.5 * np.median(delays[:third])
    if share < 0.5 or (share < 0.9 and not steady):
        return None
    return _kept_pace(record, int(starts.sum()) / line.duration)


def _kept_pace(record: RunRecord, achieved: float) -> _Finding:
    busy = record.concurrency or 1
    limit = record.max_concurrency or min(max(2 ** math.ceil(math.log2(4 * busy)), 8), 4096)
    return _Finding(
        f"The server kept pace with --request-rate {record.request_rate:g} ({achieved:.3g} were "
        f"served a second), so {record.output_throughput or 0:,.2f} tok/s is the rate of the "
        "traffic, not the server's capacity. The latencies hold for this rate.",
        {"request_rate": record.request_rate, "achieved_rate": achieved},
        {"request_rate": None, "max_concurrency": limit, "num_prompts": _ample(record, limit)},
    )


def _concurrency_not_reached(record: RunRecord, run: Evidence | None = None) -> _Finding | None:
    limit, mean = record.max_concurrency, record.concurrency
    if not limit or not record.completed:
        return None
    requests = record.completed + (record.failed or 0)
    peak = record.peak_in_flight or min(requests, record.max_concurrent_requests or limit)
    if record.failed and not record.peak_in_flight:  # other clients count only the successes
        return None
    if peak >= limit and (mean is None or record.failed or mean >= 0.6 * limit):
        return None
    if _conversations(record) < limit:
        cause = f"there were only {_conversations(record)} prompts"
    elif record.request_rate:
        cause = f"--request-rate {record.request_rate:g} is too low to fill the slots"
    else:
        cause = "slots stood empty for much of the run"
    average = f", and {mean:.1f} on average" if mean else ""
    return _Finding(
        f"--max-concurrency is {limit}, but at most {min(peak, limit)} requests were in "
        f"flight{average}: {cause}.",
        {"max_concurrency": limit, "peak_in_flight": peak, "mean_in_flight": mean},
        {
            "request_rate": None,
            "num_prompts": max(_AMPLE_WAVES * limit, 2 * _conversations(record)),
        },
    )


def _server_queueing(record: RunRecord, run: Evidence) -> _Finding | None:
    line, capacity, queued = run.timeline, run.facts.capacity, run.activity.mean_queued
    peak = record.peak_in_flight or 0
    decoding = max(most_at_once(line.first, line.ended), 1) if line.paced.any() else peak
    waiting = float((line.ttft - line.ttft.min()).sum() / line.e2e.sum())
    # Some waiting is normal at the start of each wave, while the prompts are prefilled in turn.
    if capacity and capacity < peak:
        fits, cause = capacity, f"it runs at most {capacity}"
    elif decoding <= 0.75 * peak and waiting > 0.3:
        fits = decoding
        cause = (
            f"at most {decoding} got tokens at a time, and {waiting:.0%} of their time was waiting"
        )
    elif queued and queued >= max(1, 0.3 * (record.concurrency or 0)):
        fits = max(round((record.concurrency or 0) - queued), 1)
        cause = f"its queue held {queued:.1f} on average"
    else:
        return None
    return _Finding(
        f"Requests queued in the server: {peak} were in flight, but {cause}. TTFT includes that "
        "wait, and the batch was smaller than the concurrency.",
        {
            "peak_in_flight": peak,
            "max_running_requests": capacity,
            "peak_decoding": decoding,
            "mean_queued": queued,
        },
        {"max_concurrency": fits},
    )


def _client_bound(record: RunRecord, run: Evidence) -> _Finding | None:
    tolerable = max(0.01, 0.1 * float(np.median(run.timeline.ttft)))
    if run.busy_share < BUSY_SHARE and run.lag < tolerable:
        return None
    processes = record.client_processes or 1
    return _Finding(
        f"The load generator fell behind: its busiest process used {run.busy_share:.0%} of a core, "
        f"and replies waited about {run.lag * 1000:.0f} ms to be read. The server may be faster "
        "than it seems. Give the client more cores, or a machine of its own.",
        {"busy_share": run.busy_share, "lag_ms": run.lag * 1000, "processes": processes},
        {"processes": min(2 * processes, MAX_PROCESSES)},
    )


def _cold_start(record: RunRecord, run: Evidence) -> _Finding | None:
    """Fires if the first wave was much slower than later requests predict for its lengths."""
    line = run.timeline
    wave = line.first_wave
    if (~wave).sum() < 3 or not wave.any():
        return None
    sizes = np.column_stack([line.inputs, line.outputs]).astype(float)
    sizes -= sizes[~wave].mean(axis=0)
    usual = float(line.e2e[~wave].mean())
    slopes = np.linalg.lstsq(sizes[~wave], line.e2e[~wave] - usual)[0].clip(0)
    expected = max(usual + float((sizes[wave] @ slopes).mean()), float(line.e2e[~wave].min()))
    took = float(line.e2e[wave].mean())
    if took < 1.5 * expected or took - expected < max(0.05 * line.duration, 0.1):
        return None
    warmup = max(2 * (run.workload.warmup_requests or 0), min(2 * run.workload.streams, 4096), 8)
    return _Finding(
        f"The first requests took {took * 1000:,.0f} ms, where later ones of their length took "
        f"{expected * 1000:,.0f} ms: the server was still warming up.",
        {"first_ms": took * 1000, "later_ms": expected * 1000, "first_requests": int(wave.sum())},
        {"warmup_requests": warmup},
    )


def _too_short(record: RunRecord, run: Evidence | None = None) -> _Finding | None:
    if not record.completed or not record.duration:
        return None
    prompts, limit = _conversations(record), record.max_concurrency
    requests = record.completed + (record.failed or 0)
    if record.duration < _LEAST_SECONDS:
        cause = f"The run took only {record.duration:.2f} s"
    elif requests < _LEAST_REQUESTS:
        cause = f"The run had only {counted(requests, 'request')}"
    elif limit and not record.request_rate and requests < _LEAST_WAVES * limit:
        cause = f"{requests} requests do not fill {limit} slots twice"
    else:
        return None
    longer = min(math.ceil(prompts * _AMPLE_SECONDS / record.duration), 100_000)
    streams = limit or (None if record.request_rate else prompts)
    instead: dict[str, Any] = {
        "num_prompts": max(longer, _ample(record, streams or 0)),
        "max_concurrency": streams,
    }
    if run and (run.workload.seconds or run.workload.agentic):
        seconds = max(_AMPLE_WAVES * math.ceil(record.duration), _AMPLE_SECONDS)
        instead = {
            "duration": seconds,
            "num_turns" if run.workload.agentic else "num_prompts": None,
        }
    return _Finding(
        f"{cause}, so its start, its end and chance weigh heavily in every figure.",
        {"duration": record.duration, "requests": requests},
        instead,
    )


def _ended_early(record: RunRecord, run: Evidence) -> _Finding | None:
    asked = run.workload.duration
    if not asked or run.seconds >= 0.9 * asked or record.failed:
        return None
    more = math.ceil(1.25 * _conversations(record) * asked / run.seconds)
    limited = run.workload.agentic and run.workload.num_turns
    return _Finding(
        f"The conversations ran out after {run.seconds:.1f} s, before --duration {asked:g}.",
        {"seconds": run.seconds, "duration": asked},
        {"num_turns": None} if limited else {"num_prompts": more},
    )


def _cache_hits(record: RunRecord, run: Evidence) -> _Finding | None:
    line, cached, inputs = run.timeline, record.total_cached_tokens, record.total_input_tokens
    if not cached or not inputs:
        return None
    spans = {
        (each.conversation, each.turn): int(tokens)
        for each, tokens in zip(line.successes, line.inputs + line.outputs, strict=True)
    }
    history = sum(spans.get((conversation, turn - 1), 0) for conversation, turn in spans)
    # Allow two more tokens for each prompt, since random prompts can start with the same words.
    meant = run.shared_tokens + history + (run.overhead + 2) * len(spans)
    if record.ideal_cache_hit_rate is not None:
        meant = round(record.ideal_cache_hit_rate * inputs) + (run.overhead + 2) * len(spans)
    if cached - meant < 0.1 * inputs:
        return None
    return _Finding(
        f"{cached / inputs:.0%} of the prompt tokens came from the server's cache, where the "
        f"workload shares only {meant / inputs:.0%}. TTFT and input throughput look too good.",
        {"cached_tokens": cached, "input_tokens": inputs, "shared_tokens": meant},
        {"flush_cache": True},
    )


def _short_outputs(record: RunRecord, run: Evidence) -> _Finding | None:
    line = run.timeline
    asked, got = np.mean([each.max_tokens for each in line.successes]), line.outputs.mean()
    if got >= 0.9 * asked or record.token_count_source == "chunks":
        return None
    instead: dict[str, Any] = {"disable_ignore_eos": False}
    if run.workload.disable_ignore_eos:
        cause = "--disable-ignore-eos lets them stop early"
    else:
        cause = f"the server {'did not honour' if run.eos_ignored else 'refuses'} ignore_eos"
        lengths = ("random_output_len", "gsp_output_len", "sharegpt_output_len")
        instead = dict.fromkeys(lengths, int(line.outputs.min()))
    return _Finding(
        f"Replies averaged {got:.1f} tokens where {asked:.1f} were asked for: {cause}. This is "
        "a lighter workload than the one named.",
        {"mean_output_len": float(got), "mean_asked_len": float(asked)},
        instead,
    )


def _failed_requests(record: RunRecord) -> _Finding | None:
    if not record.failed:
        return None
    total = record.failed + (record.completed or 0)
    commonest = next((f" {n} gave: {message}" for message, n in record.failures.items()), "")
    limit = max((record.max_concurrency or record.peak_in_flight or 1) // 2, 1)
    return _Finding(
        f"{record.failed} of {total} requests failed ({record.failed / total:.1%}), and are in no "
        f"figure but the duration.{commonest}",
        {"failed": record.failed, "requests": total},
        {"max_concurrency": limit, "output_details": True},
    )


def _eager_fallback(record: RunRecord, run: Evidence) -> _Finding | None:
    facts, steps, eager = run.facts, run.activity.decode_steps, run.activity.eager_steps
    if facts.settings.get("device") == "cpu":
        return None
    largest = facts.max_graph_batch
    running = min(record.peak_in_flight or 0, facts.capacity or MAX_STREAMS)
    batch = math.ceil(running / facts.replicas)
    instead: dict[str, Any] = {}
    if facts.graphs_disabled:
        cause = "Its graphs are off; restart it without --disable-cuda-graph."
    elif largest and batch > largest:
        cause = (
            f"Its graphs end at a batch of {largest}; restart it with --cuda-graph-max-bs {batch}."
        )
        instead = {"max_concurrency": largest * facts.replicas}
    else:
        cause = ""
    if steps:
        if (eager or 0) < 0.1 * steps:
            return None
        seen = f"{eager} of the server's {steps} decode steps ran without a CUDA graph."
    elif cause:
        seen = f"The server decoded batches of up to {batch} without a CUDA graph."
    else:
        return None
    evidence = {
        "eager_steps": eager,
        "decode_steps": steps,
        "batch": batch,
        "cuda_graph_max_bs": largest,
    }
    return _Finding(
        f"{seen} {cause or 'See the `cuda graph` field in its log.'}", evidence, instead
    )


def _tokens_estimated(record: RunRecord, run: Evidence) -> _Finding | None:
    if record.token_count_source == "server":
        return None
    missing = sum(not each.output_tokens for each in run.timeline.successes)
    if record.token_count_source == "tokenizer":
        how, instead = "their text was tokenized again, which is only close", {}
    else:
        how = "each chunk was taken for one token, which may be far too few"
        instead = {"tokenizer": run.target.model or record.model or "NAME"}
    if BACKENDS[record.backend or "sglang"] != "generate" and run.facts.info is not None:
        instead = {"backend": "sglang"}
    message = f"{missing} replies came without a count of their tokens, so {how}."
    return _Finding(message, {"replies_without_usage": missing}, instead)


def _skipped(run: Evidence) -> _Finding | None:
    return _Finding("; ".join(run.skipped) + ".", {}, {}) if run.skipped else None


_CHECKS: dict[str, Callable[[RunRecord, Evidence], _Finding | None]] = {
    "rate-limited": _rate_limited,
    "concurrency-not-reached": _concurrency_not_reached,
    "server-queueing": _server_queueing,
    "client-bound": _client_bound,
    "cold-start": _cold_start,
    "too-short": _too_short,
    "ended-early": _ended_early,
    "cache-hits": _cache_hits,
    "short-outputs": _short_outputs,
    "eager-fallback": _eager_fallback,
    "tokens-estimated": _tokens_estimated,
}
# These checks assume a busy slot and requests of one size, so they do not apply to agents.
_WITHOUT_WAITS = ("rate-limited", "concurrency-not-reached", "server-queueing", "cold-start")


def _conversations(record: RunRecord) -> int:
    prompts = record.workload.get("num_prompts")
    return prompts if type(prompts) is int else (record.completed or 0) + (record.failed or 0)


def _ample(record: RunRecord, streams: int) -> int:
    return max(_conversations(record), _AMPLE_WAVES * streams, 16)


def _command(run: Evidence, changes: dict[str, Any]) -> str | None:
    """Returns the `redline bench` command of this run, with `changes` applied."""
    workload = replace(run.workload, num_prompts=run.workload.conversations)
    fields = {name: value for name, value in changes.items() if hasattr(workload, name)}
    options = {name: value for name, value in changes.items() if name not in fields}
    try:
        return bench_command(run.target, replace(workload, **fields), **options)
    except SettingError:  # the suggested run would exceed a limit
        return None


def _rounded(evidence: dict[str, Any]) -> dict[str, Any]:
    return {k: round(v, 4) if isinstance(v, float) else v for k, v in evidence.items()}
