"""A rank that fails takes the group down with it, and is named."""

import os
import signal
import threading
import time
from contextlib import closing

import psutil
import pytest

from redline.engine.executor import multiproc, start_watch
from redline.engine.launch import prepare
from redline.engine.process.handle import start_core_thread
from redline.models.decoder import Decoder
from redline.spec.messages import Failed, Ping, Ready
from redline.worker.base import Worker
from tests.engine.front import Front, submit
from tests.engine.test_hybrid import COMMON
from tests.parallel.test_layouts import QWEN


def on_rank_one(owner, name, fault):
    original = getattr(owner, name)

    def faulty(self, *arguments):
        if ranks_in(self, arguments).info.rank == 1:
            fault()
        return original(self, *arguments)

    setattr(owner, name, faulty)


def ranks_in(self, arguments):
    return (arguments[1] if isinstance(self, Worker) else self).ranks


def hang_in_a_step():
    on_rank_one(Decoder, "forward", threading.Event().wait)


def raise_in_a_step():
    on_rank_one(Decoder, "forward", lambda: 1 / 0)


def die_while_loading():
    on_rank_one(Worker, "__init__", lambda: os._exit(7))


def stop_before_loading():
    os.kill(os.getpid(), signal.SIGSTOP)


@pytest.fixture
def start(divisible, zygote):
    def start(prepare_rank=None, **settings):
        zygote.prepare = prepare_rank
        launch = prepare({"model": divisible(QWEN), **COMMON, **settings})
        return closing(start_core_thread(launch))

    yield start
    for rank in zygote.ranks:
        rank.wait(10)  # none is left, not even a stopped one


@pytest.fixture
def short_watchdog(monkeypatch):
    """Gives up on a step after a second. However busy the machine, a live rank then answers."""
    monkeypatch.setattr(multiproc, "_STALL_SHARE", 1 / 300)
    monkeypatch.setattr(multiproc, "_MAX_STATUS_SECONDS", 3)


def last_words(front):
    while not isinstance(message := front.receive(), Failed):
        assert message is not None
    return message.message


@pytest.mark.parametrize(
    "layout",
    [{"tp_size": 2, "pp_size": 2}, pytest.param({"dp_size": 2}, marks=pytest.mark.slow)],
    ids=str,
)
def test_a_rank_that_is_killed_is_named_and_not_the_peers_that_lose_it(start, zygote, layout):
    with start(**layout) as handle:
        front = Front(handle)
        assert isinstance(front.receive(), Ready)
        front.send(submit(0, [1, 2, 3], max_new_tokens=600))
        front.receive()
        zygote.ranks[1].kill()
        label = "PP0 TP1" if "tp_size" in layout else "DP1"
        assert last_words(front).startswith(f"rank 1 ({label}) was ended by SIGKILL")


@pytest.mark.parametrize(
    "work",
    [submit(0, [1, 2, 3]), pytest.param(Ping(), marks=pytest.mark.slow)],
    ids=["busy", "idle"],
)
def test_a_rank_that_is_stopped_is_named(start, zygote, short_watchdog, work):
    with start(tp_size=2) as handle:
        front = Front(handle)
        assert isinstance(front.receive(), Ready)
        os.kill(zygote.ranks[1].pid, signal.SIGSTOP)
        while psutil.Process(zygote.ranks[1].pid).status() != psutil.STATUS_STOPPED:
            time.sleep(0.01)  # until the signal is taken, another thread can still answer
        front.send(work)
        assert last_words(front) == "rank 1 (TP1) does not answer (--watchdog-timeout is 300 s)"


def test_ranks_that_are_silent_at_start_up_are_named(start, monkeypatch):
    monkeypatch.setattr(start_watch, "_MIN_SILENT_SECONDS", 0)
    with start(stop_before_loading, dp_size=2, watchdog_timeout=0.2) as handle:
        assert last_words(Front(handle)).startswith("rank 0 (DP0), rank 1 (DP1) does not answer")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (hang_in_a_step, "rank 1 (TP1) is stuck in a step"),
        (raise_in_a_step, "rank 1 (TP1): ZeroDivisionError: division by zero"),
        (die_while_loading, "rank 1 (TP1) exited with status 7"),
    ],
)
def test_a_fault_inside_a_rank_is_told_with_its_name(start, request, fault, words):
    if fault is hang_in_a_step:
        request.getfixturevalue("short_watchdog")
    with start(fault, tp_size=2) as handle:
        front = Front(handle)
        front.send(submit(0, [1, 2, 3]))
        assert words in last_words(front)
