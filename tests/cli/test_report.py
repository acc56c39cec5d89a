import json

import pytest

from redline.cli.main import main
from tests.lab.compare.made_up import printout, repeats, write_runs


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_runs(tmp_path / "a.jsonl", repeats())
    write_runs(tmp_path / "b.jsonl", repeats(1.05))
    (tmp_path / "notes.md").write_text(printout() + printout(2)[:300])


def test_each_file_gets_the_format_of_its_ending(tmp_path, capsys):
    assert main(["report", "a.jsonl", "-o", "r.HTML", "notes.md", "-o", "r.csv", "-o", "r.md"]) == 0
    out, err = capsys.readouterr()
    starts = [(tmp_path / name).read_text()[:9] for name in ("r.HTML", "r.csv", "r.md")]
    assert (starts, out) == (["<!doctype", '"series",', "# Benchma"], "")
    assert "cut short" in err and "cut short" in (tmp_path / "r.HTML").read_text()


def test_without_a_file_it_prints_markdown(capsys):
    assert main(["report", "a.jsonl", "b.jsonl", "--title", "Chunks", "--table", "runs"]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("# Chunks\n") and "B is better than A" in out
    assert "--table has no effect" in err


def test_a_report_of_compares_json_has_the_same_verdicts(tmp_path, capsys):
    main(["compare", "b.jsonl", "a.jsonl", "--margin", "8%", "--json"])
    (tmp_path / "result.json").write_text(printed := capsys.readouterr().out)
    assert main(["report", "result.json", "--json"]) == 0
    (comparison,) = json.loads(capsys.readouterr().out)["comparisons"]
    assert (comparison["verdict"], comparison["rows"]) == ("same", json.loads(printed)["rows"])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("notes.md -o notes.md", "holds the runs"),
        ("a.jsonl -o b.jsonl --format html", "looks like a file of runs"),
        ("a.jsonl missing.jsonl -o r.html", "missing.jsonl cannot be read"),
        ("a.jsonl -o r.pdf", "must end in"),
        ("a.jsonl -o r.csv --format html", "contradicts"),
        ("a.jsonl -o r.html -o nowhere/r.csv", "no folder nowhere"),
        ("a.jsonl -o r.csv --table comparisons", "needs two servers"),
        ("a.jsonl --format csv --json", "needs a file"),
    ],
)
def test_bad_input_writes_and_changes_nothing(tmp_path, capsys, words, cause):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(["report", *words.split()]) == 2
    assert cause in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
