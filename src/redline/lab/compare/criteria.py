"""The metrics that a comparison can judge, and the margin and confidence of its verdicts."""

import difflib
from typing import NamedTuple

import msgspec

from redline.spec.errors import SettingError

MAX_SIDES = 16


class Metric(NamedTuple):
    title: str
    unit: str
    higher_is_better: bool = True
    follows_arrivals: bool = False  # set by the request rate while the server keeps up


_LATENCIES = {
    "ttft": ("TTFT", "mean median p90 p99"),
    "tpot": ("TPOT", "mean median p90 p99"),
    "itl": ("ITL", "mean median p95 p99 max"),
    "e2e_latency": ("E2E latency", "mean median p90 p99"),
}
METRICS = {
    "output_throughput": Metric("Output throughput", "tok/s", follows_arrivals=True),
    "steady_output_throughput": Metric("Steady throughput", "tok/s", follows_arrivals=True),
    "input_throughput": Metric("Input throughput", "tok/s", follows_arrivals=True),
    "total_throughput": Metric("Total throughput", "tok/s", follows_arrivals=True),
    "request_throughput": Metric("Request throughput", "req/s", follows_arrivals=True),
    "turn_throughput": Metric("Turn throughput", "turns/s", follows_arrivals=True),
    "cache_hit_rate": Metric("Cache hit rate", "of 1"),
    "output_goodput": Metric("Output goodput", "tok/s"),
    "request_goodput": Metric("Request goodput", "req/s"),
    "per_user_throughput": Metric("Speed per user", "tok/s"),
    "per_user_decode_throughput": Metric("Decode speed per user", "tok/s"),
    "median_per_user_decode_throughput": Metric("Median decode speed", "tok/s"),
    "p10_per_user_decode_throughput": Metric("P10 decode speed", "tok/s"),
    "output_tokens_per_joule": Metric("Energy efficiency", "tok/J"),
} | {
    f"{statistic}_{name}_ms": Metric(f"{statistic.capitalize()} {title}", "ms", False)
    for name, (title, statistics) in _LATENCIES.items()
    for statistic in statistics.split()
}
DEFAULT_METRICS = (
    "output_throughput",
    "mean_ttft_ms",
    "p99_ttft_ms",
    "mean_tpot_ms",
    "median_itl_ms",
    "p99_itl_ms",
    "mean_e2e_latency_ms",
)
AGENT_METRICS = (
    "turn_throughput",
    "median_ttft_ms",
    "p90_ttft_ms",
    "median_per_user_decode_throughput",
    "p10_per_user_decode_throughput",
    "cache_hit_rate",
)


class Criteria(msgspec.Struct, frozen=True, kw_only=True):
    """The terms of one comparison. They are stored with its runs, so the fields are stored keys."""

    metrics: tuple[str, ...] = ()  # the first decides when to stop; empty means the defaults
    margin: float = 0.02
    confidence: float = 0.95  # the chance that all intervals hold at once
    # How many times the results are checked in order to stop early. Each check can give a false
    # verdict, so they share the risk.
    looks: int = 1

    def __post_init__(self) -> None:
        for name in self.metrics:
            if name not in METRICS:
                nearest = difflib.get_close_matches(name, METRICS, n=1)
                hint = f"did you mean {nearest[0]}?" if nearest else f"use {', '.join(METRICS)}"
                raise SettingError(f"--metric {name!r} is unknown; {hint}")
        if not 0 <= self.margin <= 0.5:
            raise SettingError(f"--margin must be from 0% to 50%, not {self.margin * 100:g}%")
        if not 0.5 <= self.confidence <= 0.9999:
            raise SettingError(
                f"--confidence must be from 50% to 99.99%, not {self.confidence * 100:g}%"
            )
        if not 1 <= self.looks <= 100:
            raise SettingError(f"a comparison has 1 to 100 looks, not {self.looks}")
