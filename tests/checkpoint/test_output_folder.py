"""Whenever a run is stopped or killed, its folder is whole or is free for the next run."""

import errno
import fcntl
import itertools
import os
import shutil
import signal
import sys
from contextlib import contextmanager

import pytest

from redline.checkpoint import output_folder
from redline.checkpoint.output_folder import new_checkpoint
from redline.spec.errors import CheckpointError

FILES = ["additional_chat_templates/a.jinja", "config.json", "model.safetensors"]
WHOLE = ["additional_chat_templates", *FILES]


def write(out):
    with new_checkpoint(out) as staging:
        for name in FILES:
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_text(name)


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@contextmanager
def before_each_line(action):
    """Calls `action` before each line of output_folder.py, except in its read-only scan."""

    def trace(frame, event, argument):
        code = frame.f_code
        if code.co_filename != output_folder.__file__ or "_contents" in code.co_qualname:
            return None
        if event == "line":
            action()
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def killed(tmp_path):
    """A folder as a run leaves it that is killed while it writes a shard."""
    with new_checkpoint(tmp_path / "live") as staging:
        for name in "shard-0", ".tmpAb12Cd":
            (staging / name).write_text("half")
        return shutil.copytree(tmp_path / "live", tmp_path / "killed")


def write_with_signals(out, number, first_line):
    """Sends the signal before every line from `first_line` on. Returns whether any was sent."""
    lines, sent = itertools.count(), []

    def send():
        if next(lines) >= first_line and signal.getsignal(number) is not unhandled:
            sent.append(number)
            signal.raise_signal(number)

    def unhandled(number, frame):
        raise AssertionError("the signal would have ended the process")

    previous = signal.signal(number, unhandled)
    try:
        with before_each_line(send):
            write(out)
        assert not sent, "an interrupted run reported success"
    except KeyboardInterrupt:
        pass
    finally:
        assert signal.signal(number, previous) is unhandled
    return bool(sent)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signals_from_any_moment_on_leave_all_or_nothing(tmp_path, number):
    outcomes = set()
    for line in itertools.count():
        out = tmp_path / str(line) / "out"
        if not write_with_signals(out, number, line):
            break
        outcomes.add(out.parent.exists())
        assert not out.parent.exists() or listing(out) == WHOLE
    assert outcomes == {False, True}


def test_a_run_killed_at_any_moment_has_finished_or_does_not_block_the_next(killed, tmp_path):
    states = {}

    def snapshot():
        lock = killed / "incomplete" / ".redline-lock"
        state = tuple(listing(killed)), lock.exists() and lock.read_bytes()
        if state not in states:
            states[state] = shutil.copytree(killed, tmp_path / str(len(states)))

    with before_each_line(snapshot):
        write(killed)
    assert len(states) > 8
    for out in states.values():
        if (out / "config.json").exists():
            with pytest.raises(CheckpointError, match="not empty"):
                write(out)
            assert set(WHOLE) <= set(listing(out))
        else:
            write(out)
            assert listing(out) == WHOLE


@pytest.mark.parametrize("name", ["notes.txt", "incomplete/notes.txt", "tokenizer.json"])
def test_a_users_file_beside_what_a_killed_run_left_is_kept(killed, name):
    (killed / name).write_text("mine")
    before = listing(killed)
    with pytest.raises(CheckpointError, match=f"it holds {name}"):
        write(killed)
    assert listing(killed) == before


def test_a_users_own_folder_or_link_called_incomplete_is_kept(killed, tmp_path):
    (linked := tmp_path / "linked").mkdir()
    (linked / "incomplete").symlink_to(killed / "incomplete")
    (own := tmp_path / "own" / "incomplete").mkdir(parents=True)
    (own / "config.json").write_text("mine")
    before = listing(tmp_path)
    for out in linked, own.parent:
        with pytest.raises(CheckpointError, match="not empty"):
            write(out)
    assert listing(tmp_path) == before


def test_a_file_added_during_a_run_that_fails_is_kept(tmp_path):
    with pytest.raises(KeyboardInterrupt), new_checkpoint(tmp_path / "out") as staging:
        (staging / "shard-0").write_text("half")
        (staging.parent / "notes.txt").write_text("mine")
        raise KeyboardInterrupt
    assert listing(tmp_path) == ["out", "out/notes.txt"]


def test_without_file_locks_a_run_works_but_removes_no_other_runs_files(killed, monkeypatch):
    def no_locks(file, operation):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    write(killed.with_name("new"))
    assert listing(killed.with_name("new")) == WHOLE
    with pytest.raises(CheckpointError, match="another"):
        write(killed)
    assert (killed / "incomplete" / "shard-0").exists()
