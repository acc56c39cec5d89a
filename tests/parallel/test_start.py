"""A start never hangs: a rank that dies or stalls in any stage is named."""

import logging
import os
import threading
from functools import partial

import pytest

from redline.engine.executor import multiproc, start_watch, worker_process
from redline.engine.executor.messages import Stage
from redline.parallel.group import CollectiveStats, Group
from redline.parallel.links import Rates
from redline.spec.errors import PeerError
from redline.spec.messages import Ready
from tests.engine.front import Front
from tests.parallel.test_faults import last_words, start  # noqa: F401

DOING = {
    Stage.DEVICE: "opening its device",
    Stage.JOIN: "joining the process group",
    Stage.EXCHANGE: "in the first exchange",
    Stage.WEIGHTS: "loading the weights",
    Stage.WARM_UP: "warming up",
}


def fail_in(stage, fault, unless="NEVER_SET"):
    """Rank 1 has the fault right after it has announced the stage."""
    send, connect = worker_process._CoreConnection.send, worker_process.connect_rank
    ranks = []

    def connecting(local, info, *rest):
        ranks.append(info.rank)
        return connect(local, info, *rest)

    def sending(self, message):
        send(self, message)
        if getattr(message, "stage", None) == stage and ranks == [1] and unless not in os.environ:
            fault()

    worker_process.connect_rank, worker_process._CoreConnection.send = connecting, sending


def stall():
    threading.Event().wait()


def die():
    os._exit(7)


def damage_exchanges():
    gather = Group._all_gather
    Group._all_gather = lambda self, x: gather(self, x) ^ int("NCCL_P2P_DISABLE" not in os.environ)


@pytest.fixture
def short_deadlines(monkeypatch):
    """A deadline is short only once the ranks furthest behind are in the stage under test."""

    def shorten(stage):
        def overdue(workers, deadlines):
            is_short = stage == min(
                (each.stage for each in workers if not each.ready), default=None
            )
            short = deadlines._replace(connecting=1.5, loading=1.5)
            return start_watch.overdue(workers, short if is_short else deadlines)

        monkeypatch.setattr(multiproc, "overdue", overdue)

    return shorten


def stages(quick):
    return [s if s == quick else pytest.param(s, marks=pytest.mark.slow) for s in DOING]


@pytest.mark.parametrize("stage", stages(Stage.EXCHANGE), ids=lambda stage: stage.name)
def test_a_rank_that_stalls_is_named_with_its_stage(start, short_deadlines, stage):  # noqa: F811
    short_deadlines(stage)
    with start(partial(fail_in, stage, stall), tp_size=2) as handle:
        words = last_words(Front(handle))
    assert f"rank 1 (TP1) is still {DOING[stage]} after 1.5 s; " in words
    assert stage == Stage.WARM_UP or "rank 0" not in words


@pytest.mark.parametrize("stage", stages(Stage.JOIN), ids=lambda stage: stage.name)
def test_a_rank_that_dies_is_named(start, stage):  # noqa: F811
    with start(partial(fail_in, stage, die), tp_size=2) as handle:
        assert last_words(Front(handle)) == "rank 1 (TP1) exited with status 7"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (partial(fail_in, Stage.EXCHANGE, stall, "NCCL_P2P_DISABLE"), "in the first exchange"),
        (damage_exchanges, "arrived damaged"),
    ],
    ids=["hangs", "damaged"],
)
def test_ranks_start_again_without_broken_peer_access(
    start,  # noqa: F811
    short_deadlines,
    zygote,
    monkeypatch,
    caplog,
    fault,
    words,
):
    """Gloo stands in for NCCL, and is broken unless the variable is set."""
    monkeypatch.setattr(multiproc, "_may_drop_peer_access", lambda settings: True)
    monkeypatch.setattr(multiproc._log, "handlers", [caplog.handler])
    short_deadlines(Stage.EXCHANGE)
    with caplog.at_level(logging.WARNING), start(fault, tp_size=2) as handle:
        assert isinstance(Front(handle).receive(), Ready)
    assert len(zygote.ranks) == 4
    assert "again without peer-to-peer access" in caplog.text and words in caplog.text


def test_a_damaged_first_exchange_stops_a_start_that_has_no_other_way(start):  # noqa: F811
    with start(damage_exchanges, tp_size=2) as handle:
        assert "the first exchange with other ranks arrived damaged" in last_words(Front(handle))


NCCL_ERROR = (
    "NCCL error in: ProcessGroupNCCL.cpp:1, unhandled system error, NCCL version 2.27.5\n"
    "ncclSystemError: A system call failed.\nLast error:\n{}\nException raised from here"
)


@pytest.mark.parametrize(
    ("text", "ending"),
    [
        (NCCL_ERROR.format("No room for /dev/shm/nccl-a"), "No room for /dev/shm/nccl-a; enlarge"),
        (NCCL_ERROR.format("Cuda failure 'peer access is not supported'"), "'; set NCCL_P2P_"),
        (NCCL_ERROR.format("Cuda failure 1 'invalid argument'"), "NCCL_CUMEM_HOST_ENABLE=0"),
        (NCCL_ERROR.format(""), "failed: ncclSystemError: A system call failed.; NCCL_DEBUG=INFO"),
        ("Connection closed by peer\nframe #0", "failed: Connection closed by peer$"),
    ],
)
def test_an_error_keeps_its_cause_and_names_a_remedy(text, ending):
    with pytest.raises(PeerError, match=ending), CollectiveStats().guarded():
        raise RuntimeError(text)


def test_only_an_all_to_all_far_slower_than_the_ring_gets_a_warning():
    assert "NCCL_P2P_DISABLE=1" in Rates(18, 2).warning and Rates(38, 22).warning is None
