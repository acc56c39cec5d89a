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
    Copied,
    Drafts,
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
    Status,
    StepDone,
    ToRank,
)
from redline.engine.ipc.framing import Decoder, FramingError, encode
from redline.engine.logs import configure_logging
from redline.parallel.group import CollectiveStats
from redline.parallel.probe import choose_transport
from redline.parallel.ranks import Ranks, join, open_store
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
                        self.send(Status(stats.waiting, stats.calls.total(), stats.sent_bytes))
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
        load = core.receive(None)
        assert isinstance(load, LoadModel)
        configure_logging(local.log_level, load.config.rank.label)
        _load(local, load, core, stats, store_listener).serve()
    except PeerError as error:
        core.send(PeerFailed(str(error)))
    except Exception as error:
        core.send(as_failure(error, "This rank"))
    # Exiting now would make the peers fail too, and their reports could reach the core first.
    threading.Event().wait()
    _exit(1)


def _load(
    local: LocalRankConfig,
    load: LoadModel,
    core: _CoreConnection,
    stats: CollectiveStats,
    listener: int | None,
) -> _WorkerLoop:
    folder, device = Path(os.fsdecode(local.folder)), torch.device(local.device)
    config = dataclasses.replace(load.config, folder=folder, device=local.device, tiers=local.tiers)
    for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
        if local.local_ranks == config.rank.layout.gpus or name not in os.environ:
            os.environ[name] = local.interface
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:
        from redline.kernels.jit.threads import default_threads

        torch.set_num_threads(max(default_threads() // local.local_ranks, 1))
    ranks, chosen, reason = Ranks(config.rank), None, ""
    if config.rank.layout.is_linked:
        store = open_store(load.store_host, load.store_port, listener)
        ranks = join(config.rank, store, "gloo" if load.backend == "gloo" else "nccl", stats)
        if load.backend in (None, "symmetric"):
            ranks, chosen, reason = choose_transport(ranks, device, forced=bool(load.backend))
    worker = start_worker(config, ranks)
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
