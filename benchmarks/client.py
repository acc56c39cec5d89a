"""Measures the CPU cost and accuracy of `redline bench`, beside SGLang's Python client.

    python -m benchmarks.client [--streams 2048] [--sglang-python PATH --tokenizer NAME]

Each client reads from a mock server that writes one token to every stream at each step. CPU time
covers the whole command and its children, from start to exit. "Marginal" subtracts a run of two
tokens a stream, and so leaves out the cost of imports, prompts and connections.
"""

import argparse
import contextlib
import json
import multiprocessing
import resource
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness.paced_server import serve

_FIGURES = ("output_throughput", "mean_ttft_ms", "mean_tpot_ms")
_FEW_TOKENS = 2


@contextlib.contextmanager
def paced_server(ttft: float, step: float) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.Process(target=serve, args=(listener, ttft, step))
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()
            process.join()


def run_client(
    command: list[str], args: argparse.Namespace, backend: str, tokens: int
) -> tuple[dict[str, Any], float]:
    """Runs one client against a new mock server, and returns its record and CPU seconds."""
    with (
        paced_server(args.ttft_ms / 1000, args.step_ms / 1000) as url,
        tempfile.TemporaryDirectory() as folder,
    ):
        file = Path(folder, "run.jsonl")
        flags = (
            f"--backend {backend} --base-url {url} --dataset-name random-ids --disable-tqdm "
            f"--random-input-len {args.prompt} --random-output-len {tokens} --random-range-ratio 1 "
            f"--num-prompts {args.streams * args.waves} --max-concurrency {args.streams}"
        ).split()
        before = _children_seconds()
        subprocess.run([*command, *flags, "--output-file", file], check=True, capture_output=True)
        return json.loads(file.read_text()), _children_seconds() - before


def _children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--streams", type=int, default=2048)
    parser.add_argument("--waves", type=int, default=1, help="requests for each stream")
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=1024, help="in each reply; more than 32")
    parser.add_argument("--ttft-ms", type=float, default=500)
    parser.add_argument("--step-ms", type=float, default=50)
    parser.add_argument(
        "--backends", nargs="+", default=["sglang", "sglang-oai", "sglang-oai-chat"]
    )
    parser.add_argument("--processes", help="of redline bench")
    parser.add_argument("--sglang-python", help="a Python that has SGLang")
    parser.add_argument(
        "--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="SGLang's"
    )
    args = parser.parse_args()

    clients = {"redline": [sys.executable, "-m", "redline", "bench"]}
    clients["redline"] += ["--processes", args.processes] if args.processes else []
    if args.sglang_python:
        clients["SGLang"] = [
            args.sglang_python,
            "-m",
            "sglang.bench_serving",
            "--model",
            args.tokenizer,
        ]
    print(
        "CPU-seconds per million tokens; then each figure, with its error against the server's own"
    )
    print("| Back end | Client | CPU | Marginal | Tokens/s | TTFT, ms | TPOT, ms | Warnings |")
    print("|---" * 8 + "|")
    for backend in args.backends:
        for name, command in clients.items():
            few, fixed = run_client(command, args, backend, _FEW_TOKENS)
            record, seconds = run_client(command, args, backend, args.tokens)
            tokens, kept = record["total_output_tokens"], record["server_info"]["kept"]
            if tokens != args.streams * args.waves * args.tokens:
                raise RuntimeError(f"{name} counted {tokens} tokens")
            marginal = (seconds - fixed) / (tokens - few["total_output_tokens"])
            cells = [backend, name, f"{seconds / tokens * 1e6:.1f}", f"{marginal * 1e6:.1f}"]
            cells += [f"{record[k]:,.1f} ({record[k] / kept[k] - 1:+.1%})" for k in _FIGURES]
            cells.append(", ".join(each["code"] for each in record.get("warnings", [])))
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
