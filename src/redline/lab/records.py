"""The record of one benchmark run, and the JSON Lines file that records are appended to.

A record is one flat object, so any tool that reads the files of SGLang's bench_serving also reads
ours. Within a format version, keys are only added: a reader ignores a key that it does not know,
and takes a missing one as null. Null means "not measured" or "no limit", never zero.
"""

import fcntl
import os
from pathlib import Path
from typing import Any

import msgspec

from redline.lab.errors import FileError, file_errors
from redline.lab.io.json_lines import parse_entries
from redline.lab.io.output import check_writable
from redline.lab.io.redaction import redact
from redline.lab.other_clients import with_our_keys

FORMAT_VERSION = 1


class RunWarning(msgspec.Struct, frozen=True):
    """A reason to distrust a result. Scripts match on `code`, and `evidence` holds the figures."""

    code: str
    message: str
    evidence: dict[str, Any] = {}
    command: str | None = None  # a `redline bench` command that avoids the problem


class GpuUse(msgspec.Struct, frozen=True, kw_only=True):
    """What NVML reported for one card during a run."""

    index: int
    name: str
    mean_power_w: float | None = None
    peak_power_w: float | None = None
    peak_memory_bytes: int | None = None
    total_memory_bytes: int | None = None


class RunRecord(msgspec.Struct, frozen=True, kw_only=True):
    """Everything known about one run: the workload, the server and the measured figures.

    `run_benchmark` makes it, and `compare` and `report` read it back. The field names are the keys
    of the stored format, so none may be renamed or removed.
    """

    format_version: int = FORMAT_VERSION
    run_id: str | None = None
    started_at: str | None = None  # ISO 8601, in UTC
    client_version: str | None = None  # null in a record that bench_serving wrote

    # The requested workload, under bench_serving's names.
    tag: str | None = None
    backend: str | None = None
    dataset_name: str | None = None
    request_rate: float | None = None  # requests a second; null means no limit
    max_concurrency: int | None = None
    sharegpt_output_len: int | None = None
    random_input_len: int | None = None
    random_output_len: int | None = None
    random_range_ratio: float | None = None
    # Every setting that shaped the traffic, by its flag's name in snake case.
    workload: dict[str, Any] = {}
    # What another client's result says of its traffic. `load` stands in for a load not stated.
    other_workload: dict[str, Any] = {}
    seed: int | None = None
    salt: int | None = None
    cache_flushed: bool | None = None
    comparison: dict[str, Any] = {}  # the run's `Stamp`, if `redline compare` made it

    # The server that was measured.
    base_url: str | None = None
    model: str | None = None
    server_version: str | None = None
    server_settings: dict[str, Any] = {}  # each setting's value in effect

    # bench_serving's metrics. Only successful requests count.
    duration: float | None = None
    completed: int | None = None
    total_input_tokens: int | None = None
    total_input_text_tokens: int | None = None
    total_input_vision_tokens: int | None = None
    total_output_tokens: int | None = None
    total_output_tokens_retokenized: int | None = None
    request_throughput: float | None = None
    input_throughput: float | None = None
    output_throughput: float | None = None
    total_throughput: float | None = None
    mean_e2e_latency_ms: float | None = None
    median_e2e_latency_ms: float | None = None
    std_e2e_latency_ms: float | None = None
    p90_e2e_latency_ms: float | None = None
    p99_e2e_latency_ms: float | None = None
    mean_ttft_ms: float | None = None
    median_ttft_ms: float | None = None
    std_ttft_ms: float | None = None
    p99_ttft_ms: float | None = None
    mean_tpot_ms: float | None = None
    median_tpot_ms: float | None = None
    std_tpot_ms: float | None = None
    p99_tpot_ms: float | None = None
    mean_itl_ms: float | None = None
    median_itl_ms: float | None = None
    std_itl_ms: float | None = None
    p95_itl_ms: float | None = None
    p99_itl_ms: float | None = None
    max_itl_ms: float | None = None
    concurrency: float | None = None
    accept_length: float | None = None
    max_output_tokens_per_s: float | None = None
    max_concurrent_requests: int | None = None

    # Our own metrics.
    failed: int | None = None
    failures: dict[str, int] = {}  # the commonest messages, and how often each came
    p90_ttft_ms: float | None = None
    p90_tpot_ms: float | None = None
    peak_in_flight: int | None = None
    steady_output_throughput: float | None = None
    steady_duration: float | None = None
    per_user_throughput: float | None = None  # output tokens over time in flight
    per_user_decode_throughput: float | None = None  # as above, but timed from the first token
    request_goodput: float | None = None
    output_goodput: float | None = None
    goodput_share: float | None = None  # the share of all requests, failed ones included
    total_cached_tokens: int | None = None
    cache_hit_rate: float | None = None  # cached tokens over prompt tokens
    # Each request has a decode speed. These are percentiles of those, so P1 is the slowest.
    median_per_user_decode_throughput: float | None = None
    p10_per_user_decode_throughput: float | None = None
    p1_per_user_decode_throughput: float | None = None
    token_count_source: str | None = None  # "server", "tokenizer" or "chunks"
    output_timeline: list[float] = []  # output tokens in each second
    gpus: list[GpuUse] = []
    gpu_power_w: float | None = None
    gpu_memory_bytes: int | None = None
    output_tokens_per_joule: float | None = None
    floor_card: str | None = None
    floor_tpot_ms: float | None = None
    floor_share: float | None = None
    client_processes: int | None = None
    client_cpu_seconds: float | None = None

    # These are set only for the `agentic` dataset.
    agents: int | None = None  # conversations that sent a turn
    agents_within_limits: int | None = None
    turn_throughput: float | None = None  # turns a second, leaving out those after --duration
    ideal_cache_hit_rate: float | None = None

    warnings: list[RunWarning] = []
    server_info: dict[str, Any] | None = None  # its /server_info, with secrets hidden

    # These are set only with --output-details. Each has one entry for each request, and times are
    # in seconds.
    input_lens: list[int] | None = None
    output_lens: list[int] | None = None
    ttfts: list[float] | None = None
    itls: list[list[float]] | None = None
    generated_texts: list[str] | None = None
    errors: list[str] | None = None


def check_appendable(path: Path, *others: Path | None) -> None:
    """Raises before a run what `append_record` would raise after it. Creates nothing."""
    with file_errors(path, "written"):
        if path.is_file():
            with path.open("r+b") as file:
                start = file.read(4096)
            first = start.removeprefix(b"\xef\xbb\xbf").lstrip()
            if b"\0" in start or (first and not first.startswith(b'{"')):
                raise FileError(f"{path} is not a UTF-8 JSON Lines file; name another file")
    check_writable(path, *others)


def append_record(path: Path, record: RunRecord) -> None:
    """Appends the record as one whole line.

    A lock keeps concurrent writers apart. If a crash left the last line unfinished, the record
    starts on a new line.
    """
    line = msgspec.json.encode(record) + b"\n"
    with file_errors(path, "written"):
        if path.exists() and not path.is_file():  # a device or a pipe, such as /dev/null
            path.write_bytes(line)
            return
        with path.open("a+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            size = file.seek(0, os.SEEK_END)
            whole = not size or os.pread(file.fileno(), 1, size - 1) == b"\n"
            rest = line if whole else b"\n" + line
            try:
                while rest:
                    rest = rest[file.write(rest) :]
                os.fsync(file.fileno())
            except OSError:  # remove the partial line, which other tools' readers would refuse
                file.truncate(size)
                raise


def parse_records(text: str, name: str) -> tuple[list[RunRecord], list[str]]:
    """Reads our JSON Lines, another client's, or the document that `redline bench --json` prints.

    Returns the records in order, and a warning for each line that was cut short.
    """
    entries, warnings = parse_entries(text, name, appended=True)
    records = []
    for line, value in entries:
        runs = value.get("runs") if isinstance(value, dict) else None
        for run in runs if isinstance(runs, list) else [value]:
            records.append(to_record(run, f"{name}, line {line}"))
    return records, warnings


def to_record(document: Any, where: str, is_excerpt: bool = False) -> RunRecord:
    """Converts one JSON object, ours or another client's. `where` names it in error messages."""
    try:
        document = with_our_keys(document) if isinstance(document, dict) else {}
    except ValueError as error:
        raise FileError(f"{where}: {error}") from None
    version = document.get("format_version", FORMAT_VERSION)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise FileError(
            f"{where}: format version {version} is newer than {FORMAT_VERSION}; upgrade redline"
        )
    given = {name: value for name, value in redact(document).items() if value is not None}
    if given.get("request_rate") in ("inf", "Infinity", "trace"):
        del given["request_rate"]
    if "completed" not in given and not ("output_throughput" in given and is_excerpt):
        raise FileError(f"{where}: not the record of a run")
    try:
        return msgspec.convert(given, RunRecord, strict=False)
    except msgspec.ValidationError as error:
        raise FileError(f"{where}: {error}") from None
