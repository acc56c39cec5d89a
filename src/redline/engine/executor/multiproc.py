"""The executor for several ranks, each of which has a process of its own."""

import logging
import math
import os
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NoReturn

import msgspec

from redline.engine.executor import nodes
from redline.engine.executor.messages import (
    Connect,
    Forget,
    FromRank,
    LoadModel,
    Pull,
    RunStep,
    SampleWithMasks,
)
from redline.engine.executor.start_watch import Deadlines, first_cause, is_testing_links, overdue
from redline.engine.executor.tier_config import tier_configs
from redline.engine.executor.worker_config import worker_config
from redline.engine.executor.worker_handle import WorkerHandle
from redline.engine.ipc.framing import Decoder, encode
from redline.engine.ipc.link import Channel, Link, exchange
from redline.engine.ipc.listener import listen
from redline.engine.launch import Launch
from redline.spec.copies import CopyResults, PageCopy, TierContents
from redline.spec.errors import EngineError, SettingError
from redline.spec.messages import (
    PROFILER_BUSY_SECONDS,
    Failed,
    ProfilerBusy,
    Ready,
    StartProfile,
    StopProfile,
)
from redline.spec.parallel import layout_of, ranks_of
from redline.spec.settings.kinds import Address
from redline.spec.settings.parallel import collective_library, ranks_here
from redline.spec.settings.table import Settings
from redline.spec.step import Ints, Masks, Step, StepResult

_log = logging.getLogger(__name__)

# The shares of --watchdog-timeout for which a step may stall, and for which ranks then get to send
# their status. They add up to less than 1, so that the core names the rank before the front end's
# own watchdog, which could not, ends the server.
_STALL_SHARE, _STATUS_SHARE = 0.7, 0.15
_MAX_STATUS_SECONDS = 5.0
_LOADING_POLL_SECONDS = 0.5


class MultiprocReplica:
    """The `ReplicaExecutor` for the workers of one copy of the model."""

    def __init__(self, workers: Sequence[WorkerHandle]) -> None:
        self.workers = workers
        groups = range(workers[0].info.layout.attention_groups)
        self._dp_ranks = [[w for w in workers if w.info.attention_group == n] for n in groups]
        self._sampling = [
            [w for w in dp_rank if w.info.is_last_stage] for dp_rank in self._dp_ranks
        ]

    def submit(self, steps: Sequence[Step]) -> None:
        for workers, step in zip(self._dp_ranks, steps, strict=True):
            encoded = encode(RunStep(step))
            for worker in workers:
                worker.run(encoded)

    def drafts(self, dp_rank: int) -> Ints | None:
        reporter = self._sampling[dp_rank][0]
        drafts, reporter.drafts = reporter.drafts, None
        return drafts

    def sample(self, dp_rank: int, masks: Masks) -> None:
        encoded = encode(SampleWithMasks(masks))
        for worker in self._sampling[dp_rank]:
            worker.channel.send(encoded)

    def collect(self) -> list[StepResult] | None:
        if not all(worker.results for worker in self.workers):
            return None
        return list(filter(None, [worker.results.popleft() for worker in self.workers]))

    def stalled_since(self) -> float | None:
        if not any(worker.pending_steps for worker in self.workers):
            return None
        return min(worker.stepped_at for worker in self.workers if worker.pending_steps)


class MultiprocExecutor:
    """Starts this node's ranks, takes in the other nodes' ranks, and watches them all.

    The constructor returns once every rank has loaded the model. The core joins no collective and
    never blocks on one rank, so it can always tell which rank has died or hangs. Any failure stops
    the whole group.
    """

    def __init__(self, launch: Launch, front: Link) -> None:
        self._front, self._timeout = front, launch.settings.watchdog_timeout
        self.workers: list[WorkerHandle] = []
        self.watched: list[Channel] = []
        self._pulling: dict[int, list[WorkerHandle]] = {}
        self._is_profiler_busy = False  # on any rank; the others then wait for that one
        self._excused_until = 0.0  # the watchdog counts no time before this
        try:
            self._start_safely(launch)
        except BaseException:
            self.close()
            raise
        replicas = range(layout_of(launch.settings).replicas)
        self.replica_executors = [
            MultiprocReplica([w for w in self.workers if w.info.replica == n]) for n in replicas
        ]
        self.ready = _merged([worker.ready for worker in self.workers if worker.ready])
        if self.ready.collective_backend:
            chosen = self.ready.collective_backend, self.ready.collective_reason
            _log.info("--collective-backend is %s: %s.", *chosen)

    def poll(self) -> int | None:
        self._receive()
        stalls = [
            (since, replica_executor.workers)
            for replica_executor in self.replica_executors
            if (since := replica_executor.stalled_since())
        ]
        stalls += [(worker.asked_at, [worker]) for worker in self.workers if worker.asked_at]
        if not stalls:
            return None
        since, suspects = min(stalls, key=lambda stall: stall[0])
        since = max(since, self._excused_until)
        if (seconds := since + _STALL_SHARE * self._timeout - time.monotonic()) <= 0:
            self._stop(self._diagnose(suspects))
        return min(int(1000 * seconds) + 1, 60_000)

    def ping(self) -> None:
        for worker in self.workers:
            worker.request_status()

    def tier_contents(self, dp_rank: int) -> TierContents:
        """A page is on disk only if every worker has its part. The other parts are deleted."""
        contents = [worker.tier_contents for worker in self._workers_of(dp_rank)]
        everywhere = set(contents[0].stored).intersection(*(each.stored for each in contents))
        partial = {key for each in contents for key in each.stored} - everywhere
        disk_pages = min(each.disk_pages for each in contents)
        return TierContents(
            min(each.host_pages for each in contents),
            disk_pages,
            [key for key in contents[0].stored if key in everywhere],
            list(partial) if disk_pages else [],
        )

    def copy(self, dp_rank: int, copy: PageCopy) -> None:
        encoded = encode(copy)
        for worker in self._workers_of(dp_rank):
            worker.channel.send(encoded)

    def copied(self, dp_rank: int) -> CopyResults:
        workers = self._workers_of(dp_rank)
        ended = [n for n in workers[0].copied if all(n in worker.copied for worker in workers)]
        return {n: sorted({i for worker in workers for i in worker.copied.pop(n)}) for n in ended}

    def addresses(self, dp_rank: int) -> list[bytes]:
        return [worker.address for worker in self._workers_of(dp_rank)]

    def pull(
        self, dp_rank: int, number: int, addresses: list[bytes], sources: Ints, targets: Ints
    ) -> None:
        workers = self._pulling[number] = self._workers_of(dp_rank)
        for worker, address in zip(workers, addresses, strict=True):
            worker.channel.send(Pull(number, address, sources, targets))

    def pulled(self) -> dict[int, str]:
        ended = [n for n, workers in self._pulling.items() if all(n in w.pulled for w in workers)]
        return {n: max([worker.pulled.pop(n) for worker in self._pulling.pop(n)]) for n in ended}

    def forget(self, address: bytes) -> None:
        for worker in self.workers:
            worker.channel.send(Forget(address))

    def profile(self, request: StartProfile | StopProfile) -> str:
        """Each rank writes a trace of its own, on its own machine."""
        for worker in self.workers:
            own = request
            if isinstance(request, StartProfile):
                path, label = Path(request.path), worker.info.label.replace(" ", "-")
                own = msgspec.structs.replace(
                    request, path=str(path.with_name(f"{label}-{path.name}"))
                )
            worker.profiled = None
            worker.channel.send(own)
        self._wait(lambda: all(worker.profiled for worker in self.workers))
        return max(worker.profiled.refusal for worker in self.workers if worker.profiled)

    def close(self) -> None:
        processes = [worker.process for worker in self.workers if worker.process]
        for process in processes:
            process.kill()
        for channel in self.watched:
            channel.close()
        for process in processes:
            process.wait()

    def _start_safely(self, launch: Launch) -> None:
        """Broken peer access hangs NCCL, which reads its variables only once in a process."""
        try:
            self._start(launch, peer_access=True)
        except EngineError as error:
            can_retry = self.workers and _may_drop_peer_access(launch.settings)
            if not (can_retry and is_testing_links(self.workers)):
                raise
            _log.warning("Starting the ranks again without peer-to-peer access, since %s.", error)
            self.close()
            self.workers, self.watched = [], []
            self._start(launch, peer_access=False)

    def _start(self, launch: Launch, peer_access: bool) -> None:
        settings, ranks = launch.settings, ranks_of(layout_of(launch.settings))
        here, host = ranks_here(settings), "127.0.0.1"
        with ExitStack() as stack:
            listener = None
            if settings.dist_init_addr:
                listener = stack.enter_context(closing(nodes.open_rendezvous(settings)))
                host = Address.parts(settings.dist_init_addr)[0]
            store = stack.enter_context(listen(host, 0, "--dist-init-addr"))
            store_address, store_port = store.getsockname()[:2]
            for rank, tiers in stack.enter_context(tier_configs(launch)).items():
                ours, theirs = socket.socketpair()
                with theirs:
                    given = [theirs.fileno()]
                    if not rank and ranks[0].layout.is_linked:  # rank 0 serves torch's store
                        given.append(store.fileno())
                    process = nodes.start_rank(launch, rank, tiers, store_address, *given)
                self._add_worker(
                    WorkerHandle(ranks[rank], 0, Channel(ours, Decoder(FromRank)), process)
                )
            joined = nodes.await_nodes(launch, listener, self._front) if listener else {}
            for rank, channel in sorted(joined.items()):
                self._add_worker(WorkerHandle(ranks[rank], rank // len(here), channel, None))
        connect = Connect(collective_library(settings), host, store_port, peer_access)
        for worker in self.workers:
            config = worker_config(launch, worker.info)
            worker.channel.send(LoadModel(config, connect, settings.collective_backend))
        while not all(worker.ready for worker in self.workers):
            self.ping()
            self._wait(lambda: all(worker.ready for worker in self.workers), _LOADING_POLL_SECONDS)
            if message := overdue(self.workers, Deadlines.of(settings)):
                self._stop(Failed(message))

    def _workers_of(self, dp_rank: int) -> list[WorkerHandle]:
        return [worker for worker in self.workers if worker.info.dp_rank == dp_rank]

    def _add_worker(self, worker: WorkerHandle) -> None:
        self.workers.append(worker)
        self.watched.append(worker.channel)

    def _wait(self, is_done: Callable[[], bool], seconds: float = math.inf) -> None:
        deadline = time.monotonic() + seconds
        while not is_done() and (left := deadline - time.monotonic()) > 0:
            exchange([self._front, *self.watched], 1 + int(1000 * min(left, 60)))
            self._front.check()
            self._receive()

    def _receive(self) -> None:
        for worker in self.workers:
            if worker.channel.has_input:
                worker.listen()
                if worker.failure or worker.channel.fault:
                    self._stop(first_cause(self.workers, worker))
                is_busy = any(each.is_profiler_busy for each in self.workers)
                if is_busy != self._is_profiler_busy:
                    self._is_profiler_busy = is_busy
                    self._excused_until = time.monotonic() + (
                        PROFILER_BUSY_SECONDS if is_busy else 0
                    )
                    self._front.send(ProfilerBusy(is_busy))

    def _diagnose(self, suspects: Sequence[WorkerHandle]) -> Failed:
        """Names the ranks behind a stall: the silent ones, or else those that wait for no peer."""
        for worker in suspects:
            worker.request_status()
        seconds = min(_STATUS_SHARE * self._timeout, _MAX_STATUS_SECONDS)
        self._wait(lambda: not any(worker.asked_at for worker in suspects), seconds)
        faulty, state = [worker for worker in suspects if worker.asked_at], "does not answer"
        awaited = {w.info.rank: w.status.awaited for w in suspects if w.status}
        if not faulty:
            missing = {
                rank for ranks in awaited.values() for rank in ranks if not awaited.get(rank)
            }
            faulty = [worker for worker in suspects if worker.info.rank in missing]
            state = "has not sent its part of an all-reduce"
        if not faulty:
            # The host cannot see a GPU wait in NCCL, so all ranks of a stage may be named.
            most = max(worker.pending_steps for worker in suspects)
            late = [worker for worker in suspects if worker.pending_steps == most]
            busy = [worker for worker in late if worker.status and not worker.status.waiting]
            faulty, state = busy or late, "is stuck in a step"
        names = ", ".join(map(str, faulty))
        return Failed(f"{names} {state} (--watchdog-timeout is {self._timeout:g} s)")

    def _stop(self, failure: Failed) -> NoReturn:
        for worker in self.workers:
            if worker.node:
                worker.channel.send(failure)
        raise (SettingError if failure.bad_input else EngineError)(failure.message)


def _may_drop_peer_access(settings: Settings) -> bool:
    """The ranks of other nodes cannot be started again from here."""
    is_on = os.environ.get("NCCL_P2P_DISABLE", "0") == "0"
    return is_on and collective_library(settings) == "nccl" and settings.nnodes == 1


def _merged(all_ready: list[Ready]) -> Ready:
    """One `Ready` for all: the largest sizes of any rank, and the slowest rank's phases."""
    names = "weight_bytes", "cache_bytes", "graph_bytes"
    sizes = {name: max(getattr(ready, name) for ready in all_ready) for name in names}
    phases = max((ready.phases for ready in all_ready), key=lambda phases: sum(phases.values()))
    return msgspec.structs.replace(all_ready[-1], **sizes, phases=phases)
