from redline.lab.bench.knee import find_knee
from redline.lab.compare.runs.files import read_file
from redline.lab.records import RunRecord
from tests.lab.compare.made_up import write_runs


def point(users, step, **fields):
    rates = {"output_throughput": users / step, "per_user_throughput": 1 / step}
    return RunRecord(max_concurrency=users, completed=4 * users, **rates | fields)


def sweep(*limits, **fields):
    """A step takes 10 ms until 32 users fill it."""
    return [point(users, 0.01 * max(users / 32, 1), **fields) for users in limits]


def test_the_knee_is_where_throughput_stops_growing():
    knee = find_knee(sweep(1, 8, 32, 128))
    assert knee.summary == "Serves 32 users at 100.0 tok/s each (3,200 tok/s in all)."


def test_a_sweep_that_ends_too_soon_says_so():
    assert "may serve more" in find_knee(sweep(1, 8)).summary


def test_one_point_has_no_knee():
    assert find_knee(sweep(8, 8)) is None


def test_a_run_with_failures_is_never_the_knee():
    assert find_knee([*sweep(1, 8), *sweep(32, failed=1)]).users == 8


def test_with_latency_limits_the_knee_is_the_most_users_that_meet_them():
    runs = [*sweep(1, 64, goodput_share=0.95), *sweep(128, goodput_share=0.5)]
    assert find_knee(runs).users == 64
    assert find_knee(sweep(1, 8, goodput_share=0.5)) is None


def test_a_limit_that_was_not_reached_is_not_claimed():
    assert find_knee([*sweep(1), point(64, 0.01, peak_in_flight=16)]).users == 16


def test_bench_servings_totals_are_enough(tmp_path):
    totals = {"per_user_throughput": None, "total_output_tokens": 3200, "mean_e2e_latency_ms": 1e3}
    file = read_file(write_runs(tmp_path / "runs", [*sweep(1), point(8, 0.01, **totals)]))
    assert find_knee(file.series[0].runs).per_user_throughput == 100
