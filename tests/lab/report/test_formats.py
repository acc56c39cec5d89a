import csv
import html
import io
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from redline.lab.compare.runs.files import RunFile
from redline.lab.compare.runs.series import split_series
from redline.lab.records import RunRecord
from redline.lab.report.axes import from_zero, logarithmic
from redline.lab.report.contents import build_report
from redline.lab.report.markdown import render_markdown
from redline.lab.report.page import render_page
from redline.lab.report.spreadsheet import render_comparisons_csv, render_runs_csv
from tests.lab.compare.made_up import record, repeats


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def rendered(report):
    return (
        MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(render_markdown(report))
    )


def test_the_csv_holds_each_run_in_full_precision(tuning_report):
    rows = rows_of(render_runs_csv(tuning_report))
    runs = [run for series in tuning_report.series for run in series.runs]
    assert [float(row["output_throughput"]) for row in rows] == [r.output_throughput for r in runs]
    assert (rows[-1]["series"], rows[-1]["warnings"]) == ("b", "server-queueing")


def test_the_csv_of_comparisons_keeps_negative_changes_as_numbers(tuning_report):
    row = rows_of(render_comparisons_csv(tuning_report))[1]
    assert (row["metric"], row["verdict"]) == ("mean_ttft_ms", "better")
    assert float(row["low"]) < float(row["change"]) < float(row["high"]) < 0


def test_no_text_in_a_csv_is_a_formula(hostile_report, active_text):
    for render in (render_runs_csv, render_comparisons_csv):
        cells = [cell for row in rows_of(render(hostile_report)) for cell in row.values()]
        assert f"'{active_text}" in cells
        assert not [cell for cell in cells if cell.startswith("=") or "\n" in cell]


def test_markdown_has_the_runs_the_verdicts_and_the_warnings(tuning_report):
    page = rendered(tuning_report)
    assert page.count("<table>") == 2 + 3 + 1
    assert "B is better than A (21 better)." in page
    assert "<td>setting: chunked_prefill_size</td>\n<td>256</td>\n<td>512</td>" in page
    assert "<code>server-queueing</code>" in page


def test_text_in_markdown_stays_text(hostile_report, active_text):
    page = rendered(hostile_report)
    assert not re.search("<(script|img|em|a)[ >]", page)
    assert page.count("<h1>") == 1
    assert f"<td>{active_text}</td>" in html.unescape(page)


def test_files_are_compared_with_the_first_and_a_run_counts_once(report_of):
    before = repeats()
    report = report_of(before=before, again=before, after=repeats(0.8))
    assert [(one.label, len(one.runs)) for one in report.series] == [("before", 5), ("after", 5)]
    assert [comparison.verdict for comparison in report.comparisons] == ["worse"]


def test_each_workload_is_a_curve_of_its_own(report_of):
    runs = [record(1, users, lengths=(read, 8)) for users in (64, 1, 8) for read in (16, 4096)]
    sweeps = report_of(runs=runs).sweeps
    assert [[case.load.concurrency for case in sweep.cases] for sweep in sweeps] == [[1, 8, 64]] * 2
    assert sweeps[1].label.endswith("(random, 4,096 in / 8 out)")


def absurd_run(rng):
    counts = "completed failed max_concurrency total_input_tokens total_output_tokens"
    figures = "request_rate output_throughput mean_e2e_latency_ms median_ttft_ms"
    return RunRecord(
        tag=rng.choice([None, "a", "b"]),
        **{name: rng.choice([None, 0, -1, 1, 64, 64, 10**400]) for name in counts.split()},
        **{name: rng.choice([None, 0, -1, 1e-8, 0.5, 7, 1e14, 1e300]) for name in figures.split()},
    )


@pytest.mark.parametrize("seed", range(25))
def test_runs_with_missing_or_absurd_figures_still_make_a_report(seed):
    rng = random.Random(seed)
    runs = [absurd_run(rng) for _ in range(1 + seed)]
    report = build_report([RunFile("runs", None, split_series(runs, "runs"), [])], "Report")
    assert not re.search(r"\b(nan|inf|None)\b", render_page(report) + render_markdown(report))
    assert 1 <= len(rows_of(render_runs_csv(report))) <= len(runs)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.floats(1e-9, 1e15), min_size=1, max_size=5))
def test_an_axis_holds_its_values_and_a_few_ticks(values):
    for axis in (from_zero(values), logarithmic(values), logarithmic(values, mark_values=True)):
        assert all(-1e-9 <= axis.share(value) <= 1 + 1e-9 for value in (*values, *axis.ticks))
        assert 1 <= len(axis.ticks) <= 13
