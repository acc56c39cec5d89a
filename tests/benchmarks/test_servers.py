import argparse
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import server, sweep
from benchmarks.harness.servers import Folders, Server, finish, first_token, run_servers
from benchmarks.harness.shapes import GLM, HYBRID, QWEN_FLASH, random_shape, write_config
from redline.spec.model_config import read_shape

ROOT = Path(__file__).parents[2]
OURS, PEER = Server("Redline", "", []), Server("SGLang", "", [], peer=True)
ROOMY = {"max_running_requests": 64, "max_total_num_tokens": 100_000}


def parse(*words):
    arguments = argparse.ArgumentParser()
    server.add_options(arguments)
    return arguments.parse_args(words, argparse.Namespace(no_peers=False))


def record(**changes):
    whole = {"max_concurrency": 10, "peak_in_flight": 10, "completed": 20, "failures": {}}
    whole |= {"total_output_tokens": 20 * sweep.NEW, "warnings": []}
    return dict.fromkeys(sweep._KEPT, 1) | whole | changes


def run_of(rates, peer):
    cases = {case: {"tokens_per_s": rate, "samples": [rate]} for case, rate in rates.items()}
    return {"peer": peer, "cases": cases}


@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGTERM])
def test_figures_outlive_a_later_failure_or_interruption(ending, capsys):
    def run(each, results):
        results["figure"] = 1
        if each.peer:
            if ending:
                signal.raise_signal(ending)
            raise RuntimeError("no memory")

    runs = run_servers([OURS, PEER], run)
    options = argparse.Namespace(json=True)
    if ending:
        with pytest.raises(SystemExit):
            finish(options, {}, runs, ["the table"])
    else:
        finish(options, {}, runs, ["the table"])

    printed = capsys.readouterr()
    ours, theirs = json.loads(printed.out)["runs"].values()
    assert (ours["figure"], theirs["figure"], "error" in ours) == (1, 1, False)
    assert theirs["error"] == ("interrupted" if ending else "RuntimeError: no memory")
    assert "the table" in printed.err


def test_the_next_server_runs_after_a_failure():
    def run(each, results):
        results["figure"] = {"other": 1}[each.name]

    runs = run_servers([PEER, PEER._replace(name="other")], run)
    assert ("error" in runs["SGLang"], runs["other"]["figure"]) == (True, 1)


def installed(folder, peer, *packages):
    """Returns the words that choose a peer whose interpreter has only these packages."""
    for package in peer, *packages:
        (folder / package).mkdir(parents=True, exist_ok=True)
        (folder / package / "__init__.py").touch()
    return f"--{peer}-python=PYTHONPATH={folder} {sys.executable} -S", "--peers", peer


def peers(model, *words):
    options = parse("--weights", "nvfp4", "--model", model, *words)
    return server.peer_servers(options, random_shape("nvfp4", model))


def test_sglang_gets_its_best_installed_settings_and_says_what_it_lacks(tmp_path):
    words = installed(tmp_path, "sglang", "humming", "sgl_kernel")
    servers = peers(HYBRID, *words)
    assert {
        each.name: ("humming" in each.flags, "--enable-linear-replayssm" in each.flags)
        for each in servers
    } == {
        "SGLang, Humming": (True, True),
        "SGLang, Humming, plain": (True, False),
        "SGLang, Marlin": (False, True),
        "SGLang, Marlin, plain": (False, False),
    }
    humming = servers[0]
    assert "flashinfer" in humming.flags
    assert any("FlashAttention-3" in each for each in humming.lacks)

    (tmp_path / "sgl_kernel" / "flash_ops.abi3.so").touch()
    [one] = peers(HYBRID, *words, "--sglang-experts=marlin", "--sglang-plain")
    assert "fa3" in one.flags and "--enable-linear-replayssm" in one.lacks
    [sparse] = peers(GLM, *words)
    assert "prefill graphs" in sparse.lacks


def test_vllm_runs_with_and_without_its_opt_in_kernel_and_says_what_it_lacks(tmp_path):
    words = installed(tmp_path, "vllm", "humming", "flashinfer")
    opted, plain = peers(QWEN_FLASH, *words, "--vllm-flags=--max-num-seqs 8")
    assert "--use-replayssm" in opted.flags and "--use-replayssm" not in plain.flags
    graphs = json.loads(opted.flags[opted.flags.index("--compilation-config") + 1])
    assert [max(sizes) for sizes in graphs.values()] == [64, 2048]
    assert opted.flags[-2:] == ["--max-num-seqs", "8"]
    assert [each for each in opted.lacks if "installed" in each] == [
        "its kernels in the CuTe DSL, since cutlass is not installed"
    ]
    assert plain.lacks == [*opted.lacks, "--use-replayssm"]
    assert dict(opted.python.variables) == {"PYTHONPATH": str(tmp_path)}


def test_each_peer_is_looked_for_in_its_own_interpreter(tmp_path):
    sglang, *_ = installed(tmp_path / "one", "sglang")
    vllm, *_ = installed(tmp_path / "other", "vllm")
    assert [each.name for each in peers(GLM, sglang, vllm)] == ["SGLang, Marlin", "vLLM"]
    assert [each.name for each in peers(GLM, sglang, vllm, "--peers", "vllm")] == ["vLLM"]
    with pytest.raises(SystemExit, match="cannot import vllm"):
        peers(GLM, sglang.replace("--sglang", "--vllm"), "--peers", "vllm")
    with pytest.raises(SystemExit, match="cannot run"):
        peers(GLM, f"--vllm-python={tmp_path}/missing", "--peers", "vllm")


def test_each_row_has_its_own_floor_and_the_peer_its_best_run():
    runs = {
        "Redline": run_of({"batch 1": 200, "prefill": 30}, peer=False),
        "Redline, FP8 dense": run_of({"batch 1": 300, "prefill": 30}, peer=False),
        "one": run_of({"batch 1": 100, "prefill": 20}, peer=True),
        "other": run_of({"batch 1": 150, "prefill": 10}, peer=True),
        "broken": {"peer": True, "error": "no memory"},
    }
    lines = server.report(runs, {"batch 1": 400, "prefill": 60}, {"batch 1": 500, "prefill": 60})
    assert [line.split()[-2] for line in lines if "floor" in line] == ["50.0%", "60.0%"]
    best = [line.split()[-2:] for line in lines if "best" in line]
    assert best == [["1.333", "1.500"], ["2.000", "1.500"]]
    assert [case["tokens_per_s"] for case in server.best_peer(runs).values()] == [150, 20]
    assert server.best_peer(runs, "one") == runs["one"]["cases"]


@pytest.mark.parametrize(
    ("changes", "limits", "fault"),
    [
        ({"completed": 19, "failures": {"HTTP 503": 1}}, {}, "1 of 20 requests failed: HTTP 503"),
        ({"total_output_tokens": 7}, {}, "7 of 2560 tokens came"),
        ({"peak_in_flight": 9}, {}, "at most 9 requests were in flight"),
        ({}, {"max_total_num_tokens": 1024}, "the server has room for only 4 requests"),
    ],
)
def test_a_faulty_point_is_shown_and_gets_no_ratio(changes, limits, fault):
    def table(theirs):
        points = {"Redline": sweep.judge(record(), 20, ROOMY), "SGLang": theirs}
        return sweep.report({name: {"points": {10: point}} for name, point in points.items()}, [10])

    assert table(sweep.judge(record(), 20, ROOMY))[2].split()[3::3] == ["1.00"] * 3
    lines = table(sweep.judge(record(**changes), 20, ROOMY | limits))
    assert lines[2].split()[3::3] == ["-"] * 3
    assert lines[-1] == f"! SGLang at 10: {fault}"


@pytest.mark.slow
def test_the_sweep_drives_a_real_server_to_each_concurrency(tiny_model, tmp_path):
    config = json.loads((tiny_model("qwen3_moe") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 512}))
    command = [sys.executable, "-m", "benchmarks.sweep", "--config", tmp_path / "config.json"]
    command += ["--concurrency", "1", "10", "--no-peers", "--json", "--flags=--device cpu"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    ended = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr

    points = json.loads(ended.stdout)["runs"]["Redline"]["points"]
    assert [point["peak_in_flight"] for point in points.values()] == [1, 10]
    assert [point["total_input_tokens"] for point in points.values()] == [4 * 128, 20 * 128]
    assert not any(point["faults"] for point in points.values())


@pytest.mark.slow
@pytest.mark.parametrize("route", ["/v1/completions", "/generate"])
def test_the_streams_benchmark_counts_every_token_of_a_real_server(tiny_model, route):
    command = [sys.executable, "-m", "benchmarks.streams", "--model", tiny_model("qwen3_moe")]
    command += ["--requests", "12", "--prompt", "16", "--new", "24", "--clients", "2"]
    command += ["--route", route, "--json", "--flags=--device cpu"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    result = json.loads(ended.stdout)
    assert result["tokens_per_s"] * result["seconds"] == pytest.approx(12 * 24)
    assert result["tokens_per_chunk"] >= 1 and result["distinct_endings"] > 1


@pytest.mark.slow
def test_the_headline_benchmark_measures_each_case_of_a_real_server(tmp_path, monkeypatch):
    """Its floors need a GPU, so this leaves them out. The model is tiny, and the lengths short."""
    for name, value in {"BATCHES": (1, 2), "PROMPT": 16, "LONG": 80, "PREFILL": 64}.items():
        monkeypatch.setattr(server, name, value)
    write_config(tmp_path, "bf16", layers=1)
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 8, "head_dim": 16}
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | sizes))
    ours, results = server.redline_server(parse("--flags=--device cpu"), read_shape(tmp_path)), {}
    with first_token(ours, Folders(tmp_path, tmp_path), results) as client:
        cases = server.measure(client, ours.dialect)
    assert [len(case["samples"]) for case in cases.values()] == [3, 1, 3]
    assert results["seconds"] > results["phases"]["weights"]
