"""Runs `redline bench` from one request to thousands: on Redline, and then SGLang at its best.

    python -m benchmarks.sweep [--concurrency 1 10 64] [--waves 4] [--sglang-flags "..."]

It serves Qwen3-30B-A3B in FP8, with random weights and a synthetic tokenizer of the same size.
Requests have 128 tokens of text in and 128 out, and stream from /generate. A point gets no ratio if
a request failed there, or if its concurrency was not reached.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness.kernel_timing import parser
from benchmarks.harness.servers import (
    REDLINE,
    Runs,
    Server,
    add_server_options,
    finish,
    model_folders,
    run_servers,
    started,
)
from benchmarks.harness.shapes import PREFILL, SMALL
from benchmarks.harness.vocabulary import write_tokenizer
from benchmarks.peers import sglang_setup
from benchmarks.peers.installed import add_peer_options, wanted
from redline.spec.model_config import read_shape

CONCURRENCY = 1, 10, 64, 256, 1024, 2048
PROMPT = NEW = 128
_CONTEXT = 512
_FEWEST_REQUESTS = 4
_TIMEOUT_SECONDS = 120  # for one request
_COLUMNS = {
    "output_throughput": ("output tokens/s", ",.0f"),
    "p99_ttft_ms": ("p99 TTFT, ms", ",.1f"),
    "p99_tpot_ms": ("p99 TPOT, ms", ",.2f"),
}
_KEPT = (
    *_COLUMNS,
    *("median_ttft_ms", "median_tpot_ms", "duration", "completed", "failed", "failures"),
    *("total_input_tokens", "total_output_tokens", "peak_in_flight", "client_processes"),
)
# SGLang pays for the padding up to a graph's size, so it gets finer ones than Redline's.
_DECODE_GRAPHS = 1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, *range(512, 4096, 256)
_PREFILL_GRAPHS = 128, 256, 384, 512, 768, 1024, 1280, *range(1536, PREFILL + 1, 512)
# SGLang needs several front-end workers to stream to thousands of requests.
_SGLANG_FRONT = "--tokenizer-worker-num 6 --detokenizer-worker-num 2 --log-level-http warning"


def bench(url: str, concurrency: int, requests: int, prompt: int, new: int) -> dict[str, Any]:
    """Runs the real `redline bench` command, and returns its record."""
    with tempfile.TemporaryDirectory() as folder:
        records = Path(folder) / "runs.jsonl"
        flags = f"""--backend sglang --dataset-name random --random-input-len {prompt}
            --random-output-len {new} --max-concurrency {concurrency} --num-prompts {requests}
            --warmup-requests 0 --request-timeout {_TIMEOUT_SECONDS} --disable-tqdm"""
        command = [sys.executable, "-m", "redline", "bench", url, *flags.split(), "-o", records]
        ended = subprocess.run(command, capture_output=True, text=True)
        if not records.exists() or not (lines := records.read_text().splitlines()):
            raise RuntimeError(f"redline bench left no record: {' '.join(ended.stderr.split())}")
        return json.loads(lines[-1])


def warm_up(url: str, concurrency: Sequence[int]) -> None:
    """Runs full prefill steps, and then short prompts that fill the largest batch cheaply."""
    most = max(concurrency)
    full = min(most, 2 * PREFILL // PROMPT)
    bench(url, full, full, PROMPT, 4)
    bench(url, most, most, 8, 16)


def judge(record: dict[str, Any], requests: int, limits: dict[str, int]) -> dict[str, Any]:
    """Returns a point's figures, with each fault that makes them unfit for a ratio."""
    concurrency, faults = record["max_concurrency"], []
    if record["completed"] != requests:
        reasons = "; ".join(record["failures"])
        faults.append(f"{requests - record['completed']} of {requests} requests failed: {reasons}")
    elif record["total_output_tokens"] != requests * NEW:
        faults.append(f"{record['total_output_tokens']} of {requests * NEW} tokens came")
    if (record["peak_in_flight"] or 0) < concurrency:
        faults.append(f"at most {record['peak_in_flight']} requests were in flight")
    capacity = min(limits["max_running_requests"], limits["max_total_num_tokens"] // (PROMPT + NEW))
    if capacity < concurrency:
        faults.append(f"the server has room for only {capacity} requests")
    warnings = [warning["message"] for warning in record["warnings"]]
    return {name: record[name] for name in _KEPT} | {"faults": faults, "warnings": warnings}


def sweep(server: Server, folder: Path, options: argparse.Namespace, results: dict) -> None:
    with started(server, folder, tokenizer=True) as client:
        info, url = client.get("/server_info").json(), str(client.base_url)
        limits = {name: info[name] for name in ("max_running_requests", "max_total_num_tokens")}
        points: dict[int, dict] = {}
        results |= limits | {"points": points}
        warm_up(url, options.concurrency)
        for concurrency in options.concurrency:
            requests = max(options.waves * concurrency, _FEWEST_REQUESTS)
            record = bench(url, concurrency, requests, PROMPT, NEW)
            points[concurrency] = judge(record, requests, limits)
            results["card"] = record["floor_card"]


def servers(options: argparse.Namespace) -> list[Server]:
    most = max(options.concurrency)
    limits = f"""--disable-radix-cache --context-length {_CONTEXT} --max-running-requests {most}
        --chunked-prefill-size {PREFILL}"""
    ours = Server("Redline", REDLINE, shlex.split(f"{limits} {options.flags}"))
    if not wanted(options, "sglang"):
        return [ours]
    decode = sorted({*options.concurrency, *(size for size in _DECODE_GRAPHS if size < most)})
    limits += f" {_SGLANG_FRONT}"
    return [ours, sglang_setup.best_server(options, limits, decode, _PREFILL_GRAPHS)]


def add_tokenizer(folder: Path) -> None:
    write_tokenizer(folder, read_shape(folder).vocab)
    # Without this class name, transformers would apply Qwen's tokenizer rules to it.
    config = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def report(runs: Runs, concurrency: Sequence[int]) -> list[str]:
    sides = {name: runs.get(name, {}).get("points", {}) for name in ("Redline", "SGLang")}
    heads = "".join(f"{head:>9}" for head in (*sides, "ratio"))
    lines = [
        f"{'':8}{''.join(f'{title:>27}' for title, _ in _COLUMNS.values())}",
        f"{'requests':8}{heads * len(_COLUMNS)}",
    ]
    notes = ["A ratio above 1 is in Redline's favour."]
    for count in concurrency:
        points = [side.get(count, {}) for side in sides.values()]
        fit = all(point and not point["faults"] for point in points)
        cells = []
        for figure, (_, style) in _COLUMNS.items():
            cells += [_cell(point, figure, style) for point in points]
            ours, theirs = (point.get(figure) for point in points)
            top, bottom = (ours, theirs) if figure == "output_throughput" else (theirs, ours)
            cells.append(f"{top / bottom:.2f}" if fit and top and bottom else "-")
        lines.append(f"{count:8,}{''.join(f'{cell:>9}' for cell in cells)}")
        for name, point in zip(sides, points, strict=True):
            notes += [f"! {name} at {count:,}: {fault}" for fault in point.get("faults", ())]
            notes += [f"{name} at {count:,}: {warning}" for warning in point.get("warnings", ())]
    return lines + notes


def _cell(point: dict[str, Any], figure: str, style: str) -> str:
    if point.get(figure) is None:
        return "-"
    return format(point[figure], style) + "!" * bool(point["faults"])


def main() -> None:
    arguments = parser(__doc__)
    add_server_options(arguments)
    add_peer_options(arguments, ["sglang"])
    arguments.add_argument("--concurrency", type=int, nargs="+", default=CONCURRENCY)
    arguments.add_argument("--waves", type=int, default=2, help="requests for each slot")
    arguments.add_argument("--config", type=Path, help="a config.json to serve instead")
    arguments.set_defaults(model=SMALL, weights="fp8")
    options = arguments.parse_args()
    if min(options.waves, *options.concurrency) < 1:
        arguments.error("--concurrency and --waves must be at least 1")

    with model_folders(options, options.config) as folders:
        for folder in folders:
            add_tokenizer(folder)
        layers = len(read_shape(folders.ours).layers)
        runs = run_servers(
            servers(options),
            lambda server, results: sweep(server, folders.of(server), options, results),
        )

    card = runs["Redline"].get("card")
    model = str(options.config or f"{SMALL} in FP8")
    title = f"{card or 'No known card'}, {layers} layers of {model}, random weights"
    title += f", {PROMPT} tokens in and {NEW} out, {options.waves} requests for each slot"
    document = {"card": card, "model": model, "layers": layers, "waves": options.waves}
    finish(options, document, runs, [title, *report(runs, options.concurrency)])


if __name__ == "__main__":
    main()
