import csv
import io

from tests.lab.compare.made_up import repeats, write_runs
from tests.lab.log_lines import decode, start_up

TRAFFIC = [decode(20, second, rate=second) for second in (10, 11, 500)]


def test_a_report_takes_runs_and_logs_together(printed, result, saved, tmp_path):
    files = write_runs(tmp_path / "runs.jsonl", repeats()), saved([*start_up(), *TRAFFIC])
    report = result("report", *files)
    assert len(report["sweeps"]) == 1 and report["logs"][0]["eager_lines"] == 3
    page = printed("report", *files, "--format", "html")
    assert 'id="runs"' in page and "eager-steps" in page and 'aria-label="Output"' in page


def test_a_logs_csv_is_its_timeline(printed, saved):
    rows = list(csv.DictReader(io.StringIO(printed("report", saved(TRAFFIC), "--format", "csv"))))
    assert [row["tokens_per_s"] for row in rows] == ["10.0", "11.0", "500.0"]


def test_a_logs_text_stays_text(printed, saved):
    log = saved([*start_up(model_path="<b>[x](y)"), *TRAFFIC], "=1+1.log")
    assert "&lt;b&gt;" in printed("report", log, "--format", "html")
    assert "\\<b\\>\\[x\\](y)" in printed("report", log)
    assert '"\'=1+1.log"' in printed("report", log, "--format", "csv")
