import subprocess
import sys

import psutil
import pytest

import redline
from redline.cli.main import main
from redline.spec.errors import CheckpointError, EngineError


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


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_under_standard_output_is_one_line():
    command = [sys.executable, "-m", "redline", "explain", "sglang serve --tp 2", "--gpu", "h100"]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2
    assert done.stderr == "redline explain: the output cannot be written: No space left on device\n"
