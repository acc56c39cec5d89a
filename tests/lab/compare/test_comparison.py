import pytest
from msgspec.structs import replace

from redline.lab.records import RunWarning
from tests.lab.compare.made_up import codes, compared, record, repeats


def verdicts(comparison):
    return {row.metric: row.verdict for row in comparison.rows}


@pytest.mark.parametrize(("speed", "verdict"), [(1.1, "better"), (0.9, "worse"), (1.002, "same")])
def test_the_verdict_is_about_b_for_rates_and_latencies_alike(speed, verdict):
    comparison = compared(repeats(), repeats(speed))
    changes = {row.metric: row.change for row in comparison.rows}
    assert set(verdicts(comparison).values()) == {verdict} == {comparison.verdict}
    assert changes["output_throughput"] == pytest.approx(speed - 1)
    assert changes["mean_ttft_ms"] == pytest.approx(1 / speed - 1)
    assert codes(comparison) == ["not-interleaved"]


def test_a_wider_margin_makes_a_small_gain_the_same():
    assert compared(repeats(), repeats(1.05), margin=0.1).verdict == "same"


def test_one_run_a_side_is_inconclusive_however_large_the_change():
    comparison = compared([record()], [record(3)])
    assert (comparison.verdict, codes(comparison)) == ("inconclusive", ["one-run"])


def test_a_gain_in_throughput_does_not_hide_a_loss_in_latency():
    b = [replace(run, p99_ttft_ms=run.p99_ttft_ms * 3) for run in repeats(1.2)]
    comparison = compared(repeats(), b)
    assert (verdicts(comparison)["output_throughput"], comparison.verdict) == ("better", "worse")
    assert compared(repeats(), b, metrics=("output_throughput",)).verdict == "better"


def test_more_rows_get_wider_intervals():
    def width(loads):
        sides = [[run for users in loads for run in repeats(1, users)] for _ in "ab"]
        row = compared(*sides).rows[0]
        return row.high - row.low

    assert width([1, 8, 64]) > 1.2 * width([1])


def test_loads_are_matched_and_the_rest_are_named():
    comparison = compared(repeats(1, 1) + repeats(1, 8), repeats(1, 64) + repeats(1, 8))
    assert {row.concurrency for row in comparison.rows} == {8}
    assert codes(comparison).count("unmatched-runs") == 2


def test_workloads_at_one_load_are_never_pooled():
    a = repeats(1) + repeats(0.5, lengths=(4096, 128))
    b = repeats(0.4, lengths=(4096, 128)) + repeats(1.1)
    changes = {row.workload: row.change for row in compared(a, b).rows if row.decides}
    assert changes == pytest.approx(
        {"random, 256 in / 128 out": 0.1, "random, 4,096 in / 128 out": -0.2}
    )


def test_a_server_that_drops_requests_is_not_better():
    comparison = compared(repeats(), repeats(2, completed=24, failed=8))
    assert {(row.verdict, row.reason) for row in comparison.rows} == {
        ("inconclusive", "requests failed")
    }
    assert comparison.undecided("B") == []


def test_at_a_fixed_request_rate_latency_decides():
    limited = {"request_rate": 1.0, "warnings": [RunWarning("rate-limited", "")]}
    sides = [repeats(speed, output_throughput=128.0, **limited) for speed in (1, 2)]
    comparison = compared(*sides)
    first, last = comparison.rows[0], comparison.rows[-1]
    assert (first.metric, first.decides, comparison.verdict) == (
        "mean_e2e_latency_ms",
        True,
        "better",
    )
    assert (last.metric, last.verdict) == ("output_throughput", "inconclusive")


def test_two_servers_that_both_wait_for_the_client_are_not_called_the_same():
    sides = [repeats(warnings=[RunWarning("client-bound", "")]) for _ in "ab"]
    assert {row.reason for row in compared(*sides).rows} == {"set by the client"}


def test_a_deciding_metric_that_was_not_measured_is_inconclusive():
    comparison = compared(repeats(), repeats(2), metrics=("output_goodput", "mean_tpot_ms"))
    assert (comparison.rows[0].reason, comparison.verdict) == ("not measured", "inconclusive")


def test_zero_means_not_measured():
    assert "median_itl_ms" not in verdicts(compared(repeats(), repeats(median_itl_ms=0.0)))
