"""Reads the result tables that bench_serving prints, from anywhere in a terminal's saved output."""

import ast
import math
import re
from typing import Any

HEADING = re.compile(r"=+\s+Serving\s+Benchmark\s+Result\s+=+", re.IGNORECASE)

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_END = re.compile(r"={20}\W*$")
_MAX_LINE = 4096
_TOTALS = {
    "backend": "backend",
    "traffic request rate": "request_rate",
    "request rate configured (rps)": "request_rate",
    "max request concurrency": "max_concurrency",
    "max reqeuest concurrency": "max_concurrency",  # as SGLang 0.4 spelled it
    "maximum request concurrency": "max_concurrency",
    "successful requests": "completed",
    "failed requests": "failed",
    "benchmark duration (s)": "duration",
    "total input tokens": "total_input_tokens",
    "total input text tokens": "total_input_text_tokens",
    "total generated tokens": "total_output_tokens",
    "total generated tokens (retokenized)": "total_output_tokens_retokenized",
    "request throughput (req/s)": "request_throughput",
    "input token throughput (tok/s)": "input_throughput",
    "output token throughput (tok/s)": "output_throughput",
    "peak output token throughput (tok/s)": "max_output_tokens_per_s",
    "peak concurrent requests": "max_concurrent_requests",
    "total token throughput (tok/s)": "total_throughput",
    "concurrency": "concurrency",
    "accept length": "accept_length",
}
_KEYS = _TOTALS | {
    f"{statistic} {name} (ms)": f"{statistic}_{name.replace(' ', '_')}_ms"
    for statistic in ("mean", "median", "p90", "p95", "p99", "max")
    for name in ("e2e latency", "ttft", "tpot", "itl")
}
_LABELS = "|".join(map(re.escape, _KEYS))
# A label may follow a timestamp or a quote mark. It may not be the end of a longer label.
_ROW = re.compile(rf"(?:^|[^a-z ]|\dz) ?({_LABELS}) ?: ?(.*)$")
_ARGUMENT = re.compile(
    r"\b(dataset_name|random_input_len|random_output_len|random_range_ratio|sharegpt_output_len"
    r"|num_prompts|tag)=('[\w .+-]*'|(?:0|[1-9][0-9]{0,11})(?:\.[0-9]+)?)(?=[,)])"
)


class _BadValue(Exception):
    pass


def read_printouts(text: str) -> tuple[list[tuple[int, dict[str, Any]]], list[str]]:
    """Returns each table's line number and figures, and a message for each table left out.

    The figures are under the keys of bench_serving's JSON.
    """
    runs = []
    problems = []
    arguments: dict[str, Any] = {}
    table: dict[str, Any] | None = None
    start = 0
    lines = re.split(r"\r?\n" if "\n" in text else "\r", text.rstrip())
    for number, raw in enumerate(lines, 1):
        line = " ".join(_COLOUR.sub("", raw[-_MAX_LINE:]).split())
        if HEADING.search(line):
            if table is not None:
                problems.append(f"line {start} begins a table that is cut short")
            table, arguments, start = arguments, {}, number
        elif "Namespace(" in line:  # the client prints its arguments before it runs
            arguments = {name: ast.literal_eval(value) for name, value in _ARGUMENT.findall(line)}
        elif table is None:
            continue
        elif _END.search(line):
            runs.append((start, _with_failures(table)))
            table = None
        elif number < len(lines) and (row := _ROW.search(line.lower())):
            try:
                table[_KEYS[row[1]]] = _value(_KEYS[row[1]], row[2])
            except _BadValue:
                problems.append(f"line {number} has {row[2][:40]!r} for {row[1]}, not a number")
                table = None
    if table is not None:
        problems.append(f"line {start} begins a table that is cut short")
    return runs, problems


def _value(key: str, text: str) -> str | float | None:
    if key == "backend":
        return text
    if text in ("not set", "none", "n/a", "nan"):
        return None
    try:
        number = float(text)
    except ValueError:
        raise _BadValue from None
    return int(number) if math.isfinite(number) and text.isdigit() else number


def _with_failures(table: dict[str, Any]) -> dict[str, Any]:
    """Derives the failures from --num-prompts, for the datasets that obey that flag.

    bench_serving prints only the number of successes.
    """
    sent, completed = table.get("num_prompts"), table.get("completed")
    obeyed = table.get("dataset_name") in ("random", "random-ids", "sharegpt")
    if obeyed and isinstance(sent, int) and isinstance(completed, int):
        table.setdefault("failed", max(sent - completed, 0))
    return table
