"""Summarizes a parsed log, as a JSON document and as sections for a terminal or a report."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from redline.lab.diagnosis.findings import crash_of, find_in_log, over_ranks
from redline.lab.explain.explanation import ENGINES, finding_lines
from redline.lab.io.tables import Section, Table, counted, figure
from redline.lab.logs.reader import LogReader
from redline.lab.logs.start import Start
from redline.lab.logs.traffic import TIERS, Traffic, median

_FORMAT_VERSION = 1
_SHOWN_SPANS = 16
_SHOWN_STARTS = 10


class LogSummary(NamedTuple):
    document: dict[str, Any]
    sections: list[Section]

    @property
    def name(self) -> str:
        return self.document["source"]


def summarize(log: LogReader, name: str | None = None) -> LogSummary:
    """Batch sizes and limits are those of one DP rank. Queues and rates are totals."""
    traffic, last, findings = log.traffic, log.start, find_in_log(log)
    buckets = sum((start.bucket_lines() for start in log.starts), Counter[int]())
    prompts = traffic.prompt_tokens + traffic.cached_tokens
    failures = sum(not start.crash and bool(crash_of(start)) for start in log.starts)
    document: dict[str, Any] = {
        "format_version": _FORMAT_VERSION,
        "source": name or log.name,
        "engine": last.engine,
        "version": last.version,
        "model": last.model,
        "lines": log.lines,
        "restarts": last.number - 1,
        "crashes": log.crashes + failures,
        "starts": [_start(log, start) for start in log.starts],
        "dp_ranks": max(start.dp_ranks for start in log.starts),
        "peak_running": traffic.peak_running,
        "usual_running": median(traffic.batches.items()),
        "decode_lines": traffic.decode_lines,
        "eager_lines": traffic.eager_lines,
        "graphed_lines": traffic.graphed_lines,
        "prefill_lines": traffic.prefill_lines,
        "eager_prefill_lines": traffic.eager_prefill_lines,
        "graph_buckets": [
            {"size": size, "lines": buckets[size]} for size in sorted({*last.buckets, *buckets})
        ],
        "queued_lines": traffic.queued_lines,
        "queued_prefill_lines": traffic.queued_prefill_lines,
        "peak_queue": traffic.peak_queue,
        "peak_usage": traffic.peak_usage,
        "peak_state_usage": traffic.peak_state_usage or None,
        "cache_hit_rate": (
            traffic.cached_tokens / prompts if prompts else last.facts.get("cache_hit_rate")
        ),
        "cache_tiers": _tiers(traffic),
        "recomputed_tokens": traffic.tier_totals.get("recomputed"),
        "retractions": traffic.retractions,
        "retracted_requests": traffic.retracted_requests,
        "accept_length": traffic.accept_length,
        "accept_rate": traffic.accept_rate,
        "usual_tokens_per_s": median(traffic.rates.items()),
        "peak_tokens_per_s": traffic.peak_tokens_per_s or None,
        "usual_input_tokens_per_s": median(traffic.input_rates.items()),
        "timeline": _timeline(log, log.timeline.rows()),
        "findings": [finding._asdict() for finding in findings],
    }
    server = " ".join(filter(None, (ENGINES.get(last.engine or ""), last.version)))
    about = [server, last.model, counted(log.lines, "line"), counted(last.number - 1, "restart")]
    none = "None." if traffic.decode_lines else "None, but the log has no decode line to judge."
    over_time = "Over time" + ", for all ranks together" * (document["dp_ranks"] > 1)
    sections = [
        Section(document["source"], ["; ".join(filter(None, about)), _starts_table(document)]),
        Section("Findings", list(finding_lines(findings)) or [none]),
        Section("Traffic", [Table(["", ""], list(map(list, _traffic_rows(document))))]),
        Section(over_time, _timeline_table(_timeline(log, log.timeline.rows(_SHOWN_SPANS)))),
    ]
    return LogSummary(document, sections)


def _start(log: LogReader, start: Start) -> dict[str, Any]:
    crash, ready = crash_of(start), start.ready and start.ready.time
    return {
        "number": start.number,
        "line": start.line,
        "began": log.clock.text(start.began),
        "seconds_to_ready": None if ready is None or start.began is None else ready - start.began,
        "model": start.model,
        "max_total_tokens": start.number_of("max_total_num_tokens"),
        "max_running_requests": start.running_limit,
        "dp_ranks": start.dp_ranks,
        "ready": not start.never_ready and (start.has_served or None),
        "decode_lines": start.traffic.decode_lines,
        "ending": "crashed" if crash else "stopped" if start.stopped else None,
        "crash": crash and crash[1],
    }


def _tiers(traffic: Traffic) -> dict[str, dict[str, int | None]] | None:
    if not (totals := traffic.tier_totals):
        return None
    peaks = None, traffic.peak_host_tokens, traffic.peak_disk_tokens
    return {
        tier: {
            "hit_tokens": totals[f"{tier}-hit"],
            "evicted_tokens": totals[f"{tier}-evicted"],
            "peak_tokens": peak,
        }
        for tier, peak in zip(TIERS, peaks, strict=True)
    }


def _timeline(log: LogReader, rows: list[dict[str, float]]) -> list[dict[str, Any]]:
    return [
        {**row, "time": log.clock.text(int(row["time"])), "offset": row["time"] - rows[0]["time"]}
        for row in rows
    ]


def _starts_table(document: dict[str, Any]) -> Table:
    limits = "max_total_tokens", "max_running_requests"
    rows = [
        [
            str(start["number"]),
            f"{start['line']:,}",
            start["began"] or "-",
            "-" if start["seconds_to_ready"] is None else f"{start['seconds_to_ready']:,}",
            *(over_ranks(start[name], start["dp_ranks"]) for name in limits),
            start["ending"] or "none logged",
        ]
        for start in document["starts"][-_SHOWN_STARTS:]
    ]
    header = ["Start", "Line", "Began", "Seconds to ready", "Tokens", "Most running", "End"]
    return Table(header, rows, frozenset({0, 1, 3, 4, 5}))


def _traffic_rows(log: dict[str, Any]) -> Iterator[tuple[str, str]]:
    lines = log["decode_lines"]
    if log["engine"] == "vllm":
        yield "Lines", f"{lines:,} of status"
    else:
        yield "Lines", f"{lines:,} decode, {log['prefill_lines']:,} prefill"
    each, total = (" on one rank", " in all") if log["dp_ranks"] > 1 else ("", "")
    if rate := log["usual_input_tokens_per_s"]:
        yield "Input tok/s", f"usually {figure(rate)}{total}"
    if lines or log["prefill_lines"]:
        waited = counted(log["queued_lines" if lines else "queued_prefill_lines"], "line")
        yield "Queue", f"in {waited}, at most {log['peak_queue']:,}{total}"
    if not lines:
        yield from _tier_rows(log)
        return
    yield "Batch", f"usually {log['usual_running'] or 0:,}, at most {log['peak_running']:,}{each}"
    if log["peak_tokens_per_s"]:
        usual, peak = figure(log["usual_tokens_per_s"]), figure(log["peak_tokens_per_s"])
        yield "Output tok/s", f"usually {usual}, at most {peak}{total}"
    if told := log["eager_lines"] + log["graphed_lines"]:
        prefill = f"{log['eager_prefill_lines']:,} of {log['prefill_lines']:,} prefill"
        yield "Eager", f"{log['eager_lines']:,} of {told:,} decode lines, {prefill}"
    else:
        yield "Eager", "the lines do not say"
    if buckets := log["graph_buckets"]:
        ran = [
            f"{one['size']} ({counted(one['lines'], 'line')})" for one in buckets if one["lines"]
        ]
        unused = len(buckets) - len(ran)
        yield "Graph buckets", f"{', '.join(ran) or 'none'}; {unused} of {len(buckets)} not seen"
    cache = f"at most {log['peak_usage']:.0%} full{each}"
    if log["peak_state_usage"]:
        cache += f", state slots {log['peak_state_usage']:.0%}"
    if log["cache_hit_rate"] is not None:
        cache += f"; {log['cache_hit_rate']:.0%} of prompt tokens were hits"
    yield "Cache", cache
    yield from _tier_rows(log)
    yield (
        "Retractions",
        f"{log['retractions']:,}, of {counted(log['retracted_requests'], 'request')}",
    )
    if log["accept_length"]:
        rate = "" if log["accept_rate"] is None else f", {log['accept_rate']:.0%} of drafts"
        yield "Acceptance", f"{log['accept_length']:.2f} tokens a step{rate}"


def _tier_rows(log: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if not (tiers := log["cache_tiers"]):
        return
    hits = sum(tier["hit_tokens"] for tier in tiers.values())
    for name, tier in tiers.items():
        if name == "device" or any(tier.values()):
            share = f" ({tier['hit_tokens'] / hits:.0%} of all hits)" if hits else ""
            held = f", at most {tier['peak_tokens']:,} held" if tier["peak_tokens"] else ""
            hit, evicted = counted(tier["hit_tokens"], "token"), f"{tier['evicted_tokens']:,}"
            yield f"{name.capitalize()} tier", f"{hit} hit{share}, {evicted} evicted{held}"
    yield "Recomputed", counted(log["recomputed_tokens"], "token")


def _timeline_table(spans: list[dict[str, Any]]) -> list[Table]:
    if not spans:
        return []
    rows = [
        [
            span["time"] or "-",
            figure(span["tokens_per_s"]),
            f"{span['running']:,.1f}",
            f"{span['peak_queue']:,}",
            f"{span['peak_usage']:.0%}",
        ]
        for span in spans
    ]
    header = [f"{spans[0]['seconds']:,} s from", "Output tok/s", "Running", "Queue", "Cache"]
    return [Table(header, rows, frozenset({1, 2, 3, 4}))]
