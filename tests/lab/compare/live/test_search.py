import contextlib
import itertools
import json
import math
import random
import shlex
import sys
from functools import partial

import pytest

from redline.cli.main import main
from redline.lab.bench.sweep import SweepRequest
from redline.lab.compare.comparison import compare
from redline.lab.compare.criteria import Criteria
from redline.lab.compare.intervals import paired_change
from redline.lab.compare.live import rounds as rounds_module
from redline.lab.compare.live import search as search_module
from redline.lab.compare.live.outcome import describe
from redline.lab.compare.live.rounds import DEFAULT_STOPS, LiveSide, Rounds
from redline.lab.compare.live.search import Search
from redline.lab.compare.live.sides import read_sides
from redline.lab.errors import UnreachableError
from redline.spec.errors import SettingError
from tests.lab import tunable
from tests.lab.compare.made_up import record
from tests.lab.landscapes import LANDSCAPES, noisy, steady

# The cheapest full grid tries each setting once, and needs a second pass to give any interval.
GRID_TRIALS = 27


class Machine:
    """Searches servers that take no time. `speed(values)` is 0 for one that does not start."""

    def __init__(self, speed, seed=0, noise=steady, fields=lambda speed, users: {}):
        self.speed, self.noise, self.fields, self.rng = speed, noise, fields, random.Random(seed)
        self.starts, self.records, self.said = [], [], []

    @contextlib.contextmanager
    def open(self, values):
        self.starts.append(values)
        if not (speed := self.speed(values)):
            raise UnreachableError("out of memory")
        yield speed * self.noise(self.rng, len(self.starts))

    def measure(self, speed, workload, salt, title):
        users = workload.max_concurrency
        return record(speed, users, salt=salt, **self.fields(speed, users))

    def search(self, vary=tunable.VARY, metric="output_throughput", users=(8,), budget=math.inf):
        settings = read_sides(["true serve"], vary).sides
        sides = [
            LiveSide(
                one.label,
                partial(self.open, tuple(int(value.split("=")[1]) for value in one.values)),
                one.command.parts,
            )
            for one in settings
        ]
        given = {"random_input_len": 256, "random_output_len": 128, "goodput": {"ttft": 50}}
        request = SweepRequest(given, users)
        rounds = Rounds(
            sides,
            Criteria(metrics=(metric,), looks=len(DEFAULT_STOPS)),
            lambda target: request.workloads(),
            self.measure,
            lambda title, run: self.records.append(run),
            self.said.append,
            first_salt=1,
            deadline=budget,
            earlier=list(self.records),
        )
        search = Search(settings, rounds, request, "")
        search.run(DEFAULT_STOPS)
        self.final = compare(search.final.series, rounds.criteria)
        found, self.sections = describe(search, self.final)
        return found


def additive(values):
    """The best is a=1, b=2, c=0, at 1.43 times the first setting."""
    a, b, c = values
    return (1, 1.3, 1.15)[a] * (1, 0.9, 1.1)[b] * (1, 0.8, 0.9)[c]


def exact(rng, start):
    return 1


BEST = "--a=1 --b=2 --c=0"


def test_it_finds_the_best_of_27_in_under_half_as_many_trials():
    machines = [Machine(tunable.speeds(seed).get, seed) for seed in range(50)]
    found = [one.search()["best"] == tunable.best_label(i) for i, one in enumerate(machines)]
    starts = sum(len(one.starts) for one in machines)
    finals = sum(len(side.runs) for one in machines for side in one.final.sides.values())
    assert sum(found[:10]) >= 9 and sum(found) >= 45
    assert (starts - finals) / 50 < GRID_TRIALS / 2  # failed starts count as trials
    assert finals / 50 < 8


def test_the_gain_comes_from_fresh_runs_and_holds_the_true_one():
    machine = Machine(additive)
    found = machine.search()
    [row] = machine.final.rows
    assert (found["best"], found["launch"]) == (BEST, "true serve --a 1 --b 2 --c 0")
    assert row.paired and row.low < 0.43 < row.high
    trials, final = machine.records[:-6], machine.records[-6:]
    assert [
        run for side in machine.final.sides.values() for run in side.runs if run in trials
    ] == []
    assert not {run.salt for run in trials} & {run.salt for run in final}


def test_among_equal_settings_a_lucky_one_is_not_called_better():
    machines = [Machine(lambda values: 1, seed, noise=noisy) for seed in range(20)]
    best = [one.search(["a=0,1,2", "b=0,1"])["best"] for one in machines]
    assert sum(label not in (None, "--a=0 --b=0") for label in best) <= 1


def test_a_stays_if_it_is_the_best():
    machine = Machine(lambda values: 0.8 ** sum(values))
    assert machine.search()["best"] == "--a=0 --b=0 --c=0"
    assert machine.sections[0].title.startswith("Found nothing better than A")


def test_it_says_so_if_settings_were_left_untried():
    for vary, untried in (tunable.VARY, True), (["a=0,1", "b=0,1"], False):
        machine = Machine(lambda values: 0.8 ** sum(values))
        machine.search(vary)
        assert ("untried setting" in str(machine.sections[1].blocks[-1])) == untried


def test_a_latency_is_searched_for_its_lowest_at_every_load():
    machine = Machine(additive)
    assert machine.search(metric="mean_ttft_ms", users=(1, 8))["best"] == BEST
    assert [row.concurrency for row in machine.final.rows] == [1, 8]


def test_a_large_grid_needs_few_of_its_settings():
    machine = Machine(lambda values: 0.85 ** sum(value != 2 for value in values))
    found = machine.search([f"{name}=0,1,2,3" for name in "abcd"])
    assert found["best"] == "--a=2 --b=2 --c=2 --d=2"
    assert len(machine.starts) < 256 / 3


def test_a_setting_that_does_not_start_is_tried_once_even_if_it_is_the_first():
    machine = Machine(lambda values: additive(values) * (values[0] != 0))
    found = machine.search()
    failed = [values for values in machine.starts if not values[0]]
    assert found["best"] == BEST and len(failed) == len(set(failed))
    assert [one["error"] for one in found["settings"]].count("out of memory") == len(failed)
    assert "The first values failed" in machine.sections[0].blocks[-1]


def test_a_command_that_never_starts_ends_the_search_early():
    machine = Machine(lambda values: 0)
    with pytest.raises(UnreachableError, match=r"no setting has run.*out of memory"):
        machine.search()
    assert len(machine.starts) == 6


def test_a_winner_that_fails_in_the_final_gives_way_to_the_next():
    def speed(values):
        in_final = any("Confirming" in line for line in machine.said)
        return 0 if in_final and values == (1, 2, 0) else additive(values)

    machine = Machine(speed)
    found = machine.search()
    assert found["best"] not in (None, BEST, "--a=0 --b=0 --c=0")
    assert found["settings"][-1]["label"] == BEST


def test_a_setting_that_is_fast_by_failing_requests_does_not_win():
    machine = Machine(additive, noise=exact, fields=lambda speed, _: {"failed": 5 * (speed > 1.4)})
    found = machine.search()
    assert 1.25 < additive([int(word[-1]) for word in found["best"].split()]) < 1.4
    assert found["settings"][-1]["label"] == BEST
    assert "5 of its requests failed" in found["settings"][-1]["error"]


def test_a_winner_is_found_where_a_meets_the_limits_in_no_request():
    def goodput(speed, users):
        return {"output_goodput": 100 * speed * (speed > 1.1)}

    machine = Machine(additive, fields=goodput)
    assert machine.search(metric="output_goodput")["best"] == BEST
    assert (machine.final.verdict, machine.final.rows[0].change) == ("better", None)


def test_nothing_is_confirmed_if_no_setting_meets_the_limits():
    machine = Machine(additive, fields=lambda *_: {"output_goodput": 0.0})
    assert machine.search(metric="output_goodput")["launch"] is None


def test_a_metric_that_is_not_measured_costs_one_start():
    machine = Machine(additive)
    with pytest.raises(SettingError, match="do not measure output_tokens_per_joule"):
        machine.search(metric="output_tokens_per_joule")
    assert len(machine.starts) == 1


@pytest.mark.parametrize("budget", [6, 12, 14])
def test_the_budget_holds_and_leaves_time_for_the_final(monkeypatch, budget):
    machine = Machine(additive)
    for module in rounds_module, search_module:
        monkeypatch.setattr(module, "monotonic", lambda: len(machine.starts))
    machine.search(budget=budget)
    assert budget - 2 < len(machine.starts) <= budget
    assert machine.final.rows[0].runs_b >= min(budget // 4, 3)


@pytest.mark.parametrize("runs_before", [1, 2, 9, -7, -1])
def test_an_interrupted_search_resumes_and_repeats_no_stored_run(runs_before):
    whole, machine = Machine(additive, noise=exact), Machine(additive, noise=exact)
    expected = whole.search(users=(1, 8))
    calls, measure = itertools.count(), machine.measure

    def interrupted(*arguments):
        if next(calls) == runs_before % len(whole.records):
            raise KeyboardInterrupt
        return measure(*arguments)

    machine.measure = interrupted
    with pytest.raises(KeyboardInterrupt):
        machine.search(users=(1, 8))
    assert machine.search(users=(1, 8)) == expected
    assert [run.salt for run in machine.records] == [run.salt for run in whole.records]
    machine.starts.clear()
    assert (machine.search(users=(1, 8)), machine.starts) == (expected, [])


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("name", LANDSCAPES)
def test_on_any_landscape_the_interval_holds_the_true_gain(name):
    (draw, noise), tries = LANDSCAPES[name], []
    for seed in range(200):
        speeds = draw(random.Random(f"{name} {seed}"))
        machine = Machine(speeds.get, seed, noise)
        sizes = zip("abcde", max(speeds), strict=False)
        machine.search([f"{flag}={','.join(map(str, range(top + 1)))}" for flag, top in sizes])
        [row], labels = machine.final.rows, (side.label for side in machine.final.sides.values())
        a, b = (speeds[tuple(int(word[-1]) for word in label.split())] for label in labels)
        near = (b if row.change > 0 else a) >= 0.98 * max(speeds.values())
        wrong = {"better": b <= a, "worse": b >= a}.get(row.verdict, False)
        tries.append((near, wrong, not row.low <= b / a - 1 <= row.high, len(machine.starts)))
    near, wrong, missed, starts = map(sum, zip(*tries, strict=True))
    print(f"{name}: {near} near the best, {wrong} wrong, {missed} missed, {starts / 200} starts")
    assert wrong <= missed <= 16  # a rate of 5% gives more than 16 of 200 in one case of 40


@pytest.mark.slow
def test_the_finals_intervals_nearly_hold_if_each_start_has_one_of_two_speeds():
    rng, stops, missed = random.Random(0), search_module._FINAL_STOPS, 0
    for _ in range(50_000):
        a, b = (
            [rng.choice((0.9, 1)) * rng.lognormvariate(0, 0.004) for _ in range(16)] for _ in "ab"
        )
        changes = (paired_change(a[:stop], b[:stop], 0.05 / len(stops)) for stop in stops)
        missed += any(not change.low <= 0 <= change.high for change in changes)
    print(f"{missed / 50_000:.1%} missed")
    assert missed < 0.06 * 50_000


@pytest.fixture
def launched(tmp_path, monkeypatch, pytestconfig, capsys):
    """Searches real processes of the tunable server. Returns the output, and the starts so far."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))

    def launched(server, vary, flags):
        command = f"{shlex.quote(sys.executable)} -m tests.lab.tunable --starts starts {server}"
        load = "--max-concurrency 2 --num-prompts 2 --random-input-len 16 --warmup-requests 0"
        words = [f"--vary={one}" for one in vary] + f"{load} {flags}".split()
        main(["compare", command, *words])
        return capsys.readouterr().out, len((tmp_path / "starts").read_text().splitlines())

    return launched


def test_the_command_searches_an_openai_server_and_resumes_from_its_file(launched):
    flags = "--random-output-len 2 --goodput ttft:60000 --rounds 1 --margin 50"
    search = partial(launched, "--openai", ["a=0,2", "b=0,2"])
    text, starts = search(flags)
    assert "Tried 4 of 4 settings" in text and "Failed: --a=2 --b=2: the command exited" in text
    text, later = search(f"{flags} --json")
    found = json.loads(text)
    assert (found["search"]["metric"], found["rows"][0]["runs_b"]) == ("output_goodput", 1)
    assert later <= starts + 1  # a failed start leaves no record
    assert main(["report", "redline-runs.jsonl", "-o", "page.html"]) == 0


def test_ctrl_c_during_the_trials_shows_them_and_names_no_winner(monkeypatch, tmp_path, capsys):
    speeds = iter([1, 2])

    def run_benchmark(*arguments, **options):
        if (speed := next(speeds, None)) is None:
            raise KeyboardInterrupt
        return record(speed)

    monkeypatch.setattr("redline.lab.bench.run.run_benchmark", run_benchmark)
    started = contextlib.nullcontext(("http://127.0.0.1:1", None))
    monkeypatch.setattr("redline.lab.compare.live.servers.launched", lambda *_: started)
    flags = "--vary a=0,1 --vary b=0,1 --max-concurrency 8 --random-input-len 16 --json -o"
    assert main(["compare", "true serve", *flags.split(), str(tmp_path / "runs")]) == 130
    found = json.loads(capsys.readouterr().out)
    assert (found["search"]["best"], len(found["search"]["settings"])) == (None, 2)
    assert found["verdict"] == "inconclusive"


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_it_finds_the_best_of_27_real_processes(launched):
    found, before = [], 0
    for seed in range(10):
        text, starts = launched(f"--seed {seed}", tunable.VARY, "--random-output-len 32 --json")
        result = json.loads(text)
        trials = sum(one["trials"] + bool(one["error"]) for one in result["search"]["settings"])
        found.append(
            (result["search"]["best"] == tunable.best_label(seed), trials, starts - before)
        )
        before = starts
    print(found)
    right, _, starts = map(sum, zip(*found, strict=True))
    assert right >= 9 and starts / 10 < 2 * GRID_TRIALS / 2  # an interval needs two runs of each
