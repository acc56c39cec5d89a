import argparse
import random
import shlex

import pytest

from redline.cli.load_flags import add_load_flags, read_request
from redline.lab.bench.run_warnings import Evidence, find_warnings, warnings_from_totals
from redline.lab.bench.timeline import Timeline
from redline.lab.client.server_facts import ServerFacts, effective_settings
from redline.lab.client.server_monitor import ServerActivity
from redline.lab.client.target import Target
from redline.lab.client.workload import Workload
from redline.lab.records import RunRecord
from tests.lab.runs import outcome, record_of, simulate


def warn(outcomes=None, *, info=None, seen=None, **given):
    given = {"max_concurrency": 8} | given
    outcomes = outcomes or simulate(32, 8)
    workload = Workload(num_prompts=len({each.conversation for each in outcomes}), **given)
    record = record_of(
        outcomes,
        workload=workload.describe(),
        max_concurrency=workload.max_concurrency,
        request_rate=workload.request_rate,
    )
    facts = ServerFacts(info, effective_settings(info))
    run = Evidence(Target("127.0.0.1:1"), workload, Timeline(outcomes), facts, **(seen or {}))
    return {each.code: each for each in find_warnings(record, run)}


def cold(number):
    return {"ttft": 2.0 if number < 8 else 0.1}


LIMITED = {
    "max_running_requests": 32,
    "internal_states": [{"effective_max_running_requests_per_dp": 9}],
}
# The code, the run, words of the message, and flags of the command to run instead.
CASES = [
    (
        "rate-limited",
        {"outcomes": simulate(30, gap=1), "request_rate": 1, "max_concurrency": None},
        "--request-rate 1",
        "--max-concurrency 8",
    ),
    (
        "concurrency-not-reached",
        {"outcomes": simulate(16, 8), "max_concurrency": 8 * 8},
        "only 16 prompts",
        "--num-prompts 256",
    ),
    (
        "server-queueing",
        {"outcomes": simulate(64, 16), "max_concurrency": 16, "info": LIMITED},
        "at most 9",
        "--max-concurrency 9",
    ),
    (
        "server-queueing",
        {"outcomes": simulate(32, 8, slots=3)},
        "at most 3 got tokens",
        "--max-concurrency 3",
    ),
    (
        "server-queueing",
        {"seen": {"activity": ServerActivity(mean_queued=4)}},
        "held 4.0",
        "--max-concurrency 4",
    ),
    ("client-bound", {"seen": {"busy_share": 0.97}}, "97% of a core", "--processes 2"),
    ("client-bound", {"seen": {"lag": 0.05}}, "50 ms", "--processes 2"),
    ("cold-start", {"outcomes": simulate(32, 8, each=cold)}, "3,000 ms", "--warmup-requests 16"),
    (
        "too-short",
        {"outcomes": simulate(32, 8, ttft=0.05, tpot=0.004)},
        "only 1.00 s",
        "--num-prompts 320",
    ),
    ("too-short", {"outcomes": simulate(8, 8, tpot=0.2)}, "twice", "--num-prompts 32"),
    (
        "too-short",
        {"outcomes": simulate(3, 1), "max_concurrency": 1},
        "only 3 requests",
        "--num-prompts 16",
    ),
    (
        "cache-hits",
        {"outcomes": simulate(32, 8, cached_tokens=64)},
        "64% of the prompt",
        "--flush-cache",
    ),
    (
        "short-outputs",
        {"outcomes": simulate(32, 8, max_tokens=128)},
        "51.0 tokens where 128.0",
        "--random-output-len 51",
    ),
    (
        "failed-requests",
        {"outcomes": [*simulate(32, 8), outcome(32, 4.5, error="x")]},
        "1 gave: x",
        "--output-details",
    ),
    (
        "eager-fallback",
        {"info": {"cuda_graph_max_bs": 4}},
        "--cuda-graph-max-bs 8",
        "--max-concurrency 4",
    ),
    (
        "eager-fallback",
        {"info": {"disable_cuda_graph": True}},
        "graphs are off",
        "--max-concurrency 8",
    ),
    (
        "eager-fallback",
        {"seen": {"activity": ServerActivity(None, None, 200, 150)}},
        "150 of the server's 200",
        "--max-concurrency 8",
    ),
    (
        "tokens-estimated",
        {"outcomes": simulate(32, 8, output_tokens=None)},
        "each chunk",
        "--tokenizer",
    ),
    (
        "dataset-rows-skipped",
        {"seen": {"skipped": ("f, line 3: cut short",)}},
        "line 3",
        "--num-prompts 32",
    ),
]


@pytest.mark.parametrize(("code", "run", "words", "flags"), CASES, ids=[case[0] for case in CASES])
def test_each_warning_fires_on_its_case_with_a_command_that_parses(capsys, code, run, words, flags):
    found = warn(**run)
    assert found.keys() == ({code, "too-short"} if code == "concurrency-not-reached" else {code})
    assert words in found[code].message
    assert f"{flags} " in f"{found[code].command} "
    parser = argparse.ArgumentParser()
    add_load_flags(parser)
    args, _ = parser.parse_known_args(shlex.split(found[code].command)[4:])
    read_request(args)
    assert not capsys.readouterr().err  # no flag is without effect


@pytest.mark.parametrize(
    "run",
    [
        {},
        {"info": {"cuda_graph_max_bs": 8, "max_running_requests": 8}},
        {"info": {"device": "cpu", "disable_cuda_graph": True}},
        {"info": {"cuda_graph_max_bs": 4, "dp_size": 2}},
        {"info": {"cuda_graph_max_bs": 4}, "seen": {"activity": ServerActivity(0.3, 0, 200, 0)}},
        {"outcomes": simulate(32, 8, cached_tokens=64), "seen": {"shared_tokens": 31 * 64}},
        {"outcomes": simulate(32, 8, cached_tokens=30), "seen": {"overhead": 30}},
        {"outcomes": simulate(64, 8, gap=0.01), "request_rate": 100},
        {"seen": {"busy_share": 0.6, "lag": 0.004}},
        {"outcomes": simulate(32, 8, each=lambda n: {"ttft": 0.05 * (n + 1) if n < 8 else 0.05})},
    ],
)
def test_a_clean_run_has_no_warning(run):
    assert warn(**run) == {}


@pytest.mark.parametrize("seed", range(40))
def test_random_clean_runs_have_no_warning(seed):
    rng = random.Random(seed)
    limit, ratio = rng.choice([1, 4, 16]), rng.choice([1, 0.5, 0.2])

    def each(number):
        prompt, tokens = (rng.randint(int(most * ratio), most) for most in (1000, 100))
        noise = rng.uniform(0.9, 1.1)
        return {
            "ttft": prompt * 2e-4 * noise,
            "tpot": 0.02 * noise,
            "tokens": tokens,
            "prompt_tokens": prompt,
        }

    assert warn(simulate(max(4 * limit, 16), limit, each=each), max_concurrency=limit) == {}


def test_a_rate_that_the_server_cannot_keep_is_not_the_limit():
    found = warn(simulate(40, gap=0.4, slots=2), request_rate=2.5, max_concurrency=None)
    assert found.keys() == {"server-queueing"}


def test_a_conversations_own_history_is_no_cache_hit():
    run = simulate(32, 8)
    for number, each in enumerate(run):
        each.conversation, each.turn = number % 8, number // 8
        each.prompt_tokens, each.cached_tokens = 100 + 151 * each.turn, 151 * each.turn
    assert warn(run) == {}


def test_another_clients_totals_show_a_run_that_measured_its_own_rate():
    record = RunRecord(completed=100, duration=770.0, request_rate=0.13, output_throughput=8.31)
    [warning] = warnings_from_totals(record)
    assert warning.code == "rate-limited"
    assert "8.31 tok/s is the rate of the traffic" in warning.message
