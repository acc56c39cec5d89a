import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from redline.lab.compare.runs.cases import split_cases
from redline.lab.compare.runs.files import read_file
from redline.lab.compare.runs.printout import read_printouts
from redline.lab.errors import FileError
from tests.lab.compare.made_up import (
    bench_serving_line,
    compared,
    printout,
    record,
    repeats,
    write_runs,
)

SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "blank lines": lambda text: ("\n \n" + text.replace("\n", "\n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.fixture(params=["redline", "bench_serving", "printout"])
def text(request, tmp_path):
    if request.param == "redline":
        write_runs(tmp_path / "made", [record(speed) for speed in (1, 1.1, 1.2)])
        return (tmp_path / "made").read_text()
    write = printout if request.param == "printout" else bench_serving_line
    return "".join(map(write, (1, 1.1, 1.2)))


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "runs").write_bytes(data if isinstance(data, bytes) else data.encode())
        side, warnings = read_file(str(tmp_path / "runs")).as_side()
        return side.runs, warnings

    return read


@pytest.fixture
def shared_logs(pytestconfig):
    folder = pytestconfig.rootpath.parent / "shared" / "logs"
    if not folder.is_dir():
        pytest.skip("the published results are not in ../shared/logs")
    return folder


@pytest.mark.parametrize("saved", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(read, text, saved):
    runs, _ = read(text)
    assert len(runs) == 3
    assert read(SAVED[saved](text)) == (runs, [])


def test_a_cut_last_run_is_left_out_with_a_warning(read, text):
    whole, _ = read(text)
    runs, (warning,) = read(text[:-60])
    assert (runs, warning.code) == (whole[:2], "damaged-file")
    assert "cut short" in warning.message


def test_copies_of_a_run_do_not_count_as_repeats(read, text):
    runs, (warning,) = read(text * 2)
    assert (len(runs), warning.code) == (3, "copied-runs")


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(0, 2 * len(printout())))
def test_a_printout_cut_anywhere_never_gives_a_wrong_figure(length):
    text = printout(1) + printout(2)
    tables, _ = read_printouts(text[:length])
    assert tables == read_printouts(text)[0][: len(tables)]


@pytest.mark.parametrize(
    "prefix", ["", "> ", "# ", "[12:00:01] ", "2026-01-01T00:00:00.1Z ", "job | "]
)
def test_a_printout_is_found_in_a_log(read, prefix):
    arguments = "Namespace(dataset_name='random', num_prompts=330, random_output_len=128, x=1)\n"
    log = f"{arguments}Warmup: done\n\x1b[32m{printout()}\x1b[0mConcurrency: 1\n"
    (run,), _ = read("".join(prefix + line for line in log.splitlines(keepends=True)))
    assert (run.output_throughput, run.max_output_tokens_per_s) == (682.67, 999)
    assert (run.max_concurrency, run.concurrency, run.request_rate) == (8, 7.9, None)
    assert (run.dataset_name, run.random_output_len, run.failed) == ("random", 128, 10)


def test_a_figure_with_a_comma_is_not_guessed(read):
    with pytest.raises(FileError, match="line 9 has '682,67'"):
        read(printout().replace("682.67", "682,67"))


def test_printouts_of_other_lengths_are_not_repeats(read):
    runs, _ = read(printout(1) + printout(1, tokens=4096) + printout(1.01))
    assert [len(case.runs) for case in split_cases(runs)] == [2, 1]


def test_bench_servings_server_info_gives_settings_and_no_secret(read):
    info = {"version": "0.5.9", "tp_size": 2, "api_key": "sk-sesame"}
    (run,), _ = read(bench_serving_line(server_info=info))
    assert (run.server_version, run.server_settings["tp_size"]) == ("0.5.9", 2)
    assert "sesame" not in repr(run)


def test_lengths_that_bench_serving_drew_are_pointed_out(read):
    line = bench_serving_line(random_range_ratio=0.0, total_output_tokens=320 * 64)
    (fixed, drawn), _ = read(bench_serving_line() + line)
    assert fixed.warnings == []
    assert "averaged 64 tokens, not 128" in drawn.warnings[0].message


def test_restarts_of_one_server_are_repeats(read):
    def line(start):
        state = {"effective_max_running_requests_per_dp": 4000 + start}
        info = {"random_seed": start, "max_total_num_tokens": start, "max_running_requests": None}
        return bench_serving_line(server_info=info | {"internal_states": [state]})

    runs, warnings = read(line(1) + line(2))
    assert (len(runs), warnings) == (2, [])


def test_the_time_that_a_start_took_does_not_set_servers_apart(read, tmp_path):
    starts = [{"model_path": "m", "startup_seconds": {"total": seconds}} for seconds in (6, 7)]
    runs, warnings = read("".join(bench_serving_line(server_info=info) for info in starts))
    assert ([run.server_settings for run in runs], warnings) == ([{"model_path": "m"}] * 2, [])
    stored = write_runs(tmp_path / "stored", [record(settings=start) for start in starts])
    assert len(read_file(stored).series) == 1


def test_runs_of_an_older_build_are_not_pooled_with_the_new(tmp_path):
    path = write_runs(tmp_path / "a#b", repeats(server_version="0.9", tag="old") + repeats())
    side, (warning,) = read_file(path).as_side()
    assert ({run.server_version for run in side.runs}, warning.code) == ({"1"}, "mixed-runs")
    for part in ("old", "1"):
        side, warnings = read_file(f"{path}#{part}").as_side()
        assert ([run.server_version for run in side.runs], warnings) == (["0.9"] * 5, [])
    with pytest.raises(FileError, match=r"has no part 'new'; it has 1 \(old, version 0.9\), 2"):
        read_file(f"{path}#new")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\n", "is empty"),
        ("Decode batch, #running-req: 1", "neither JSON Lines"),
        ('{"prompt": "hi"}', "line 1: not the record of a run"),
        ("# my runs\n" + bench_serving_line(), "line 1: not JSON"),
        (printout()[:200], "no finished run; .* cut short"),
        (json.dumps({"completed": 1, "comparison": {"side": 10**9}}), "damaged"),
    ],
)
def test_other_files_are_refused_with_the_cause(read, content, cause):
    with pytest.raises(FileError, match=cause):
        read(content)


def test_published_printouts(shared_logs):
    one, many = read_file(str(shared_logs / "bench-glm5-cookbook.txt")).series[0].runs
    assert (one.max_concurrency, one.output_throughput, one.accept_length) == (1, 117.96, 3.48)
    assert (many.max_concurrency, many.median_ttft_ms, many.p95_itl_ms) == (100, 21429.21, 86.01)


def test_published_json_lines(shared_logs):
    runs = read_file(str(shared_logs / "bench-2024-12-results.jsonl")).series[0].runs
    rows = compared(runs, runs).rows
    assert sum(row.decides for row in rows) == 6
    assert {row.change for row in rows} == {0}
    assert "median_ttft_ms" in {row.metric for row in rows}
    assert "rate-limited" in [warning.code for warning in runs[0].warnings]
