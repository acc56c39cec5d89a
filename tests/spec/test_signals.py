import asyncio
import importlib
import os
import signal

import pytest

from redline.cli.main import main
from redline.spec.files import write_atomically
from redline.spec.signals import StopSignals


@pytest.fixture
def on_sigterm():
    """Sets SIGTERM's handler for one test. The first one keeps a failure from ending pytest."""
    previous = signal.signal(signal.SIGTERM, lambda number, frame: None)
    yield lambda handler: signal.signal(signal.SIGTERM, handler)
    signal.signal(signal.SIGTERM, previous)


@pytest.mark.parametrize("command", ["bench", "compare", "report", "tune", "verify"])
def test_sigterm_in_the_middle_of_a_write_leaves_only_the_old_file(
    command, tmp_path, monkeypatch, on_sigterm
):
    (file := tmp_path / "file").write_bytes(b"old")
    module = importlib.import_module(f"redline.cli.{command}")
    monkeypatch.setattr(module, "main", lambda argv: write_atomically(file, b"new") or 0)
    monkeypatch.setattr(os, "fsync", lambda descriptor: signal.raise_signal(signal.SIGTERM))
    assert main([command]) == 130
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_an_event_loop_is_cancelled_as_by_ctrl_c(on_sigterm):
    cancelled = []

    async def work():
        signal.raise_signal(signal.SIGTERM)
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            cancelled.append(True)
            raise

    with (
        pytest.raises(KeyboardInterrupt),
        StopSignals(signal.SIGTERM) as stop,
        stop.interruptible(),
    ):
        asyncio.run(work())
    assert cancelled


def test_a_second_signal_does_not_cut_the_clean_up_short(on_sigterm):
    with (
        pytest.raises(KeyboardInterrupt),
        StopSignals(signal.SIGTERM) as stop,
        stop.interruptible(),
    ):
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            signal.raise_signal(signal.SIGTERM)  # `timeout` sends two
            cleaned_up = True
    assert cleaned_up


def test_a_swallowed_interrupt_disables_no_later_one_and_is_raised_at_the_end(on_sigterm):
    with (
        pytest.raises(KeyboardInterrupt),
        StopSignals(signal.SIGTERM) as stop,
        stop.interruptible(),
    ):
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGTERM)


def test_a_signal_that_was_ignored_stays_ignored(on_sigterm):
    on_sigterm(signal.SIG_IGN)
    with StopSignals(signal.SIGTERM):
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_IGN
