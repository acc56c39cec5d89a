"""Records of runs that never happened, and servers of a chosen speed that take no time."""

import contextlib
import functools
import itertools
import json

import msgspec

from redline.lab.client.target import Target
from redline.lab.client.workload import Workload
from redline.lab.compare.comparison import compare
from redline.lab.compare.criteria import Criteria
from redline.lab.compare.live.rounds import DEFAULT_STOPS, LiveSide, Rounds
from redline.lab.compare.runs.series import Series
from redline.lab.records import RunRecord

_LATENCIES = {"ttft": 50, "tpot": 10, "itl": 10, "e2e_latency": 1320}
_serial = itertools.count()


@functools.cache
def _workload(users, read, written):
    return Workload(
        max_concurrency=users, random_input_len=read, random_output_len=written
    ).describe()


def record(speed=1.0, users=8, *, jitter=lambda: 1.0, settings=None, lengths=(256, 128), **fields):
    """A run in which every rate is `speed` times the usual, and every latency shorter by that."""
    slowdown = 1 + users / 64
    figures = {
        f"{statistic}_{name}_ms": usual * tail * slowdown / speed * jitter()
        for name, usual in _LATENCIES.items()
        for statistic, tail in (("mean", 1.05), ("median", 1), ("p99", 1.6))
    }
    workload = _workload(users, *lengths)
    count = workload["num_prompts"]
    defaults = {
        "run_id": str(next(_serial)),
        "client_version": "1",
        "server_version": "1",
        "server_settings": {"model_path": "m", "chunked_prefill_size": 256} | (settings or {}),
        "backend": "sglang",
        "dataset_name": "random",
        "max_concurrency": users,
        "workload": workload,
        "seed": 1,
        "completed": count,
        "failed": 0,
        "total_input_tokens": count * lengths[0],
        "total_output_tokens": count * lengths[1],
        "output_throughput": 97 * users / slowdown * speed * jitter(),
        "per_user_throughput": 97 / slowdown * speed,
    }
    return RunRecord(**defaults | figures | fields)


def repeats(speed=1.0, users=8, **fields):
    """Five runs that differ by a few tenths of a percent."""
    return [record(speed * (1 + step / 1000), users, **fields) for step in (-3, 1, 0, 2, -1)]


def compared(*sides, **criteria):
    return compare(
        [Series(f"side {i}", runs) for i, runs in enumerate(sides)], Criteria(**criteria)
    )


def codes(comparison):
    return [warning.code for warning in comparison.warnings]


def write_runs(path, runs):
    path.write_bytes(b"".join(msgspec.json.encode(run) + b"\n" for run in runs))
    return str(path)


def bench_serving_line(speed=1.0, **fields):
    line = {
        "backend": "sglang",
        "dataset_name": "random",
        "request_rate": float("inf"),
        "max_concurrency": 8,
        "random_input_len": 256,
        "random_output_len": 128,
        "random_range_ratio": 1.0,
        "duration": 60 / speed,
        "completed": 320,
        "total_input_tokens": 320 * 256,
        "total_output_tokens": 320 * 128,
        "output_throughput": 320 * 128 / 60 * speed,
        "mean_e2e_latency_ms": 1490 / speed,
        "median_ttft_ms": 50 / speed,
        "concurrency": 7.9,
    }
    return json.dumps(line | fields) + "\n"


def printout(speed=1.0, users=8, tokens=40960):
    rows = {
        "Backend:": "sglang",
        "Traffic request rate:": "inf",
        "Max request concurrency:": users,
        "Successful requests:": 320,
        "Benchmark duration (s):": f"{60 / speed:.2f}",
        "Total input tokens:": 81920,
        "Total generated tokens:": tokens,
        "Output token throughput (tok/s):": f"{tokens / 60 * speed:.2f}",
        "Peak output token throughput (tok/s):": "999.00",
        "Concurrency:": "7.90",
        "Mean E2E Latency (ms):": f"{1490 / speed:.2f}",
        "P99 TTFT (ms):": f"{80 / speed:.2f}",
    }
    lines = [f"{label:<40} {value:<10}" for label, value in rows.items()]
    return "\n".join([" Serving Benchmark Result ".center(50, "="), *lines, "=" * 50, ""])


def rounds_of(measure, hosts="ab", *, users=(8,), launched=False, stops=DEFAULT_STOPS, **criteria):
    """`measure(host, workload, salt)` makes up each record. Nothing is contacted."""
    sides = [
        LiveSide(
            host,
            lambda host=host: contextlib.nullcontext(Target(f"http://{host}.invalid")),
            {"program": "serve", "--name": host} if launched else {},
        )
        for host in hosts
    ]
    return Rounds(
        sides,
        Criteria(looks=len(stops), **criteria),
        plan=lambda target: [Workload(max_concurrency=count) for count in users],
        measure=lambda target, workload, salt, title: measure(target.url[7], workload, salt),
        keep=lambda title, run: None,
        say=lambda message: None,
        first_salt=100,
    )
