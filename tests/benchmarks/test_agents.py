import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest

from benchmarks import agents
from benchmarks.harness.agent_workloads import FLEET_CONTEXT, FLEET_SEED, Workloads
from benchmarks.harness.dialects import SGLANG
from benchmarks.harness.shapes import HYBRID, write_config
from redline.cli.flags import parse_settings
from redline.lab.bench.agents.drawn import draw_turns
from redline.spec.model_config import read_shape
from tests.lab.scripted import Script, ScriptedServer

TOKEN_BYTES = 12 * 2 * 2 * 256 * 2  # attention layers, K and V, heads, their size, bf16
STATE_BYTES = 36 * (64 * 128 * 128 * 4 + 3 * 12288 * 2)  # the delta nets' matrices and convolutions


@pytest.fixture
def planned(tmp_path):
    def planned(*words):
        options = agents.parse(list(words))
        write_config(tmp_path, options.weights, HYBRID, options.layers)
        sizes = agents.Sizes.of(read_shape(tmp_path), options.scale, options.mtp)
        return options, sizes, agents.plan_starts(options, sizes)

    return planned


def value(server, flag):
    return float(server.flags[server.flags.index(flag) + 1])


@pytest.mark.parametrize("layers", [48, 12])
@pytest.mark.parametrize("workload", ["overflow", "fit", "several"])
def test_both_servers_get_the_same_bytes(planned, workload, layers):
    options, sizes, [start] = planned(workload, "--layers", str(layers))
    ours, theirs = (
        make(options, sizes, start) for make in (agents.redline_server, agents.sglang_server)
    )
    pools = value(theirs, "--max-total-tokens") * TOKEN_BYTES
    pools += value(theirs, "--max-mamba-cache-size") * STATE_BYTES
    assert pools == pytest.approx(value(ours, "--max-total-tokens") * TOKEN_BYTES, rel=0.03)
    assert value(ours, "--hicache-size") == value(theirs, "--hicache-size") == 64 * layers / 48
    running = {"fit": 32, "overflow": 7, "several": 32}[workload]
    assert value(theirs, "--max-running-requests") >= running
    assert "--enable-linear-replayssm" not in theirs.flags
    assert parse_settings(ours.flags, "serve")["context_length"] == 131072


def test_sglang_has_state_slots_for_each_agent_whose_context_fits_on_the_device(planned):
    options, sizes, [start] = planned("fleet", "--mtp", "--device-gb", "55")
    server = agents.sglang_server(options, sizes, start)
    contexts = value(server, "--max-total-tokens") / 65_000
    assert contexts > 20 and value(server, "--max-mamba-cache-size") > 4.5 * contexts


@pytest.mark.parametrize("words", ["fit", "fit several", "fit overflow --one-start"])
def test_sglang_keeps_every_conversation_in_fit(planned, words):
    """On a GPU it lost three of the 16 with 95 state slots, and none with 160."""
    options, sizes, [start] = planned(*words.split())
    server = agents.sglang_server(options, sizes, start)
    assert value(server, "--max-mamba-cache-size") >= 160
    assert value(server, "--max-total-tokens") > 12_000 + 16 * (28_000 + 5 * (1500 + 230))


@pytest.mark.parametrize(("words", "layers"), [("overflow", 12), ("overflow --mtp", 12.5)])
def test_vllm_gets_the_same_bytes_too(planned, words, layers):
    options, sizes, [start] = planned(*words.split())
    ours, theirs = (
        make(options, sizes, start) for make in (agents.redline_server, agents.vllm_server)
    )
    device = value(ours, "--max-total-tokens") * TOKEN_BYTES * layers / 12
    assert value(theirs, "--kv-cache-memory-bytes") == pytest.approx(device, rel=0.01)
    assert value(theirs, "--kv-offloading-size") * 2**30 == pytest.approx(64e9)
    assert value(theirs, "--max-num-seqs") == value(ours, "--max-running-requests")
    assert any("synthetic" in flag for flag in theirs.flags) == options.mtp
    assert "--use-replayssm" in theirs.lacks
    unlimited = agents.vllm_server(options, sizes, start._replace(whole_card=True))
    assert "--kv-cache-memory-bytes" not in unlimited.flags


def test_overflows_cache_holds_half_of_its_conversations(planned):
    _, sizes, [start] = planned("overflow")
    conversations = (12_000 + 24 * (28_000 + 2 * 1730)) * TOKEN_BYTES + 24 * STATE_BYTES
    assert start.device_tokens * TOKEN_BYTES == pytest.approx(conversations / 2, rel=0.01)
    assert [sizes.overflowing(times * start.device_tokens) for times in (1, 2)] == [24, 48]


@pytest.mark.parametrize(
    ("words", "groups"),
    [
        ("", [["overflow", "behind", "host"], ["fit", "prompts", "single", "several", "fleet"]]),
        ("host behind overflow", [["overflow", "behind", "host"]]),
        ("fit behind", [["behind", "fit"]]),
        ("fit overflow --one-start", [["overflow", "fit"]]),
        ("fleet host --device-gb 20", [["host", "fleet"]]),
    ],
)
def test_workloads_that_can_share_a_start_do(planned, words, groups):
    assert [start.workloads for start in planned(*words.split())[2]] == groups


def test_the_fleet_has_the_whole_card_only_with_every_layer(planned):
    assert planned("fleet")[2][0].device_tokens is None
    assert planned("fleet", "--layers", "8")[2][0].device_tokens == pytest.approx(2.6e6, rel=0.01)


def test_the_fleets_first_turns_are_typical():
    def turns(seed, agents):
        drawn = (
            itertools.islice(draw_turns(seed, k, 1, FLEET_CONTEXT), 1, 9) for k in range(agents)
        )
        return np.array(
            [[(t.blocks[-1].tokens, t.max_tokens, min(t.wait, 30)) for t in own] for own in drawn]
        )

    usual, fleet = turns(0, 2000).mean((0, 1)), turns(FLEET_SEED, 56)
    for count, part in itertools.product((24, 40, 56), np.split(fleet, 2, axis=1)):
        assert part[:count].mean((0, 1)) == pytest.approx(usual, rel=0.15)


@pytest.mark.parametrize(("first", "tried"), [(2, [2, 4, 6]), (8, [8, 6, 4])])
def test_the_fleet_changes_until_the_verdict_does(monkeypatch, first, tried):
    def with_limit_of_four(self, job, count, earlier, measure=Workloads._measure):
        job, figures = measure(self, job, count, earlier)
        return job, figures | {"median_per_user_decode_throughput": 200 / count, "p90_ttft_ms": 1}

    monkeypatch.setattr(Workloads, "_measure", with_limit_of_four)
    with (
        ScriptedServer(Script(prefix_cache=True)) as server,
        httpx.Client(base_url=server.url) as client,
    ):
        runs = list(Workloads(client, SGLANG, 1000, 0.01).fleet(first, 2, 0.6))
    assert [(run["agents"], run["within_limits"]) for run in runs] == [(n, n <= 4) for n in tried]
    assert all(0.5 < run["ideal_cache_hit_rate"] < 1 for run in runs)


def test_a_ratio_is_against_the_best_peer_and_above_one_where_redline_is_better():
    def run(turns, ttft):
        return {"cases": {"fit": {"turn_throughput": turns, "p90_ttft_ms": ttft}}}

    peers = {"SGLang": run(2, 500), "vLLM": run(1, 400), "broken": {}}
    lines = agents.report({"Redline": run(3, 100), **peers})
    assert [line.split()[-1] for line in lines[2:4]] == ["1.50", "4.00"]


@pytest.mark.slow
def test_every_workload_runs_on_a_real_server(tiny_model):
    command = [sys.executable, "-m", "benchmarks.agents", "--no-peers", "--json", "--scale", "0.02"]
    command += ["--config", tiny_model("qwen3_5_moe") / "config.json", "--flags=--device cpu"]
    command += ["--agents", "2", "--step", "200", "--seconds", "2", "--host-gb", "0.5"]
    root, environment = Path(__file__).parents[2], os.environ | {"OMP_NUM_THREADS": "1"}
    ended = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    run = json.loads(ended.stdout)["runs"]["Redline"]
    cases = run["cases"]
    assert [start["host_gb"] for start in run["starts"]] == [0.5, 0.5]
    assert (cases["fit"]["completed"], cases["overflow"]["completed"]) == (16 * 5, 24 * 2)
    # A hit ends at a page's boundary, and these contexts have only about 14 pages.
    assert 0.85 < cases["fit"]["cache_hit_rate"] <= cases["fit"]["ideal_cache_hit_rate"] < 0.98
    assert cases["fleet of 2"]["cache_hit_rate"] > 0.7
    assert 0 < cases["behind"]["longest_pause_ms"] < 2 * cases["behind"]["long_ttft_ms"]
    assert cases["host"]["host_hit_rate"] > 0.9
    assert cases["overflow"]["cache_hit_rate"] > 0.85
    assert cases["overflow"]["host_hit_rate"] > cases["fit"]["host_hit_rate"] == 0
    assert cases["prompt of 120,000"]["ttft_ms"] > cases["prompt of 8,192"]["ttft_ms"]
    assert cases["32 that share 32,000"]["decode_throughput"] > 0
    assert ended.stderr.index("Redline, overflow: ") < ended.stderr.index("Redline, behind: ")
