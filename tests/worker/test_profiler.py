"""A profile's limits, and where its files go."""

import gzip
import json
import stat
import tempfile

import pytest
import torch

from redline.spec.messages import StartProfile, StopProfile
from redline.worker import profiler as profiler_module
from redline.worker.profiler import Profiler


@pytest.fixture
def root(tmp_path):
    return tmp_path / "profiles"


@pytest.fixture
def profiler(monkeypatch, tmp_path):
    monkeypatch.setattr(profiler_module, "_CHECK_SECONDS", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))  # so that using it fails
    announced = []
    profiler = Profiler(False, lambda message: announced.append(message.is_busy))
    profiler.announced = announced
    yield profiler
    profiler.stop()


def start(profiler, root, name="a.gz", **fields):
    return profiler.handle(StartProfile(str(root), str(root / name), **fields))


def test_a_profile_ends_after_its_steps_and_leaves_one_file_in_a_private_folder(profiler, root):
    assert start(profiler, root, "traces/a.gz", skipped_steps=1, steps=2) == ""
    for _ in range(5):
        torch.ones(1).neg()
        profiler.stepped()
    events = json.loads(gzip.decompress((root / "traces/a.gz").read_bytes()))["traceEvents"]
    assert sum(event["name"] == "aten::neg" for event in events) == 2
    assert [path.name for path in root.rglob("*")] == ["traces", "a.gz"]
    assert stat.S_IMODE(root.stat().st_mode) == 0o700
    assert profiler.announced == [True, False] * 2 and profiler.poll() is None
    assert "traces/a.gz" in profiler.handle(StopProfile())


@pytest.mark.parametrize(("limit", "value"), [("_MAX_SECONDS", 0), ("_MAX_MEMORY_BYTES", -(2**40))])
def test_a_profile_without_steps_is_written_at_a_limit(profiler, root, monkeypatch, limit, value):
    monkeypatch.setattr(profiler_module, limit, value)
    assert start(profiler, root) == ""
    profiler.poll()
    assert (root / "a.gz").exists() and profiler.poll() is None


def test_a_profile_that_never_reaches_its_first_step_expires(profiler, root, monkeypatch):
    monkeypatch.setattr(profiler_module, "_MAX_SECONDS", 0)
    assert start(profiler, root, "deep/a.gz", skipped_steps=10**9) == ""
    assert "already" in start(profiler, root)
    profiler.poll()
    assert not list(root.iterdir()) and start(profiler, root) == ""


@pytest.mark.parametrize("limit", ["_MAX_TRACES", "_MAX_DISK_BYTES"])
def test_traces_on_disk_are_bounded_and_none_is_deleted(profiler, root, monkeypatch, limit):
    monkeypatch.setattr(profiler_module, limit, 1)
    assert start(profiler, root) == profiler.stop() == ""
    assert "move some out of" in start(profiler, root, "b.gz")
    (root / "a.gz").unlink()
    assert start(profiler, root, "b.gz") == ""


def test_a_link_that_appears_during_the_profile_is_not_followed(profiler, root, tmp_path):
    assert start(profiler, root, "traces/a.gz") == ""
    (root / "traces").symlink_to(tmp_path)
    assert "--profile-dir" in profiler.stop()
    assert list(tmp_path.iterdir()) == [root] and list(root.iterdir()) == [root / "traces"]


def test_a_folder_that_cannot_be_written_is_refused_at_the_start(profiler, root):
    root.touch()
    assert "--profile-dir" in start(profiler, root)
