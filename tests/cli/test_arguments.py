"""The lab's commands read the same kind of argument in the same way."""

import argparse

import pytest

from redline.cli.load_flags import add_load_flags, read_request
from redline.cli.main import main
from redline.lab.client.target import is_address
from tests.lab.compare.made_up import repeats, write_runs
from tests.lab.scripted import ScriptedServer


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("0.5s", 0.5), ("10m", 600), ("2H", 7200)]
)
def test_a_benchmarks_times_take_units(text, seconds):
    add_load_flags(parser := argparse.ArgumentParser())
    args = parser.parse_args(["--duration", text, "--request-timeout", text])
    [workload] = read_request(args).workloads()
    assert (workload.duration, workload.request_timeout) == (seconds, seconds)


@pytest.mark.parametrize("command", ["compare", "report"])
def test_flags_may_stand_between_the_files(tmp_path, capsys, command):
    a, b = write_runs(tmp_path / "a", repeats()), write_runs(tmp_path / "b", repeats(1.1))
    assert main([command, a, "--json", b]) == 0
    assert '"verdict": "better"' in capsys.readouterr().out
    assert main([command, a, "--jsno=sesame", b]) == 2
    assert capsys.readouterr().err.endswith("unknown flag --jsno; did you mean --json?\n")


@pytest.mark.parametrize("command", ["explain", "diff"])
def test_an_address_may_have_a_login_and_capitals(capsys, command):
    with ScriptedServer() as server:
        forms = f"me:sesame@127.0.0.1:{server.port}", f" HTTP://127.0.0.1:{server.port}/v1"
        assert main([command, *forms[: 1 + (command == "diff")]]) == 0
    out = capsys.readouterr().out
    assert server.url in out and "sesame" not in out


def test_files_and_commands_are_no_addresses():
    assert all(map(is_address, ["gpu-box:30000", "[::1]:80/v1", "localhost", "10.0.0.1"]))
    assert not any(map(is_address, ["runs.jsonl", "1.5", "a/b:1", "serve --dist-init-addr a:1"]))
