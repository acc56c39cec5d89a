"""Formats runs for a terminal. A single run has bench_serving's labels, which scripts grep for."""

import math
import textwrap
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from redline.lab.bench.knee import GOOD_SHARE, find_knee
from redline.lab.io.redaction import printable
from redline.lab.io.tables import Table, table_lines
from redline.lab.records import RunRecord, RunWarning

_WIDTH = 50
TOTALS = {
    "Successful requests": "completed",
    "Failed requests": "failed",
    "Benchmark duration (s)": "duration",
    "Total input tokens": "total_input_tokens",
    "Total input text tokens": "total_input_text_tokens",
    "Total generated tokens": "total_output_tokens",
    "Total generated tokens (retokenized)": "total_output_tokens_retokenized",
    "Request throughput (req/s)": "request_throughput",
    "Input token throughput (tok/s)": "input_throughput",
    "Output token throughput (tok/s)": "output_throughput",
    "Peak output token throughput (tok/s)": "max_output_tokens_per_s",
    "Peak concurrent requests": "max_concurrent_requests",
    "Total token throughput (tok/s)": "total_throughput",
    "Concurrency": "concurrency",
    "Accept length": "accept_length",
}
_SECTIONS = {"": TOTALS} | {
    title: {f"{kind} {label} (ms)": f"{kind.lower()}_{name}_ms" for kind in kinds.split()}
    for title, label, name, kinds in (
        ("End-to-End Latency", "E2E Latency", "e2e_latency", "Mean Median P90 P99"),
        ("Time to First Token", "TTFT", "ttft", "Mean Median P99"),
        ("Time per Output Token (excl. 1st token)", "TPOT", "tpot", "Mean Median P99"),
        ("Inter-Token Latency", "ITL", "itl", "Mean Median P95 P99 Max"),
    )
}
_COLUMNS = {
    "limit": "max_concurrency",
    "rate": "request_rate",
    "tok/s": "output_throughput",
    "steady": "steady_output_throughput",
    "per user": "per_user_throughput",
    "goodput": "output_goodput",
    "TTFT ms": "median_ttft_ms",
    "P99": "p99_ttft_ms",
    "TPOT ms": "median_tpot_ms",
    "watts": "gpu_power_w",
}
_AGENT_COLUMNS = {
    "agents": "agents",
    "in limits": "agents_within_limits",
    "rate": "request_rate",
    "turns/s": "turn_throughput",
    "hits": "cache_hit_rate",
    "ideal": "ideal_cache_hit_rate",
    "TTFT ms": "median_ttft_ms",
    "P90": "p90_ttft_ms",
    "per user": "median_per_user_decode_throughput",
    "P10": "p10_per_user_decode_throughput",
}
_PLOT_ROWS = 30


def describe_run(record: RunRecord) -> str:
    lines = [" Serving Benchmark Result ".center(_WIDTH, "=")]
    lines += _rows(
        {
            "Backend": record.backend,
            "Traffic request rate": str(record.request_rate or "inf"),
            "Max request concurrency": record.max_concurrency or "not set",
        }
    )
    sections = {
        title: {label: getattr(record, name) for label, name in names.items()}
        for title, names in _SECTIONS.items()
    }
    for title, values in (sections | _further(record)).items():
        if rows := _rows(values):
            lines += [title.center(_WIDTH, "-"), *rows] if title else rows
    return "\n".join([*lines, "=" * _WIDTH, *map(describe_warning, record.warnings)])


def describe_warning(warning: RunWarning) -> str:
    text = printable(f"Warning [{warning.code}]: {warning.message}")
    text = textwrap.fill(text, 100, subsequent_indent="  ", break_on_hyphens=False)
    return text + (f"\n  Run: {printable(warning.command)}" if warning.command else "")


def describe_sweep(records: Sequence[RunRecord]) -> str:
    columns = {
        title: [_cell(name, getattr(record, name)) for record in records]
        for title, name in (_AGENT_COLUMNS if records[0].agents else _COLUMNS).items()
        if any(getattr(record, name) is not None for record in records)
    }
    codes = [", ".join(each.code for each in record.warnings) for record in records]
    rows = list(map(list, zip(*columns.values(), codes, strict=True)))
    table = Table([*columns, "warnings" * any(codes)], rows, frozenset(range(len(columns))))
    verdict = "No knee was found: that needs two numbers of users, and a good run without failures."
    if knee := find_knee(records):
        verdict = knee.summary
    elif all(
        each.goodput_share is not None and each.goodput_share < GOOD_SHARE for each in records
    ):
        verdict = f"No run kept {GOOD_SHARE:.0%} of its requests within the latency limits."
    return "\n".join([verdict, "", *table_lines(table)])


def plot_throughput(record: RunRecord) -> str:
    """Draws output tokens a second over time, as rows of text."""
    step = max(math.ceil(len(record.output_timeline) / _PLOT_ROWS), 1)
    starts = range(0, len(record.output_timeline), step)
    rates = [fmean(record.output_timeline[start : start + step]) for start in starts]
    most = max(rates, default=0) or 1
    return "\n".join(
        f"{start:>5} s {rate:>10,.0f} tok/s {'#' * round(_WIDTH * rate / most)}"
        for start, rate in zip(starts, rates, strict=True)
    )


def _further(record: RunRecord) -> dict[str, dict[str, Any]]:
    """Returns the sections that bench_serving's printout lacks."""

    def each(total: int | None) -> float | None:
        return total / record.completed if total is not None and record.completed else None

    def scaled(value: float | None, factor: float) -> float | None:
        return None if value is None else value * factor

    return {
        "Load": {
            "Mean prompt length": each(record.total_input_tokens),
            "Mean reply length": each(record.total_output_tokens),
            "Cached prompt tokens": record.total_cached_tokens,
            "Most requests in flight": record.peak_in_flight,
            "Steady-state output (tok/s)": record.steady_output_throughput,
            "Per user, with waiting (tok/s)": record.per_user_throughput,
            "Per user, while decoding (tok/s)": record.per_user_decode_throughput,
        },
        "Agents": {
            "Agents": record.agents,
            "Agents within the limits": record.agents_within_limits,
            "Turns a second": record.turn_throughput,
            "Cache hit rate (%)": scaled(record.cache_hit_rate, 100),
            "Ideal cache hit rate (%)": scaled(record.ideal_cache_hit_rate, 100),
            "P90 TTFT (ms)": record.p90_ttft_ms,
            "Median decode speed per user (tok/s)": record.median_per_user_decode_throughput,
            "P10 decode speed per user (tok/s)": record.p10_per_user_decode_throughput,
            "P1 decode speed per user (tok/s)": record.p1_per_user_decode_throughput,
        }
        if record.agents
        else {},
        "Goodput": {
            "Request goodput (req/s)": record.request_goodput,
            "Output goodput (tok/s)": record.output_goodput,
            "Requests within the limits (%)": scaled(record.goodput_share, 100),
        },
        "GPU": {
            "Mean power (W)": record.gpu_power_w,
            "Peak memory (GiB)": scaled(record.gpu_memory_bytes, 2**-30),
            "Output tokens per joule": record.output_tokens_per_joule,
            "Floor of a token's time (ms)": record.floor_tpot_ms,
            "Share of the floor (%)": scaled(record.floor_share, 100),
        },
    }


def _rows(values: dict[str, Any]) -> list[str]:
    return [
        f"{label + ':':<40} " + (f"{value:.2f}" if isinstance(value, float) else printable(value))
        for label, value in values.items()
        if value is not None
    ]


def _cell(name: str, value: float | None) -> str:
    if value is None:
        return "-"
    if name.endswith("hit_rate"):
        return f"{value:.1%}"
    return f"{value:,.0f}" if isinstance(value, int) or value >= 1000 else f"{value:.4g}"
