import os
import subprocess
import sys

import psutil
import pytest

import redline
from redline.cli.main import main
from redline.spec.errors import CheckpointError, EngineError
from tests.lab.compare.made_up import repeats, write_runs
from tests.lab.scripted import ScriptedServer


def test_help_lists_the_commands(capsys):
    assert main(["--help"]) == 0
    assert {"serve", "quantize", "tune", "selftest"} <= set(capsys.readouterr().out.split())


def test_the_version_is_printed(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"redline {redline.__version__}\n"


@pytest.mark.parametrize(("argv", "hint"), [([], "usage:"), (["serv"], "did you mean serve?")])
def test_a_missing_or_misspelt_command_is_bad_input(capsys, argv, hint):
    assert main(argv) == 2
    assert hint in capsys.readouterr().err


@pytest.mark.parametrize(("kind", "status"), [(CheckpointError, 2), (EngineError, 1)])
def test_an_error_is_one_line_and_a_status(capsys, monkeypatch, kind, status):
    def fail(*given):
        raise kind("two\nlines")

    monkeypatch.setattr("redline.api.server.serve", fail)
    before = set(psutil.Process().children())
    assert main(["serve"]) == status
    assert set(psutil.Process().children()) <= before  # the core had been started
    assert capsys.readouterr().err == "redline serve: two lines\n"


def test_neither_the_package_nor_the_http_process_imports_torch():
    code = (
        "import sys, redline, redline.cli.serve, redline.api.server; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def status_without_a_reader(monkeypatch, *words):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        return main(list(map(str, words)))


@pytest.mark.parametrize("form", [[], ["--json"]])
@pytest.mark.parametrize("command", ["compare", "report"])
def test_a_reader_that_leaves_early_changes_no_status(monkeypatch, tmp_path, command, form):
    files = write_runs(tmp_path / "a", repeats()), write_runs(tmp_path / "b", repeats(1.1))
    assert status_without_a_reader(monkeypatch, command, *files, *form) == 0


def test_a_sweep_outlives_its_reader(monkeypatch, tmp_path):
    runs = tmp_path / "runs.jsonl"
    flags = "--random-input-len 8 --random-output-len 2 --num-prompts 1,2 --max-concurrency 1,2"
    with ScriptedServer() as server:
        status = status_without_a_reader(
            monkeypatch, "bench", server.url, *flags.split(), "-o", runs
        )
    assert (status, len(runs.read_text().splitlines())) == (0, 2)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_under_standard_output_is_one_line():
    command = [sys.executable, "-m", "redline", "explain", "sglang serve --tp 2", "--gpu", "h100"]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2
    assert done.stderr == "redline explain: the output cannot be written: No space left on device\n"
