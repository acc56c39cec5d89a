import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from redline.cli.live import live_progress
from redline.cli.main import main
from redline.lab.client.progress import Progress
from tests.lab.runs import read_records
from tests.lab.scripted import Script, ScriptedServer

SMALL = "--random-input-len 16 --random-output-len 4 --num-prompts 4"
BENCH_SERVING_KEYS = {
    *("tag", "backend", "dataset_name", "request_rate", "max_concurrency", "sharegpt_output_len"),
    *("random_input_len", "random_output_len", "random_range_ratio", "server_info", "duration"),
    *(f"total_{name}_tokens" for name in ("input", "input_text", "input_vision", "output")),
    *(f"{name}_throughput" for name in ("request", "input", "output", "total")),
    *("completed", "total_output_tokens_retokenized", "concurrency", "accept_length"),
    *("max_output_tokens_per_s", "max_concurrent_requests", "p90_e2e_latency_ms", "p95_itl_ms"),
    *(
        f"{kind}_{name}_ms"
        for kind in ("mean", "median", "std", "p99")
        for name in ("e2e_latency", "ttft", "tpot", "itl")
    ),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def server():
    with ScriptedServer() as server:
        yield server


def bench(server, flags, *more):
    return main(["bench", "--base-url", server.url, *flags.split(), *more])


def test_a_sweep_prints_and_stores_the_same_runs(server, folder, capsys):
    assert bench(server, f"{SMALL} --max-concurrency 1,2 --json --tag t --goodput ttft:1e6") == 0
    document = json.loads(capsys.readouterr().out)
    stored = list(map(json.loads, (folder / "redline-runs.jsonl").read_text().splitlines()))
    assert document["runs"] == stored
    assert [(run["max_concurrency"], run["tag"], run["failed"]) for run in stored] == [
        (1, "t", 0),
        (2, "t", 0),
    ]
    assert stored[0].keys() >= BENCH_SERVING_KEYS | {"format_version", "seed", "workload"}
    assert "too-short" in {warning["code"] for warning in stored[0]["warnings"]}
    assert document["knee"]["users"] == 2


@pytest.mark.parametrize("verbose", ["", "--verbose"])
def test_a_sweep_leads_with_its_answer(server, capsys, verbose):
    assert bench(server, f"{SMALL} --max-concurrency 1,2,3,4 {verbose}") == 0
    out = capsys.readouterr().out
    assert out.count("Serving Benchmark Result") == 4 * bool(verbose)
    assert out.count("Warning [too-short]") == (4 if verbose else 1)
    if not verbose:
        verdict, _, header, *rows = out.splitlines()
        assert verdict.startswith("Serves ") and "tok/s" in header
        assert [row.split()[0] for row in rows[:4]] == ["1", "2", "3", "4"]


@pytest.mark.parametrize(("name", "tokens"), [("vllm-custom.jsonl", 7), ("prompts.txt", 256)])
def test_other_tools_datasets_are_sent(server, name, tokens):
    path = Path(__file__).parents[1] / "lab" / "cases" / name
    assert bench(server, "--num-prompts 2 --warmup-requests 0 --dataset-path", str(path)) == 0
    assert [served.tokens for served in server.served[-2:]] == [tokens] * 2


def test_the_printout_keeps_bench_servings_labels(server, capsys):
    flags = f"{SMALL} --host 0.0.0.0 --port {server.port} --request-rate inf --plot-throughput"
    assert (
        main(
            ["bench", *flags.split(), "--print-requests", "--gsp-ordered", "--dataset-name=random"]
        )
        == 0
    )
    out, err = capsys.readouterr()
    values = {
        label: value.strip() for label, _, value in (x.partition(":") for x in out.splitlines())
    }
    assert (values["Successful requests"], values["Total generated tokens"]) == ("4", "16")
    assert float(values["Output token throughput (tok/s)"]) > 0 < float(values["Mean TTFT (ms)"])
    assert "tok/s ####" in out
    assert "--print-requests has no effect" in err
    assert "--gsp-ordered has no effect on the random dataset" in err


def test_a_servers_text_stays_text_and_no_secret_is_kept(server, folder, capsys, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret-one")
    server.script = Script(
        api_key="secret-one",
        info={"api_key": "secret-two", "version": "\x1b[2J"},
        fault=lambda number: 500,
        message="\x1b[2J[bold] secret-one secret-three",
    )
    more = "--header", "X-Team=secret-three", "--extra-request-body", '{"api_key": "secret-four"}'
    assert bench(server, SMALL, *more) == 1
    shown = "".join(capsys.readouterr())
    assert r"\x1b[2J[bold]" in shown
    assert "\x1b" not in shown
    assert "secret-" not in shown + (folder / "redline-runs.jsonl").read_text()
    assert server.served[-1].headers["X-Team"] == "secret-three"


def test_a_cut_dataset_runs_with_a_warning(server, folder, capsys):
    (folder / "rows").write_bytes(b'\xef\xbb\xbf{"prompt": "a b", "max_tokens": 3}\r\n\r\n{"pro')
    assert bench(server, "--dataset-path rows --num-prompts 2 --salt 0") == 0
    assert "rows, line 3: cut short" in capsys.readouterr().out
    assert [(each.prompt, each.tokens) for each in server.served[-2:]] == [(["a", "b"], 3)] * 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-concurrency 1,0", "--max-concurrency must be from 1 to 60,000, not 0"),
        ("--max-concurrency 1,x", "takes values like 8 or 1,8,64, not '1,x'"),
        ("--num-prompts 1,000", "a comma separates values"),
        ("--num-prompts 1,2 --max-concurrency 1,2,3", "--num-prompts has 2 values for 3 runs"),
        ("--request-rate nan", "--request-rate must be from"),
        ("--random-range-ratio 2", "--random-range-ratio must be from 0 to 1"),
        ("--num-prompts 900000", "a run may hold"),
        ("--max-concurency 2", "did you mean --max-concurrency?"),
        ("--backend trt", "does not speak OpenAI's or SGLang's API"),
        ("--dataset-name mmmu", "is not supported; use one of random"),
        ("--dataset-name sharegpt", "needs --dataset-path"),
        ("--dataset-path nowhere", "nowhere cannot be read: No such file"),
        ("--goodput ttfb:5", "--goodput takes ttft, tpot, e2el"),
        ("--extra-request-body [1]", "must be a JSON object"),
        ('--extra-request-body {"n":2}', "may not set n"),
        ("--header nothing", "--header takes NAME=VALUE"),
        ("--gpu abacus", "--gpu abacus is not known"),
        ("--processes 0", "--processes must be from 1"),
        ("--output-file no/runs.jsonl", "there is no folder no"),
        ("--base-url ftp://user:hunter22@127.0.0.1", "'ftp://127.0.0.1' is not a server's address"),
    ],
)
def test_bad_input_is_one_line_before_any_request(server, folder, capsys, flags, message):
    assert bench(server, flags) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not server.served
    assert not list(folder.iterdir())


def test_an_unreachable_server_is_status_3(capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert main(["bench", "--port", str(closed.getsockname()[1])]) == 3
    assert "does not answer" in capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_the_finished_runs_and_leaves_no_sender(server, folder, number):
    reader, writer = os.pipe()

    def stall_the_second_run(number):
        if number == 4:
            os.write(writer, b".")
        return "stall" if number >= 4 else None

    server.script = Script(fault=stall_the_second_run)
    flags = f"{server.url} {SMALL} --max-concurrency 1,2 --warmup-requests 0 --json"
    with subprocess.Popen(
        [sys.executable, "-m", "redline", "bench", *flags.split()], stdout=subprocess.PIPE
    ) as process:
        os.read(reader, 1)
        [sender] = psutil.Process(process.pid).children()
        process.send_signal(number)
        document = json.load(process.stdout)
    os.close(reader)
    os.close(writer)
    assert (process.returncode, len(document["runs"]), document["complete"]) == (130, 1, False)
    assert [record.completed for record in read_records(folder / "redline-runs.jsonl")[0]] == [4]
    assert not sender.is_running()


def test_progress_is_drawn_in_a_terminal_and_each_note_once(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with live_progress("[run]") as report:
        report(Progress("running", note="[red]Picked"))
        report(Progress("running", note="[red]Picked"))
        report(Progress("running", 3, 8, 1, 2, 40))
    out, err = capsys.readouterr()
    assert (out, err.count("[red]Picked")) == ("", 1)
    assert "[run]" in err
    assert "3/8, 2 in flight, 1 failed" in err


def test_help_imports_nothing_that_is_slow():
    command = [sys.executable, "-X", "importtime", "-m", "redline", "bench", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--max-concurrency" in result.stdout
    assert not imported & {"torch", "numpy", "httpx", "aiohttp", "asyncio", "rich", "tokenizers"}
