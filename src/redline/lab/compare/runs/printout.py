"""Reads the result tables that bench_serving prints, from anywhere in a terminal's saved output."""

import ast
import math
import re
from typing import Any

from redline.lab.bench.run_text import TOTALS
from redline.lab.logs.prefixes import COLOUR
from redline.lab.other_clients import SHAPING

HEADING = re.compile(r"=+\s+Serving\s+Benchmark\s+Result\s+=+", re.IGNORECASE)
EXCERPT = re.compile(r"Output token throughput \(tok/s\)", re.IGNORECASE)  # as left by grep

_END = re.compile(r"={20}\W*$")
_MARK = re.compile(r"\W*(?:max.)?concurrency[ =:]+([1-9]\d{0,8})\W*")  # a script's own heading
_MAX_LINE = 4096
_LOADS = "request_rate", "max_concurrency"
_TOTALS = {label.lower(): key for label, key in TOTALS.items()} | {
    "backend": "backend",
    "traffic request rate": "request_rate",
    "request rate configured (rps)": "request_rate",
    "max request concurrency": "max_concurrency",
    "max reqeuest concurrency": "max_concurrency",  # as SGLang 0.4 spelled it
    "maximum request concurrency": "max_concurrency",
}
_KEYS = _TOTALS | {
    f"{statistic} {name} (ms)": f"{statistic}_{name.replace(' ', '_')}_ms"
    for statistic in ("mean", "median", "p90", "p95", "p99", "max")
    for name in ("e2e latency", "e2el", "ttft", "tpot", "itl")
}
_LABELS = "|".join(map(re.escape, _KEYS))
# A label may follow a timestamp or a quote mark. It may not be the end of a longer label.
_ROW = re.compile(rf"(?:^|[^a-z ]|\dz) ?({_LABELS}) ?: ?(.*)$")
_ARGUMENT = re.compile(
    r"\b(dataset_name|random_input_len|random_output_len|random_range_ratio|sharegpt_output_len"
    rf"|tag|model|{'|'.join((*_LOADS, *SHAPING))})="
    r"('[\w ./+-]*'|(?:0|[1-9][0-9]{0,11})(?:\.[0-9]+)?)(?=[,)])"
)


def read_printouts(text: str) -> tuple[list[tuple[int, dict[str, Any]]], list[str]]:
    """Returns each table's line number and figures, and a message for each table left out.

    The figures are under the keys of bench_serving's JSON.
    """
    runs: list[tuple[int, dict[str, Any]]] = []
    problems = []
    arguments: dict[str, Any] = {}
    table: dict[str, Any] | None = None
    start, is_excerpt = 0, not HEADING.search(text)
    lines = re.split(r"\r?\n" if "\n" in text else "\r", text.rstrip())
    for number, raw in enumerate(lines, 1):
        line = " ".join(COLOUR.sub("", raw[-_MAX_LINE:]).split())
        mark, row = _MARK.fullmatch(line.lower()), _ROW.search(line.lower())
        key = row and _KEYS[row[1]]
        if HEADING.search(line):
            if table is not None:
                problems.append(f"line {start} begins a table that is cut short")
            table, arguments, start = arguments, {}, number
        elif "Namespace(" in line:  # the client prints its arguments before it runs
            found = _ARGUMENT.findall(COLOUR.sub("", raw[: 4 * _MAX_LINE]))
            arguments = {name: ast.literal_eval(value) for name, value in found}
        elif mark and (table is None or is_excerpt):
            table, arguments = None, {"max_concurrency": int(mark[1])}
        elif table is not None and not is_excerpt and _END.search(line):
            runs.append((start, _with_failures(table)))
            table = None
        elif row and key and (is_excerpt or number < len(lines)):
            if is_excerpt and (table is None or key in table):  # a label repeats in the next result
                table, arguments = arguments, {}
                runs.append((number, table))
            try:
                if table is not None or key in _LOADS:  # vLLM prints its load before the table
                    (arguments if table is None else table)[key] = _value(key, row[2])
            except ValueError:
                if table is not None:
                    problems.append(f"line {number} has {row[2][:40]!r} for {row[1]}, not a number")
                    table.clear()
                table = None
    if table is not None and not is_excerpt:
        problems.append(f"line {start} begins a table that is cut short")
    for number, (_, table) in enumerate(runs, 1):
        if not table.keys() & {"completed", *_LOADS}:
            table["other_workload"] = {"load": f"load not stated, result {number}"}
    return [
        run for run in runs if run[1].keys() & {"completed", "output_throughput"} or not is_excerpt
    ], problems


def _value(key: str, text: str) -> str | float | None:
    if key == "backend":
        return text
    if text in ("not set", "none", "n/a", "nan"):
        return None
    number = float(text)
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
