import itertools

import pytest

from redline.lab.compare.comparison import compare
from redline.lab.compare.wording import conclusion
from redline.lab.errors import UnreachableError
from tests.lab.compare.made_up import record, rounds_of


def watch(hosts="ab", speed=lambda host: 1.0, stops=(2,), **options):
    calls = []

    def measure(host, workload, salt):
        assert workload.flush_cache
        calls.append((host, workload.max_concurrency, salt))
        return record(speed(host), workload.max_concurrency)

    rounds = rounds_of(measure, hosts, stops=stops, **options)
    rounds.run(stops)
    return calls, rounds


def order(calls):
    return " ".join(f"{host}{users}" for host, users, _ in calls)


def test_running_servers_take_turns_at_each_load_and_swap_places():
    assert order(watch(users=(1, 8))[0]) == "a1 b1 a8 b8 b1 a1 b8 a8"


def test_a_launched_server_runs_the_whole_sweep_at_each_start():
    calls, _ = watch("abc", users=(1, 8), launched=True)
    assert order(calls) == "a1 a8 b1 b8 c1 c8 c1 c8 b1 b8 a1 a8"


@pytest.mark.parametrize("launched", [False, True])
def test_sides_get_the_same_prompts_and_no_side_gets_any_twice(launched):
    calls, _ = watch(users=(1, 8), stops=(4,), launched=launched)
    a, b = ([salt for host, _, salt in calls if host == side] for side in "ab")
    assert a == b
    assert len(set(a)) == 8


def test_a_server_compared_with_itself_gets_no_prompt_twice():
    calls, _ = watch("aa")
    assert len({salt for _, _, salt in calls}) == 4


def test_rounds_end_at_the_first_stop_with_a_verdict():
    clear, _ = watch(speed=lambda host: 2 if host == "b" else 1, stops=(4, 8, 16))
    noise = itertools.cycle([1, 1.3, 0.8])
    unclear, _ = watch(speed=lambda host: next(noise), stops=(4, 8, 16))
    assert (len(clear), len(unclear)) == (8, 32)


@pytest.mark.parametrize("launched", [False, True])
def test_only_undecided_sides_and_loads_get_more_rounds(launched):
    noise = itertools.cycle([1, 1.3, 0.8])

    def measure(host, workload, salt):
        users = workload.max_concurrency
        return record(next(noise) if (host, users) == ("c", 8) else 1, users)

    rounds = rounds_of(measure, "abc", users=(1, 8), launched=launched)
    rounds.run((4, 8))
    rows = [row for row in compare(rounds.series, rounds.criteria).rows if row.decides]
    assert [len(series.runs) for series in rounds.series] == [12, 8, 12]
    assert [(row.paired, row.runs_a, row.verdict) for row in rows] == [
        *[(True, 4, "same")] * 3,
        (True, 8, "inconclusive"),
    ]


def test_a_likely_loss_in_another_metric_gets_more_rounds():
    slowdowns = itertools.cycle([2.2, 3, 4.1, 2.9])

    def measure(host, workload, salt):
        return record(2, mean_tpot_ms=10 * next(slowdowns)) if host == "b" else record()

    results = []
    for stops in ((4,), (4, 8, 16)):
        rounds = rounds_of(measure)
        rounds.run(stops)
        results.append(compare(rounds.series, rounds.criteria))
    assert conclusion(results[0], "B").endswith("1 inconclusive). Mean TPOT may be worse.")
    assert (results[1].verdict, results[1].rows[0].runs_b) == ("worse", 8)


def test_a_side_that_fails_is_left_out_and_the_others_go_on():
    def speed(host):
        if host == "b":
            raise UnreachableError("out of memory")
        return 1

    calls, rounds = watch("abc", speed)
    comparison = compare(rounds.series, rounds.criteria)
    assert [(one.code, one.message) for one in rounds.warnings] == [
        ("side-failed", "B (b): out of memory")
    ]
    assert order(calls).count("b") == 1
    assert {row.side for row in comparison.rows} == {"C"}


def test_a_run_without_a_success_ends_the_comparison_and_is_kept():
    rounds = rounds_of(lambda *_: record(completed=0, failed=32, failures={"HTTP 500": 32}))
    with pytest.raises(UnreachableError, match=r"A \(a\): every request failed: HTTP 500"):
        rounds.run((4,))
    assert [len(series.runs) for series in rounds.series] == [1, 0]


def test_after_an_interruption_only_whole_rounds_count():
    speeds = iter([1, 2, 2, 1, 50])

    def measure(*_):
        if (speed := next(speeds, None)) is None:
            raise KeyboardInterrupt
        return record(speed)

    rounds = rounds_of(measure)
    with pytest.raises(KeyboardInterrupt):
        rounds.run((4,))
    row = compare(rounds.series, rounds.criteria).rows[0]
    assert (row.paired, row.runs_a, row.runs_b, row.change) == (True, 2, 2, pytest.approx(1))
