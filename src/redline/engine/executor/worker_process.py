"""The process of one rank.

Its `LocalRankConfig` comes on standard input. Its arguments are file descriptors: the socket to the
core and, for rank 0, the listening socket for torch's store.
"""

import ctypes
import dataclasses
import gc
import logging
import os
import queue
import signal
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import msgspec
import torch

from redline.engine.errors import as_failure
from redline.engine.executor.messages import (
    CheckLinks,
    Copied,
    Drafts,
    Entered,
    Forget,
    GetStatus,
    LoadModel,
    LocalRankConfig,
    NixlAddress,
    PeerFailed,
    Pull,
    Pulled,
    RunStep,
    SampleWithMasks,
    Stage,
    Status,
    StepDone,
    ToRank,
)
from redline.engine.executor.rank_links import (
    connect_rank,
    measure_links,
    with_best_backend,
    with_overlap,
)
from redline.engine.ipc.framing import Decoder, FramingError, encode
from redline.engine.logs import configure_logging
from redline.parallel.group import CollectiveStats
from redline.parallel.ranks import Ranks
from redline.spec.copies import PageCopy
from redline.spec.errors import PeerError
from redline.spec.messages import Failed, Profiled, Ready, StartProfile, StopProfile
from redline.spec.step import Step
from redline.worker.base import Worker
from redline.worker.profiler import Profiler
from redline.worker.start import start_worker

_log = logging.getLogger("redline.engine.executor.worker_process")

_POLL_SECONDS = 50e-6  # how often a running step or transfer is checked
_COPY_POLL_SECONDS = 1e-3
_PR_SET_PDEATHSIG = 1


class _CoreConnection:
    """The socket to the core. A thread reads it, so a stuck rank still answers and still exits."""

    def __init__(self, connection: socket.socket, stats: CollectiveStats) -> None:
        connection.setblocking(True)
        self._socket, self._stats = connection, stats
        self._sending = threading.Lock()
        self._inbox: queue.SimpleQueue[ToRank] = queue.SimpleQueue()
        threading.Thread(target=self._read, name="redline-reader", daemon=True).start()

    def send(self, message: msgspec.Struct) -> None:
        with self._sending, suppress(OSError):  # the reading thread sees it too, and exits
            self._socket.sendall(encode(message))

    def receive(self, seconds: float | None) -> ToRank | None:
        try:
            return self._inbox.get(timeout=seconds)
        except queue.Empty:
            return None

    def _read(self) -> None:
        decoder, stats = Decoder(ToRank), self._stats
        with suppress(OSError, FramingError):
            while data := self._socket.recv(1 << 20):
                for message in decoder.feed(data):
                    if isinstance(message, Failed):
                        _log.error("Node 0 says: %s", message.message)
                        _exit(2 if message.bad_input else 1)
                    elif isinstance(message, GetStatus):
                        counts = stats.calls.total(), stats.sent_bytes
                        self.send(Status(stats.waiting, *counts, stats.awaited()))
                    else:
                        self._inbox.put(message)
        _exit(0)


class _WorkerLoop:
    """Runs the core's messages on this rank's worker, and sends back each step's result."""

    def __init__(self, core: _CoreConnection, worker: Worker, ranks: Ranks, on_gpu: bool) -> None:
        self._core, self._worker, self._info = core, worker, ranks.info
        self._reports = ranks.info.is_last_stage and not ranks.info.attention.number
        self._profiler = Profiler(on_gpu, core.send)
        self._running = 0  # steps that were submitted, and need no masks any more

    def serve(self) -> NoReturn:
        kv_transfer, copier = self._worker.kv_transfer, self._worker.copier
        while True:
            if copier and (results := copier.ended()):
                self._core.send(Copied(results))
            if kv_transfer and kv_transfer.is_busy and (errors := kv_transfer.ended()):
                self._core.send(Pulled(errors))
            finished = self._running and self._worker.is_collectable()
            busy = self._running or (kv_transfer and kv_transfer.is_busy)
            idle_seconds = self._profiler.poll()
            if copier and copier.is_busy:
                idle_seconds = _COPY_POLL_SECONDS
            seconds = 0 if finished else _POLL_SECONDS if busy else idle_seconds
            match message := self._core.receive(seconds):
                case RunStep(step=step):
                    self._start(step)
                case SampleWithMasks(masks=masks):
                    self._worker.sample(masks)
                    self._running += 1
                case Pull(number, address, sources, targets) if kv_transfer:
                    kv_transfer.pull(number, address, sources, targets)
                case Forget(address=address) if kv_transfer:
                    kv_transfer.forget(address)
                case PageCopy() if copier:
                    copier.start(message)
                case StartProfile() | StopProfile():
                    self._core.send(Profiled(self._profiler.handle(message)))
                case None if finished:
                    self._finish()

    def _start(self, step: Step) -> None:
        self._worker.submit(step)
        if not (len(step.masked_reads) and self._info.is_last_stage):
            self._running += 1
            return
        while self._running:
            self._finish()
        if self._info.layout.pp == 1:  # in a pipeline, the core has the drafts already
            drafts = self._worker.drafts()  # every rank must call it, because a CPU drafts here
            if self._reports:
                self._core.send(Drafts(drafts))

    def _finish(self) -> None:
        result = self._worker.collect()
        self._running -= 1
        self._profiler.stepped()
        self._core.send(StepDone(result if self._reports else None))


def run_rank(
    local: LocalRankConfig, connection: socket.socket, store_listener: int | None
) -> NoReturn:
    stats = CollectiveStats()
    core = _CoreConnection(connection, stats)
    try:
        order = core.receive(None)
        assert isinstance(order, LoadModel | CheckLinks)
        info = order.rank if isinstance(order, CheckLinks) else order.config.rank
        configure_logging(local.log_level, info.label)
        ranks = connect_rank(local, info, order.connect, core.send, stats, store_listener)
        if isinstance(order, CheckLinks):
            core.send(Entered(Stage.PROBE))
            core.send(measure_links(ranks, torch.device(local.device), order.hidden))
        else:
            _load(local, order, core, ranks).serve()
    except PeerError as error:
        core.send(PeerFailed(str(error)))
    except Exception as error:
        core.send(as_failure(error, "This rank"))
    # Exiting now would make the peers fail too, and their reports could reach the core first.
    threading.Event().wait()
    _exit(1)


def _load(
    local: LocalRankConfig, load: LoadModel, core: _CoreConnection, ranks: Ranks
) -> _WorkerLoop:
    folder, device = Path(os.fsdecode(local.folder)), torch.device(local.device)
    config = dataclasses.replace(load.config, folder=folder, device=local.device, tiers=local.tiers)
    chosen, reason = None, ""
    if config.rank.layout.is_linked and load.backend != load.connect.library:
        core.send(Entered(Stage.PROBE))
        ranks, chosen, reason = with_best_backend(ranks, device, config.shape.hidden, load.backend)
    if config.two_batch_overlap:
        ranks = with_overlap(ranks, config.shape)
    core.send(Entered(Stage.WEIGHTS))
    worker = start_worker(config, ranks, loaded=lambda: core.send(Entered(Stage.WARM_UP)))
    gc.collect()  # otherwise each full collection would walk all of torch's objects
    gc.freeze()
    if worker.kv_transfer:
        core.send(NixlAddress(worker.kv_transfer.address))
    if worker.copier:
        core.send(worker.copier.contents)
    sizes = worker.weight_bytes, worker.cache_bytes, worker.graph_bytes
    core.send(Ready(*sizes, worker.graph_buckets, chosen, reason, worker.phases))
    return _WorkerLoop(core, worker, ranks, device.type == "cuda")


def _exit(status: int) -> NoReturn:
    sys.stderr.flush()
    os._exit(status)  # tearing torch down takes seconds, and may wait for ranks that are gone


def _main() -> None:
    if sys.platform == "linux":  # a stopped process would never see its socket close
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    connection, *listener = map(int, sys.argv[1:])
    local = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=LocalRankConfig)
    run_rank(local, socket.socket(fileno=connection), next(iter(listener), None))


if __name__ == "__main__":
    _main()
