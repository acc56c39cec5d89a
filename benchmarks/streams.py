"""Opens thousands of streams at once, and measures how long the GPU idles and how HTTP keeps up.

    python -m benchmarks.streams [--requests 2048] [--route /generate] [--flags "..."]

It serves Qwen3-30B-A3B with random weights and a synthetic tokenizer of the same size. The lab's
load generator opens one connection for each request, all at the start. The GPU's busy time comes
from /metrics, where CUDA events around each step measure it.
"""

import argparse
import json
import math
import random
import re
import shlex
import shutil
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks.harness.servers import REDLINE, serving
from benchmarks.harness.shapes import FORMATS, write_config
from benchmarks.harness.vocabulary import write_tokenizer
from redline.lab.client.load import Job, Result
from redline.lab.client.progress import ignore_progress
from redline.lab.client.request_format import Conversation, RequestFormat, Turn
from redline.lab.client.senders import choose_processes, repeating, run_in_processes
from redline.lab.client.target import Api
from redline.spec.model_config import read_shape

_APIS: dict[str, Api] = {"/v1/completions": "completions", "/generate": "generate"}
_POLL_SECONDS = 0.1
_SAMPLE = re.compile(r'^\w+:(\w+)\{(?:(?:le|mode)="([^"]*)"|[^}])*\} (\S+)$', re.MULTILINE)
_BUSY, _ACTIVE = "device_busy_seconds_total", "engine_active_seconds_total"
_RUNNING, _LAG = "num_running_reqs", "delivery_lag_seconds"
_STARTED = "time_to_first_token_seconds_count"
# Only these are polled. The whole page costs the HTTP process milliseconds, which would count as
# time spent on tokens.
_POLLED = (
    *(f"redline:{name}" for name in (_BUSY, _ACTIVE)),
    *(f"sglang:{name}" for name in (_RUNNING, _STARTED, "cuda_graph_passes_total")),
)

Metrics = dict[str, float]  # keyed by name, plus a space and any bucket or mode


def scrape(client: httpx.Client, *names: str) -> Metrics:
    response = client.get("/metrics", params={"name[]": names})
    samples = _SAMPLE.findall(response.raise_for_status().text)
    return {f"{name} {label}".strip(): float(value) for name, label, value in samples}


def run_streams(
    url: str,
    options: argparse.Namespace,
    vocab: int,
    seeds: range,
    *meanwhile: AbstractContextManager[None],
) -> list[Result]:
    """Opens one stream for each seed, all at once. Raises unless every reply is whole."""
    prompts = (random.Random(seed).choices(range(vocab), k=options.prompt) for seed in seeds)
    streams = [Conversation([Turn(ids, options.prompt, options.new)]) for ids in prompts]
    # Usage in every event would take the server off the fast path that most clients get.
    left_out = frozenset({"model", "continuous_usage_stats"})
    request_format = RequestFormat(base_url=url, api=_APIS[options.route], refused=left_out)
    job = Job(request_format, dict(enumerate(streams)), timeout=options.patience)
    processes = choose_processes(len(streams), options.clients)
    results = run_in_processes(job, processes, ignore_progress, meanwhile)
    for outcome in (outcome for result in results for outcome in result.outcomes):
        counts = outcome.prompt_tokens, outcome.output_tokens
        if outcome.error or counts != (options.prompt, options.new) or not outcome.text:
            raise RuntimeError(
                f"a stream had {counts} tokens in and out: {outcome.error or outcome.text!r}"
            )
    return results


def measure(client: httpx.Client, options: argparse.Namespace, vocab: int) -> dict[str, Any]:
    [server] = [each for each in psutil.Process().children() if REDLINE in each.cmdline()]
    url, requests = str(client.base_url).rstrip("/"), options.requests
    run_streams(url, options, vocab, range(requests, requests + options.clients))  # a warm-up
    samples, cpu = [scrape(client)], sum(server.cpu_times()[:2])
    polling = repeating(lambda: samples.append(scrape(client, *_POLLED)), _POLL_SECONDS)
    results = run_streams(url, options, vocab, range(requests), polling)
    cpu = sum(server.cpu_times()[:2]) - cpu
    samples.append(scrape(client))
    since_start = [
        {name: value - samples[0][name] for name, value in each.items()} for each in samples
    ]
    return summarize(since_start, results, cpu, options)


def summarize(
    samples: list[Metrics], results: list[Result], cpu: float, options: argparse.Namespace
) -> dict[str, Any]:
    total, requests, tokens = samples[-1], options.requests, options.requests * options.new
    outcomes = [outcome for result in results for outcome in result.outcomes]
    # The client counts the events of /v1/completions, but only the socket reads of /generate.
    chunks = sum(
        len(e.arrivals) if options.route == "/generate" else e.counts[-1] for e in outcomes
    )
    if total["generation_tokens_total"] != tokens:
        raise RuntimeError(f"the server made {total['generation_tokens_total']} of {tokens} tokens")
    seconds = max(each.ended for each in outcomes) - min(each.sent for each in outcomes)
    lag_bounds = [
        float(name.split()[1])
        for name, steps in total.items()
        if name.startswith(f"{_LAG}_bucket") and steps == total[f"{_LAG}_count"]
    ]
    return {
        "requests": requests,
        "seconds": seconds,
        "tokens_per_s": tokens / seconds,
        "peak_running": int(max(each[_RUNNING] for each in samples)),
        "preemptions": int(total["num_retracted_requests_total"]),
        "steps": int(_steps(total)),
        "eager_steps": int(total["cuda_graph_passes_total decode_none"]),
        "idle_share_of_run": 1 - total[_BUSY] / seconds,
        "idle_share_while_active": 1 - total[_BUSY] / total[_ACTIVE],
        "all_decoding": _all_decoding(samples, requests),
        "http_cpu_share": cpu / seconds,
        "http_us_per_token": cpu / tokens * 1e6,
        "tokens_per_chunk": tokens / chunks,
        "mean_lag_ms": total[f"{_LAG}_sum"] / total[f"{_LAG}_count"] * 1e3,
        "every_lag_below_ms": bound * 1e3 if (bound := min(lag_bounds)) < math.inf else None,
        "outside_engine_ms": (seconds - total[_ACTIVE]) * 1e3,
        "busiest_client_cpu_share": max(each.cpu_seconds for each in results) / seconds,
        # Far fewer endings than requests would mean that routing had collapsed.
        "distinct_endings": len({each.text[-8:] for each in outcomes}),
        "timeline": [
            {"active_s": each[_ACTIVE], "busy_s": each[_BUSY], "running": int(each[_RUNNING])}
            for each in samples
        ],
    }


def _steps(sample: Metrics) -> float:
    return sum(value for name, value in sample.items() if name.startswith("cuda_graph_passes"))


def _all_decoding(samples: list[Metrics], requests: int) -> dict[str, float] | None:
    """Measures from the last request's first token until any request ends, if that was sampled."""
    full = [each for each in samples if each[_RUNNING] == each[_STARTED] == requests]
    if not full or not (steps := _steps(full[-1]) - _steps(full[0])):
        return None
    busy, active = (full[-1][name] - full[0][name] for name in (_BUSY, _ACTIVE))
    return {
        "steps": int(steps),
        "step_ms": active / steps * 1e3,
        "tokens_per_s": requests * steps / active,
        "idle_share": 1 - busy / active,
    }


def report(result: dict[str, Any]) -> str:
    decoding = "never seen: the requests did not all run together for long enough"
    if result["all_decoding"]:
        decoding = (
            "{idle_share:.2%} idle over {steps} steps of {step_ms:.1f} ms, "
            "{tokens_per_s:,.0f} tokens a second"
        ).format(**result["all_decoding"])
    bound = result["every_lag_below_ms"]
    worst = f"at most {bound:g} ms" if bound else "at worst beyond the histogram"
    return """\
{device}: {requests:,} streams of {route}, {prompt} tokens in and {new} out, all whole
throughput    {tokens_per_s:,.0f} tokens a second over {seconds:.2f} s
running       {peak_running:,} at the peak, {preemptions} preempted, \
{distinct_endings:,} distinct endings
steps         {steps}, of which {eager_steps} without a graph
device idle   {idle_share_of_run:.2%} from the first connection to the last byte, \
{idle_share_while_active:.2%} while the engine had work
all decoding  {decoding}
HTTP process  {http_cpu_share:.0%} of a core, {http_us_per_token:.1f} us a token with intake, \
{tokens_per_chunk:.2f} tokens a chunk
lag           {mean_lag_ms:.1f} ms from a step's end to its last write, {worst}
              {outside_engine_ms:.0f} ms before the first step and after the last, together
clients       {busiest_client_cpu_share:.0%} of a core for the busiest\
""".format(**result, decoding=decoding, worst=worst)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--requests", type=int, default=2048)
    arguments.add_argument("--prompt", type=int, default=128, help="tokens in")
    arguments.add_argument("--new", type=int, default=128, help="tokens out")
    arguments.add_argument("--route", choices=_APIS, default="/v1/completions")
    arguments.add_argument("--clients", type=int, default=4, help="processes that make the load")
    arguments.add_argument("--patience", type=float, default=60, help="seconds for the run")
    arguments.add_argument("--weights", choices=FORMATS, default="fp8")
    arguments.add_argument("--model", type=Path, help="a folder whose config.json to serve instead")
    arguments.add_argument("--flags", default="", help="more flags for the server")
    arguments.add_argument("--json", action="store_true", help="print one JSON document instead")
    options = arguments.parse_args()
    flags = ["--max-running-requests", str(options.requests)]
    flags += ["--context-length", str(options.prompt + options.new), *shlex.split(options.flags)]

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if options.model:
            shutil.copy(options.model / "config.json", folder)
        else:
            write_config(folder, options.weights)
        vocab = read_shape(folder).vocab
        write_tokenizer(folder, vocab)
        with serving(REDLINE, folder, flags, tokenizer=True) as client:
            device = client.get("/server_info").json()["settings"]["device"]
            sizes = {"route": options.route, "prompt": options.prompt, "new": options.new}
            result = measure(client, options, vocab)
    on_gpu = device["value"] == "cuda"
    card = device["reason"].removeprefix("found ") if on_gpu else ""
    result = {"device": card or device["value"], **sizes, **result}
    print(json.dumps(result) if options.json else report(result))


if __name__ == "__main__":
    main()
