"""A rank's own process. Its seat comes on standard input, and the arguments are its sockets."""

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
    Begin,
    Done,
    Drafted,
    Draw,
    Forget,
    Inquire,
    Located,
    Pull,
    Pulled,
    Run,
    Seat,
    Standing,
    Stranded,
    ToRank,
)
from redline.engine.ipc.framing import Decoder, FramingError, encode
from redline.engine.logs import configure_logging
from redline.parallel.group import Tally
from redline.parallel.probe import choose_transport
from redline.parallel.ranks import Ranks, join, open_store
from redline.spec.errors import PeerError
from redline.spec.messages import Failed, Profiled, Ready, StartProfile, StopProfile
from redline.spec.step import Step
from redline.worker.profiler import Profiler
from redline.worker.worker import Worker

_log = logging.getLogger("redline.engine.executor.worker_process")

_POLL_SECONDS = 50e-6  # between looks at a step or a transfer that is under way
_PR_SET_PDEATHSIG = 1


class _Line:
    """To the core. A thread reads it, so a rank that is stuck still answers, and still ends."""

    def __init__(self, connection: socket.socket, tally: Tally) -> None:
        connection.setblocking(True)
        self._socket, self._tally = connection, tally
        self._sending = threading.Lock()
        self._inbox: queue.SimpleQueue[ToRank] = queue.SimpleQueue()
        threading.Thread(target=self._read, name="redline-line", daemon=True).start()

    def send(self, message: msgspec.Struct) -> None:
        with self._sending, suppress(OSError):  # the reader sees that too
            self._socket.sendall(encode(message))

    def receive(self, seconds: float | None) -> ToRank | None:
        try:
            return self._inbox.get(timeout=seconds)
        except queue.Empty:
            return None

    def _read(self) -> None:
        decoder, tally = Decoder(ToRank), self._tally
        with suppress(OSError, FramingError):
            while data := self._socket.recv(1 << 20):
                for message in decoder.feed(data):
                    if isinstance(message, Failed):
                        _log.error("Node 0 says: %s", message.message)
                        _exit(2 if message.bad_input else 1)
                    elif isinstance(message, Inquire):
                        self.send(Standing(tally.waiting, tally.calls.total(), tally.sent_bytes))
                    else:
                        self._inbox.put(message)
        _exit(0)


class _Rank:
    def __init__(self, line: _Line, worker: Worker, ranks: Ranks, on_gpu: bool) -> None:
        self._line, self._worker, self._place = line, worker, ranks.place
        self._speaks = ranks.place.is_last_stage and not ranks.place.attention.number
        self._profiler = Profiler(on_gpu, line.send)
        self._running = 0  # steps that were submitted, and need no masks any more

    def serve(self) -> NoReturn:
        kv_transfer = self._worker.kv_transfer
        while True:
            if kv_transfer and kv_transfer.is_busy and (errors := kv_transfer.ended()):
                self._line.send(Pulled(errors))
            finished = self._running and self._worker.is_collectable()
            busy = self._running or (kv_transfer and kv_transfer.is_busy)
            idle_seconds = self._profiler.poll()
            seconds = 0 if finished else _POLL_SECONDS if busy else idle_seconds
            match message := self._line.receive(seconds):
                case Run(step=step):
                    self._start(step)
                case Draw(masks=masks):
                    self._worker.draw(masks)
                    self._running += 1
                case Pull(number, address, sources, targets) if kv_transfer:
                    kv_transfer.pull(number, address, sources, targets)
                case Forget(address=address) if kv_transfer:
                    kv_transfer.forget(address)
                case StartProfile() | StopProfile():
                    self._line.send(Profiled(self._profiler.handle(message)))
                case None if finished:
                    self._finish()

    def _start(self, step: Step) -> None:
        self._worker.submit(step)
        if not (len(step.masked_reads) and self._place.is_last_stage):
            self._running += 1
            return
        while self._running:
            self._finish()
        if self._place.layout.pp == 1:  # otherwise the core has them already
            drafts = self._worker.drafts()  # on a CPU, all the ranks make them now
            if self._speaks:
                self._line.send(Drafted(drafts))

    def _finish(self) -> None:
        result = self._worker.collect()
        self._running -= 1
        self._profiler.stepped()
        self._line.send(Done(result if self._speaks else None))


def run_rank(seat: Seat, connection: socket.socket, store_listener: int | None) -> NoReturn:
    tally = Tally()
    line = _Line(connection, tally)
    try:
        begin = line.receive(None)
        assert isinstance(begin, Begin)
        configure_logging(seat.log_level, begin.config.place.label)
        _load(seat, begin, line, tally, store_listener).serve()
    except PeerError as error:
        line.send(Stranded(str(error)))
    except Exception as error:
        line.send(as_failure(error, "This rank"))
    # Leaving now would make its peers fail too, and their news could overtake this.
    threading.Event().wait()
    _exit(1)


def _load(seat: Seat, begin: Begin, line: _Line, tally: Tally, listener: int | None) -> _Rank:
    folder, device = Path(os.fsdecode(seat.folder)), torch.device(seat.device)
    config = dataclasses.replace(begin.config, folder=folder, device=seat.device)
    for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
        if seat.neighbours == config.place.layout.gpus or name not in os.environ:
            os.environ[name] = seat.interface
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:
        from redline.kernels.jit.threads import default_threads

        torch.set_num_threads(max(default_threads() // seat.neighbours, 1))
    ranks, chosen, reason = Ranks(config.place), None, ""
    if config.place.layout.is_linked:
        store = open_store(begin.store_host, begin.store_port, listener)
        ranks = join(config.place, store, "gloo" if begin.backend == "gloo" else "nccl", tally)
        if begin.backend in (None, "symmetric"):
            ranks, chosen, reason = choose_transport(ranks, device, insist=bool(begin.backend))
    worker = Worker(config, ranks)
    gc.collect()  # otherwise each full collection would walk all of torch's objects
    gc.freeze()
    if worker.kv_transfer:
        line.send(Located(worker.kv_transfer.address))
    sizes = worker.weight_bytes, worker.cache_bytes, worker.graph_bytes
    line.send(Ready(*sizes, worker.graph_buckets, chosen, reason, worker.phases))
    return _Rank(line, worker, ranks, device.type == "cuda")


def _exit(status: int) -> NoReturn:
    sys.stderr.flush()
    os._exit(status)  # tearing torch down takes seconds, and may wait for ranks that are gone


def _main() -> None:
    if sys.platform == "linux":  # a stopped process would never see its socket close
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    connection, *listener = map(int, sys.argv[1:])
    seat = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Seat)
    run_rank(seat, socket.socket(fileno=connection), next(iter(listener), None))


if __name__ == "__main__":
    _main()
