"""Against real clocks, servers and clients. These need a machine that is not busy."""

import json
import subprocess
from statistics import median

import pytest

from redline.lab.bench.run import run_benchmark
from redline.lab.client.target import Target
from redline.lab.client.workload import Workload
from tests.api.clients.test_bench_serving import sglang_python  # noqa: F401
from tests.api.served import Served
from tests.lab.peer import transformers_serving
from tests.lab.scripted import Script, ScriptedServer

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

BACKENDS = ["sglang", "sglang-oai", "sglang-oai-chat"]
STEADY = {"num_prompts": 32, "max_concurrency": 8, "random_input_len": 64, "random_output_len": 41}


def codes(record):
    return {each.code for each in record.warnings}


def against(script, backend=None, **workload):
    with ScriptedServer(script) as server:
        return run_benchmark(Target(server.url, backend), Workload(**STEADY | workload))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_known_speed_is_measured_within_two_percent_and_without_a_warning(backend):
    record = against(Script(ttft=0.4, tpot=0.02), backend)
    known = {
        "output_throughput": 8 * 41 / 1.2,
        "steady_output_throughput": 8 * 41 / 1.2,
        "request_throughput": 8 / 1.2,
        "per_user_decode_throughput": 50,
        "mean_ttft_ms": 400,
        "mean_tpot_ms": 20,
    }
    errors = {name: getattr(record, name) / value - 1 for name, value in known.items()}
    print({name: f"{error:+.2%}" for name, error in errors.items()})
    assert max(map(abs, errors.values())) < 0.02
    assert not record.warnings


def test_four_tokens_a_chunk_give_a_peak_near_the_mean():
    script = Script(ttft=0.1, tpot=0.025, chunk=4, usage="final")
    record = against(script, "sglang-oai", num_prompts=1, random_output_len=200)
    rates = record.max_output_tokens_per_s, record.output_throughput
    assert rates == pytest.approx((40, 40), rel=0.03)


@pytest.mark.parametrize(
    ("code", "script", "workload"),
    [
        ("rate-limited", {}, {"request_rate": 8, "max_concurrency": None}),
        ("concurrency-not-reached", {}, {"max_concurrency": 64}),
        ("server-queueing", {"slots": 3}, {}),
        ("cold-start", {"cold_seconds": 1.5, "cold_requests": 8}, {"warmup_requests": 0}),
    ],
)
def test_a_warning_that_rests_on_times_fires_in_real_time(code, script, workload):
    record = against(Script(ttft=0.1, tpot=0.01, **script), **workload)
    assert codes(record) - {"too-short"} == {code}


@pytest.fixture(scope="module")
def served(smollm):
    with Served(smollm) as served:
        yield served


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_counts_are_those_of_our_server(served, backend):
    workload = Workload(**STEADY | {"num_prompts": 8, "random_output_len": 8, "max_concurrency": 2})
    record = run_benchmark(Target(served.url, backend, gpu="h100"), workload)
    assert (record.total_input_tokens, record.total_output_tokens) == (8 * 64, 8 * 8)
    assert record.server_settings["max_running_requests"] == 128
    assert 0 < record.floor_share < 1
    assert not codes(record) & {"cache-hits", "eager-fallback", "tokens-estimated"}


def test_sglangs_client_gets_the_same_figures_from_our_server(sglang_python, served, tmp_path):  # noqa: F811
    """The clients take turns, so that a drift in the machine's speed touches both."""
    given = {
        "num_prompts": 16,
        "max_concurrency": 4,
        "random_input_len": 64,
        "random_output_len": 64,
    }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
    flags += ["--dataset-name=random-ids", "--random-range-ratio=1", "--tokenize-prompt"]
    flags += ["--flush-cache", f"--base-url={served.url}", "--output-file=theirs.jsonl"]
    ours = []
    for _ in range(5):
        command = [sglang_python, "-m", "sglang.bench_serving", *flags]
        subprocess.run(command, check=True, cwd=tmp_path, capture_output=True)
        ours.append(run_benchmark(Target(served.url), Workload(**given, tokenize_prompt=True)))
    theirs = list(map(json.loads, (tmp_path / "theirs.jsonl").read_text().splitlines()))
    for name in ("completed", "total_input_tokens", "total_output_tokens"):
        assert {getattr(run, name) for run in ours} == {run[name] for run in theirs}
    for name in ("output_throughput", "mean_ttft_ms", "mean_tpot_ms", "mean_e2e_latency_ms"):
        a, b = sorted(getattr(run, name) for run in ours), sorted(run[name] for run in theirs)
        print(name, *(f"{median(x):.1f} ({x[0]:.1f} to {x[-1]:.1f})" for x in (a, b)))
        noise = max(a[-1] - a[0], b[-1] - b[0], 0.03 * median(b))
        assert abs(median(a) - median(b)) <= noise


@pytest.fixture
def transformers_url(smollm):
    with transformers_serving("float32") as url:
        yield url


def test_transformers_serve_is_measured_from_its_address_alone(transformers_url):
    workload = Workload(num_prompts=6, max_concurrency=2, random_input_len=48, random_output_len=8)
    for backend in (None, "openai-chat"):
        record = run_benchmark(Target(transformers_url, backend), workload)
        assert (record.completed, record.token_count_source) == (6, "server")
        assert record.total_input_tokens == pytest.approx(6 * 48, rel=0.05)
        assert record.mean_tpot_ms > 0
