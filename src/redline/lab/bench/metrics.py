"""Computes a run's throughput, latency and goodput from its timeline, under the record's keys."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from redline.lab.bench.timeline import Floats, Timeline

_FAILURE_KINDS = 10
_LEAST_STEADY_SHARE = 0.1  # a steady state must last this share of the run


def measure(timeline: Timeline, limits: Mapping[str, float], streamed: bool) -> dict[str, Any]:
    """Returns the fields of a `RunRecord`, leaving out those that could not be measured.

    `limits` are the latency limits of --goodput, in milliseconds.
    """
    errors = Counter(each.error for each in timeline.outcomes if each.error is not None)
    unsent = {each.error for each in timeline.outcomes if not each.was_sent}
    causes_first = sorted(errors.most_common(), key=lambda pair: pair[0] in unsent)
    figures = {
        "duration": timeline.duration,
        "failed": errors.total(),
        "failures": dict(causes_first[:_FAILURE_KINDS]),
        "peak_in_flight": timeline.peak_in_flight,
        **_totals(timeline),
        **_goodput(timeline, limits),
    }
    if timeline.successes:
        figures |= _spread("e2e_latency", timeline.e2e, 90, 99)
        figures |= _counts(timeline) | _concurrency(timeline)
        if streamed:
            figures |= _token_times(timeline) | _steady_state(timeline)
    return figures


def request_details(timeline: Timeline) -> dict[str, Any]:
    """Returns the lists of --output-details, in the workload's order.

    A failed request has no output, as in bench_serving.
    """
    outcomes = sorted(
        timeline.outcomes, key=lambda each: (each.conversation, each.subagent, each.turn)
    )
    row_of = {id(each): row for row, each in enumerate(timeline.successes)}
    rows, gaps = [row_of.get(id(each)) for each in outcomes], timeline.token_gaps()
    return {
        "input_lens": [each.prompt_tokens or each.prompt_estimate for each in outcomes],
        "output_lens": [0 if row is None else int(timeline.outputs[row]) for row in rows],
        "ttfts": [0.0 if row is None else float(timeline.ttft[row]) for row in rows],
        "itls": [[] if row is None else gaps[row].round(7).tolist() for row in rows],
        "generated_texts": [each.text for each in outcomes],
        "errors": [each.error or "" for each in outcomes],
    }


def within_limits(timeline: Timeline, limits: Mapping[str, float]) -> NDArray[np.bool_]:
    """Returns a mask of the successful requests that met every limit."""
    latencies = {"ttft": timeline.ttft, "tpot": timeline.tpot, "e2el": timeline.e2e}
    return np.all([latencies[name] * 1000 <= limit for name, limit in limits.items()], axis=0)


def _totals(timeline: Timeline) -> dict[str, Any]:
    completed, duration = len(timeline.successes), timeline.duration
    inputs, outputs = int(timeline.inputs.sum()), int(timeline.outputs.sum())
    return {
        "completed": completed,
        "total_input_tokens": inputs,
        "total_input_text_tokens": inputs,
        "total_input_vision_tokens": 0,
        "total_output_tokens": outputs,
        "request_throughput": completed / duration,
        "input_throughput": inputs / duration,
        "output_throughput": outputs / duration,
        "total_throughput": (inputs + outputs) / duration,
    }


def _counts(timeline: Timeline) -> dict[str, Any]:
    cached = [each.cached_tokens for each in timeline.successes if each.cached_tokens is not None]
    retokenized = timeline.retokenized and sum(timeline.retokenized)
    counted = all(each.output_tokens for each in timeline.successes)
    return {
        "total_cached_tokens": sum(cached) if cached else None,
        "total_output_tokens_retokenized": retokenized,
        "token_count_source": "server" if counted else "tokenizer" if retokenized else "chunks",
    }


def _concurrency(timeline: Timeline) -> dict[str, Any]:
    """The peak follows bench_serving: it counts all requests in flight during any one second."""
    seconds = np.floor(timeline.ended.max() - timeline.sent[0]).astype(int) + 2
    starts, ends = (
        (times - timeline.sent[0]).astype(int) for times in (timeline.sent, timeline.ended)
    )
    touching = np.bincount(starts, minlength=seconds) - np.bincount(ends + 1, minlength=seconds)
    in_flight = float(timeline.e2e.sum())
    return {
        "concurrency": in_flight / timeline.duration,
        "max_concurrent_requests": int(np.cumsum(touching).max()),
        # This is a ratio of sums, since a few very short requests would dominate a mean of rates.
        "per_user_throughput": int(timeline.outputs.sum()) / max(in_flight, 1e-9),
    }


def _token_times(timeline: Timeline) -> dict[str, Any]:
    edges = np.arange(1, math.ceil(timeline.duration) + 1, dtype=float)
    each_second = np.diff(timeline.tokens_by(edges), prepend=0).round(2)
    figures = _spread("ttft", timeline.ttft, 90, 99) | {
        "max_output_tokens_per_s": float(each_second.max()),
        "output_timeline": each_second.tolist(),
    }
    if timeline.paced.any():
        gaps = np.concatenate(timeline.token_gaps())
        figures |= _spread("tpot", timeline.tpot[timeline.paced], 90, 99)
        figures |= _spread("itl", gaps, 95, 99)
        figures["max_itl_ms"] = float(gaps.max()) * 1000
        figures["per_user_decode_throughput"] = 1 / float(gaps.mean())
        speeds = 1 / np.maximum(timeline.tpot[timeline.paced], 1e-9)
        for kind, rank in ("median", 50), ("p10", 10), ("p1", 1):
            figures[f"{kind}_per_user_decode_throughput"] = float(np.percentile(speeds, rank))
    return figures


def _steady_state(timeline: Timeline) -> dict[str, Any]:
    """Measures throughput between the ramp-up and the final drain.

    The ramp-up ends once the whole first wave of requests is decoding and, if more requests follow,
    one has ended. Requests of equal length move in waves, so the window then holds whole waves.
    """
    wave = timeline.first_wave
    start = timeline.first[wave].max(initial=0)
    if not wave.all():
        start = max(start, timeline.ended.min())
    end = _drain_start(timeline)
    if end - start < _LEAST_STEADY_SHARE * timeline.duration:
        return {}
    before, until = timeline.tokens_by(np.array([start, end]))
    return {
        "steady_output_throughput": float((until - before) / (end - start)),
        "steady_duration": float(end - start),
    }


def _drain_start(timeline: Timeline) -> float:
    """Returns when a slot first stays empty, because no conversation is left to fill it."""
    outcomes = timeline.outcomes
    ends = np.sort(list({each.conversation: each.ended for each in outcomes}.values()))
    starts = np.array(list({each.conversation: each.sent for each in reversed(outcomes)}.values()))
    slots = max(int((starts < ends[0]).sum()), 1)
    after_last = ends[ends > starts.max()].min(initial=ends[-1])
    return float(min(ends[-slots], after_last)) - outcomes[0].sent


def _goodput(timeline: Timeline, limits: Mapping[str, float]) -> dict[str, Any]:
    if not limits:
        return {}
    good = within_limits(timeline, limits)
    return {
        "request_goodput": int(good.sum()) / timeline.duration,
        "output_goodput": int(timeline.outputs[good].sum()) / timeline.duration,
        "goodput_share": int(good.sum()) / len(timeline.outcomes),
    }


def _spread(name: str, seconds: Floats, *percentiles: int) -> dict[str, Any]:
    """Returns a latency's mean, median, standard deviation and percentiles, in milliseconds."""
    median, *tails = np.percentile(seconds, [50, *percentiles])
    values = {"mean": seconds.mean(), "median": median, "std": seconds.std()}
    values |= {f"p{rank}": tail for rank, tail in zip(percentiles, tails, strict=True)}
    return {f"{kind}_{name}_ms": float(value) * 1000 for kind, value in values.items()}
