import csv
import io
import json
import signal
import socket
import subprocess
import sys
import threading

import pytest

from redline.cli.main import main
from tests.lab.verify.engine import Design, Engine

KEY = "sk-0123456789abcdef"
ACTIVE = f'=1+1"><script>x</script> *a* \x1b[2J {KEY}'
SHORT = ["--conversations", "1", "--long-context", "400", "--tokens", "1", "--seed", "1"]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The files of a run whose server writes markup, control codes and its key from batch 2."""
    folder = tmp_path_factory.mktemp("verify")
    design = Design(
        {"graph_buckets": [1, 2, 4], "api_key": KEY, "version": ACTIVE},
        exact=True,
        token=lambda engine, row, word: ACTIVE if engine.batch > 1 else word,
    )
    with pytest.MonkeyPatch.context() as patch, Engine(design, api_key=KEY) as engine:
        patch.chdir(folder)
        patch.setenv("OPENAI_API_KEY", KEY)
        patch.setattr(sys, "stdout", out := io.StringIO())
        flags = ["--max-concurrency", "2", "-o", "result.json", "--save-reference", "idle.json"]
        flags += ["--extra-request-body", '{"access_token": "hunter2hunter2"}']
        assert main(["verify", engine.url, *SHORT, *flags]) == 1
    (folder / "printed.txt").write_text(out.getvalue())
    next((folder / "redline-findings").iterdir()).rename(folder / "finding.json")
    return folder


def test_the_terminal_gets_the_verdict_and_a_command_that_replays_it(stored):
    printed = (stored / "printed.txt").read_text()
    assert (
        "Verdict: corrupt" in printed
        and "--replay redline-findings/changed-token-batch2" in printed
    )
    assert "\x1b" not in printed and "\\x1b[2J" in printed


def test_no_file_holds_a_key(stored):
    texts = [path.read_text() for path in stored.rglob("*.*")]
    assert len(texts) >= 4 and all("[hidden]" in text for text in texts)
    assert not any(KEY in text or "hunter2" in text for text in texts)


def test_the_result_has_the_keys_that_scripts_rely_on(stored):
    result = json.loads((stored / "result.json").read_text())
    wanted = {"verdict": "corrupt", "timeouts": 0, "errors": 0, "peak_batch": 2}
    assert result.items() >= (wanted | {"untested_buckets": [4], "format_version": 1}).items()
    assert result["corrupted"] == sum(finding["count"] for finding in result["findings"]) > 0


def test_a_report_draws_the_coverage_and_keeps_the_servers_text_as_text(stored, tmp_path):
    outputs = [tmp_path / f"report.{ending}" for ending in ("html", "md", "csv")]
    assert main(["report", str(stored / "result.json"), *(f"-o{path}" for path in outputs)]) == 0
    page, markdown, table = (path.read_text() for path in outputs)
    for tooltip in "Bucket 1: clean", "Bucket 2: corrupt", "Bucket 4: untested", "Batch 2: corrupt":
        assert f"<title>{tooltip}" in page
    assert "<script>" not in page + markdown and "&lt;script&gt;" in page
    assert "#### Verdict: corrupt" in markdown
    rows = [(row["target"], row["state"]) for row in csv.DictReader(io.StringIO(table))]
    assert rows == [("1", "clean"), ("2", "corrupt")]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--max-concurrency 0", "--max-concurrency must be from 1"),
        ("--duration soon", "a time like 90"),
        ("--duration nan", "--duration must be from"),
        ("--buckets 8,0", "sizes from 1"),
        ("--exact --standard content", "contradicts"),
        ('--extra-request-body {"temperature":1}', "must be greedy"),
        ("--exactly", "did you mean --exact?"),
        ("--against nothing.json", "no file, nor an address"),
        ("--against finding.json", "it is a finding"),
        ("--against printed.txt", "line 1: not JSON"),
        ("--replay result.json", "for `redline report`"),
        ("--replay missing.json", "cannot be read"),
        ("--replay finding.json --against idle.json", "cannot be combined"),
        ("--against idle.json --save-reference idle.json", "named twice"),
        ("-o nowhere/result.json", "no folder nowhere"),
        ("--findings idle.json", "takes a folder"),
        ("--server-log missing.log", "cannot be read"),
    ],
)
def test_bad_input_is_one_line_before_any_request(stored, monkeypatch, capsys, words, cause):
    monkeypatch.chdir(stored)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        assert main(["verify", f"127.0.0.1:{listener.getsockname()[1]}", *words.split()]) == 2
        with pytest.raises(BlockingIOError):
            listener.accept()
    out, err = capsys.readouterr()
    assert cause in err and (out, err.count("\n")) == ("", 1)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format_version":1', '"format_version":2', "upgrade redline"),
        ('"format_version":1,', "", "no format_version"),
        ('"api":"chat"', '"api":"generate"', "takes no prompts in the form"),
        ('"max_tokens":32', '"max_tokens":-1', "max_tokens must be"),
        ('"answers":[', '"answers":[[],', "an answer to each"),
        ('"text":"The', '"text":"A', "changed after it was saved"),
        ('"asked":32', '"asked":NaN', "holds NaN"),
        ('"task":"filler"', '"task":"\\ud800"', "surrogates"),
        ('"prompt":[', '"prompt":[' + "[" * 70 + "]" * 70 + ",", "nested more than 64"),
    ],
    ids=lambda text: text[:20],
)
def test_a_damaged_reference_is_refused_with_its_cause(stored, tmp_path, capsys, old, new, cause):
    (path := tmp_path / "idle.json").write_text(
        (stored / "idle.json").read_text().replace(old, new)
    )
    with Engine() as engine:
        assert main(["verify", engine.url, "--against", str(path)]) == 2
    assert cause in capsys.readouterr().err


def test_a_server_that_is_not_there_gives_status_3_and_needs_no_torch():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        code = (
            "import sys; from redline.cli.main import main; "
            f"print(main(['verify', '127.0.0.1:{port}']), 'torch' in sys.modules)"
        )
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "3 False\n" and "does not answer" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_prints_what_was_found_so_far(number):
    loaded = threading.Event()
    # The smaller batches are done by then.
    design = Design(exact=True, hangs=lambda engine: len(engine.rows) >= 5 and not loaded.set())
    with Engine(design) as engine:
        command = [sys.executable, "-m", "redline", "verify", engine.url, *SHORT, "--json"]
        with subprocess.Popen([*command, "--max-concurrency", "8"], stdout=subprocess.PIPE) as run:
            assert loaded.wait(300)
            run.send_signal(number)
            result = json.loads(run.stdout.read())
    assert (run.returncode, result["verdict"]) == (130, "inconclusive")
    assert result["reasons"][0] == "The run was interrupted." and result["compared"] > 0
