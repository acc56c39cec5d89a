import pytest

from redline.lab.bench.sweep import SweepRequest
from redline.lab.client.workload import Workload
from redline.lab.compare.live.replay import replay
from redline.lab.compare.runs.series import Series
from redline.spec.errors import SettingError
from tests.lab.compare.made_up import record

SWEEP = Series("old", [record(1, users, lengths=(99, 7), seed=5) for users in (1, 8, 1)])


def workload(users, count, **fields):
    recorded = {"random_input_len": 99, "random_output_len": 7, "seed": 5, "num_turns": 1}
    return Workload(max_concurrency=users, num_prompts=count, **recorded | fields)


def test_each_recorded_load_is_run_again():
    assert replay(SWEEP, SweepRequest()) == [workload(1, 16), workload(8, 32)]


def test_flags_win_over_the_record():
    request = SweepRequest({"seed": 6}, concurrencies=(8, 64))
    assert replay(SWEEP, request) == [workload(8, 32, seed=6), workload(64, None, seed=6)]


def test_a_printouts_lengths_come_from_its_totals():
    run = record(lengths=(610, 422), workload={}, dataset_name=None)
    (again,) = replay(Series("old", [run]), SweepRequest())
    assert (again.dataset_name, again.longest, again.num_prompts) == ("random", (610, 422), 32)


def test_a_dataset_that_the_record_lacks_is_asked_for():
    old = Series("old", [record(workload={}, dataset_name="sharegpt")])
    with pytest.raises(SettingError, match=r"cannot repeat the runs of old: .* --dataset-path"):
        replay(old, SweepRequest())
    assert replay(old, SweepRequest({"dataset_path": "s.json"}))[0].dataset_path == "s.json"
