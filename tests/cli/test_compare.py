"""Live runs here are too short to show a speed, so verdicts are tested on files."""

import json
import shlex
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from redline.cli.main import main
from tests.lab.compare.made_up import bench_serving_line, printout, record, repeats, write_runs
from tests.lab.runs import read_records
from tests.lab.scripted import Script, ScriptedServer

SHORT = "--max-concurrency 2 --num-prompts 2 --random-input-len 16 --random-output-len 4"
SCRIPTED = f"{shlex.quote(sys.executable)} -m tests.lab.scripted"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def compare(capsys):
    def compare(*sides, flags=""):
        status = main(["compare", *sides, *flags.split(), "--json"])
        out, err = capsys.readouterr()
        return status, json.loads(out) if out else None, err

    return compare


def prompts(server):
    return sorted(" ".join(one.prompt) for one in server.served if one.tokens == 4)


@pytest.mark.parametrize(
    ("b", "status", "verdict"),
    [(repeats(1.1), 0, "better"), (repeats(), 0, "same"), (repeats(0.9), 1, "worse")],
)
def test_the_status_and_the_rows_give_the_verdict(compare, tmp_path, b, status, verdict):
    result = compare(write_runs(tmp_path / "a", repeats()), write_runs(tmp_path / "b", b))
    row = result[1]["rows"][0]
    assert (result[0], result[1]["verdict"]) == (status, verdict)
    assert (row["concurrency"], row["metric"], row["verdict"]) == (8, "output_throughput", verdict)
    assert row["low"] < row["change"] < row["high"]


def test_a_printout_against_json_lines_is_one_run_a_side(compare, tmp_path):
    (tmp_path / "a.txt").write_text(printout())
    (tmp_path / "b.jsonl").write_text(bench_serving_line(1.5))
    status, result, err = compare("a.txt", "b.jsonl", flags="--rounds 3")
    row = result["rows"][0]
    assert (status, row["change"], row["low"]) == (3, pytest.approx(0.5, abs=1e-4), None)
    assert "one-run" in [warning["code"] for warning in result["warnings"]]
    assert err == "--rounds has no effect: every side is a file.\n"


def test_the_tags_of_one_file_are_sides(compare, tmp_path):
    runs = repeats(tag="base") + repeats(1.05, tag="tuned") + repeats(1.2, tag="best")
    path = write_runs(tmp_path / "runs", runs)
    _, result, _ = compare(path, flags="--margin 10% --metric mean_tpot_ms")
    assert [(row["side"], row["verdict"]) for row in result["rows"]] == [
        ("B", "same"),
        ("C", "better"),
    ]
    assert compare(f"{path}#best", f"{path}#base")[0] == 1


def test_the_terminal_shows_whole_figures_and_plain_text(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    b = repeats(1.25, server_version="[red]2\x1b[2J", settings={"chunked_prefill_size": 512})
    main(["compare", write_runs(tmp_path / "a", repeats()), write_runs(tmp_path / "b", b)])
    out = " ".join(capsys.readouterr().out.split())
    assert "Output throughput (tok/s) 689.6 862.0 +25.0% +24.6% to +25.4% better" in out
    assert r"version: server 1 [red]2\x1b[2J setting: chunked_prefill_size 256 512" in out
    assert "[several-differences]" in out
    assert out.startswith("B is better than A (7 better).")
    assert out.endswith("'same' means within 2%.")


def test_two_servers_get_the_same_prompts_by_the_same_route(compare):
    first = Script(prefix_cache=True, info={"chunked_prefill_size": 64})
    with ScriptedServer(first) as a, ScriptedServer(Script(sglang=False, prefix_cache=True)) as b:
        _, result, _ = compare(a.url, b.url, flags=f"{SHORT} --rounds 2 --warmup-requests 0")
    assert prompts(a) == prompts(b) and len(set(prompts(a))) == 4
    assert {one.route for one in a.served + b.served} == {"/v1/completions"}
    assert [route for route, _ in a.calls] == ["/flush_cache"] * 2
    assert (result["rows"][0]["paired"], result["rows"][0]["runs_a"]) == (True, 2)
    assert compare("redline-runs.jsonl")[1]["rows"] == result["rows"]


def test_a_live_side_repeats_the_work_of_a_file(compare, tmp_path):
    totals = {"completed": 3, "total_input_tokens": 48, "total_output_tokens": 12}
    line = bench_serving_line(random_input_len=16, random_output_len=4, **totals)
    (tmp_path / "old.jsonl").write_text(line)
    with ScriptedServer() as server:
        _, result, _ = compare("old.jsonl", server.url, flags="--rounds 1 --warmup-requests 0")
    assert [(len(one.prompt), one.tokens) for one in server.served] == [(16, 4)] * 3
    assert [one["name"] for one in result["differences"]] == ["client"]


def test_vary_starts_each_value_and_goes_on_past_one_that_fails(compare, tmp_path):
    before = set(psutil.Process().children())
    flags = f"--vary --tpot-ms=1,oops,2 {SHORT} --rounds 1 -o runs.jsonl --server-log log"
    status, result, err = compare(f"{SCRIPTED} --api-key sesame-1234", flags=flags)
    assert status == 3
    assert [side["label"] for side in result["sides"]] == ["--tpot-ms=1", "--tpot-ms=2"]
    assert [(one["side"], one["name"]) for one in result["differences"]] == [("C", "tpot_ms")]
    assert "B (--tpot-ms=oops): the command exited with status 2" in err
    assert "Serving on" not in err and (tmp_path / "log").read_text().count("Serving on") == 2
    assert "sesame" not in f"{result} {err} {(tmp_path / 'runs.jsonl').read_text()}"
    assert set(psutil.Process().children()) <= before


def test_a_signal_stops_the_server_and_keeps_the_finished_runs(tmp_path):
    (log := tmp_path / "log").touch()
    words = [SCRIPTED, "--vary", "ttft-ms=1,3600000", "--server-log", "log", *SHORT.split()]
    command = [sys.executable, "-m", "redline", "compare", *words]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as client:
        try:
            while log.read_text().count("Serving on") < 2:
                with pytest.raises(subprocess.TimeoutExpired):
                    client.wait(0.05)
            servers = psutil.Process(client.pid).children()
        finally:
            client.send_signal(signal.SIGTERM)
        assert "Added 1 run to" in client.stderr.read()
    assert client.returncode == 130
    assert servers and not any(server.is_running() for server in servers)
    assert len(read_records(tmp_path / "redline-runs.jsonl")[0]) == 1


def test_an_unreachable_side_costs_no_run(compare):
    with ScriptedServer() as a, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        status, result, _ = compare(a.url, f"127.0.0.1:{closed.getsockname()[1]}", flags=SHORT)
    assert (status, result, a.served) == (3, None, [])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "name two sides"),
        ("a", "one server only"),
        ("a true", "B: there is no file 'true'"),
        ("a 'no-such-program --port 1'", "no program 'no-such-program'"),
        ("a sweep", "no load in common"),
        ("a a --vary x=1,2", "--vary takes one launch command"),
        ("'true x' --vary x=1,2 --vary=--x=3,4", "names a flag twice"),
        ("'true x' --vary x=1,2 --vary y=1,2 --metric output_goodput", "needs limits"),
        ("'true x'" + "".join(f" --vary x{i}=1,2" for i in range(40)), "the limit is 4,096"),
        ("a a --budget soon", "takes a time like"),
        ("a a --budget nan", "--budget must be"),
        ("a a --metric mean_ttft", "did you mean mean_ttft_ms?"),
        ("a a --margin nan", "--margin must be"),
        ("a a --confidence 100", "--confidence must be"),
        ("a a --rounds 0", "--rounds must be"),
        ("a a --round-trip 1", "unknown flag --round-trip"),
        ("a 'sh -c true' -o nowhere/runs.jsonl", "no folder nowhere"),
        ("a 'sh -c true --port 0'", "--port 0"),
        ("a 'sh -c true'", "put --port {port} into"),
        ("'sh -c true' --vary x=1,2", "put {x} in it"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(compare, tmp_path, words, cause):
    write_runs(tmp_path / "a", [record()])
    write_runs(tmp_path / "sweep", [record(1, 1), record(1, 2)])
    status, result, err = compare(*shlex.split(words))
    assert (status, result) == (2, None)
    assert cause in err.splitlines()[-1]
    assert not (tmp_path / "redline-runs.jsonl").exists()
