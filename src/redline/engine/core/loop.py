"""The engine core's loop: it reads messages, sends steps to the workers, and reports outputs."""

import dataclasses
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING

from msgspec.structs import astuple

from redline.engine.core.disagg.decode import DecodeReceiver
from redline.engine.core.disagg.messages import bootstrap_handshake
from redline.engine.core.disagg.prefill import PrefillSender
from redline.engine.core.dp_rank import DpRank, choose_dp_rank
from redline.engine.core.replica import Replica
from redline.engine.core.structured_output import Vocabulary, load_vocabulary
from redline.engine.errors import as_failure
from redline.engine.executor.base import Executor
from redline.engine.executor.multiproc import MultiprocExecutor
from redline.engine.executor.tier_config import tier_configs
from redline.engine.executor.uniproc import UniProcExecutor
from redline.engine.executor.worker_config import worker_config
from redline.engine.ipc.link import Link, LinkClosed, exchange
from redline.engine.ipc.listener import Listener, listen
from redline.engine.ipc.repeats import SubmitRepeats
from redline.engine.launch import Launch
from redline.engine.probe import probe_hardware
from redline.scheduler.pixels import PixelStore
from redline.spec.errors import RedlineError
from redline.spec.messages import (
    Abort,
    CacheStats,
    Flush,
    Flushed,
    Load,
    Ping,
    Pixels,
    Profiled,
    StartProfile,
    StepOutputs,
    StopProfile,
    Submit,
    ToCore,
)
from redline.spec.parallel import layout_of, ranks_of
from redline.spec.settings.table import Settings
from redline.worker.config import WorkerConfig

if TYPE_CHECKING:
    from redline.worker.base import Worker

MakeWorker = Callable[[WorkerConfig], "Worker"]

_HEARTBEAT_MS = 250  # while requests wait for a grammar thread, a copy or the other half of a pair
_IDLE_COPY_MS = 20
_IDLE_CACHE_MS = 1000  # between two log lines about the cache's tiers, while no step runs
_LARGE_MESSAGE_SECONDS = 0.005  # for reading an image between two steps; a socket holds far less
LAST_WRITES_SECONDS = 5.0


def load_worker(config: WorkerConfig) -> "Worker":
    from redline.worker.start import start_worker  # torch stays out of the front end's process

    return start_worker(config)


def run_core(launch: Launch, connection: socket.socket, make_worker: MakeWorker) -> bool:
    """Serves until the socket closes, and returns True; or sends `Failed`, and returns False.

    A layout of several ranks has a process for each, and does not use `make_worker`.
    """
    with connection:
        link = Link(connection)
        try:
            _serve(launch, link, make_worker)
        except LinkClosed:
            return True
        except Exception as error:
            failure = as_failure(error, "The core")
            with suppress(LinkClosed):
                link.send(failure)
                link.drain()
    return False


def _serve(launch: Launch, link: Link, make_worker: MakeWorker) -> None:
    settings, listener = launch.settings, None
    with ExitStack() as stack:
        if settings.disaggregation_mode == "prefill":  # first, so that a taken port fails at once
            port = settings.disaggregation_bootstrap_port
            bound = listen(settings.host, port, "--disaggregation-bootstrap-port")
            listener = Listener(bound, bootstrap_handshake(settings))
            stack.callback(listener.close)
        reader = stack.enter_context(ThreadPoolExecutor(1, "redline-vocabulary"))
        vocabulary = reader.submit(load_vocabulary, launch)  # while the model loads
        executor: Executor
        if layout_of(settings).gpus > 1:
            executor = MultiprocExecutor(launch, link)
        else:
            with tier_configs(launch) as tiers:
                config = dataclasses.replace(worker_config(launch), tiers=tiers[0])
            executor = UniProcExecutor(make_worker(config), settings, link)
        stack.callback(executor.close)
        with closing(EngineCore(launch, link, executor, listener, vocabulary.result())) as core:
            try:
                core.run()
            except LinkClosed:
                core.finish_writes()
                raise


class EngineCore:
    """Owns the DP ranks and replicas, and runs the step loop on one thread until the link closes.

    It never blocks on anything but the device or `poll()`, and it reports every step to the front
    end, which takes a long silence for a hang.
    """

    def __init__(
        self,
        launch: Launch,
        link: Link,
        executor: Executor,
        listener: Listener | None,
        vocabulary: Vocabulary,
    ) -> None:
        self._settings, self._link, self._executor = launch.settings, link, executor
        ranks = ranks_of(layout_of(launch.settings))
        firsts = [rank for rank in ranks if not rank.stage and not rank.attention.number]
        self._pixels = pixels = PixelStore()
        self._dp_ranks = [
            DpRank(
                launch, rank, executor.tier_contents(rank.dp_rank), vocabulary, self._report, pixels
            )
            for rank in firsts
        ]
        self._tiered = [dp_rank for dp_rank in self._dp_ranks if dp_rank.has_tiers]
        self._replicas = [
            Replica(launch.settings, [each for each in self._dp_ranks if each.replica == n], own)
            for n, own in enumerate(executor.replica_executors)
        ]
        self._loads = {dp_rank: Load() for dp_rank in self._dp_ranks}  # as last reported
        self._reported_at = 0.0
        self._repeats = SubmitRepeats()
        self._disagg: PrefillSender | DecodeReceiver | None = None
        if listener:
            self._disagg = PrefillSender(launch, self._dp_ranks, executor, listener)
        elif launch.settings.disaggregation_mode == "decode":
            self._disagg = DecodeReceiver(launch, self._dp_ranks, executor)

    def close(self) -> None:
        for dp_rank in self._dp_ranks:
            dp_rank.grammar_masks.close()
            dp_rank.step_log.cache(dp_rank.load().cache, 0)
        if self._disagg:
            self._disagg.close()

    def run(self) -> None:
        link, executor, free = self._link, self._executor, _free_memory(self._settings)
        for dp_rank in self._dp_ranks:
            dp_rank.step_log.started(executor.ready.cache_bytes, free)
        link.send(executor.ready)
        timeout_ms: int | None = 0
        while True:
            idle = [dp_rank for dp_rank in self._dp_ranks if dp_rank.scheduler.idle]
            for dp_rank in idle:
                if (load := dp_rank.load()) != self._loads[dp_rank]:
                    self._report(dp_rank, StepOutputs())
                if dp_rank.step_log.cache(load.cache, _IDLE_CACHE_MS / 1000):
                    timeout_ms = _least(timeout_ms, _IDLE_CACHE_MS)
            peers = self._disagg.watched if self._disagg else ()
            exchange([link, *executor.watched, *peers], 0 if link.has_input else timeout_ms)
            link.read_on(_LARGE_MESSAGE_SECONDS)
            link.check()
            for dp_rank in idle:
                dp_rank.step_log.woke()
            for message in link.take():
                self._handle(message)
            timeout_ms = executor.poll()
            if self._disagg:
                timeout_ms = _least(timeout_ms, self._disagg.poll())
                if self._disagg.is_busy:
                    timeout_ms = _least(timeout_ms, self._heartbeat())
            for dp_rank in self._dp_ranks:
                if dp_rank.grammar_masks.is_working:
                    dp_rank.grammar_masks.poll()
                    self._heartbeat()
                    timeout_ms = 1  # grammar threads cannot wake poll(), so check every millisecond
            self._collect_copies()
            advanced = [replica.advance() for replica in self._replicas]
            if any(advanced):
                timeout_ms = 0
            if self._pixels.is_waiting:
                for question in self._pixels.questions():
                    link.send(question)
                timeout_ms = _least(timeout_ms, self._heartbeat())
            if self._start_copies():
                # Copy threads cannot wake poll() either. With no request, only the disk is waiting.
                is_idle = all(dp_rank.scheduler.idle for dp_rank in self._dp_ranks)
                timeout_ms = _least(timeout_ms, _IDLE_COPY_MS if is_idle else 1)
                if not is_idle:
                    self._heartbeat()

    def finish_writes(self) -> None:
        """Gives the prompts that are not on disk yet a few seconds to get there."""
        deadline = time.monotonic() + LAST_WRITES_SECONDS
        with suppress(RedlineError, LinkClosed):  # the ranks of another node may have gone
            while self._settings.hicache_storage_backend and time.monotonic() < deadline:
                if not self._start_copies():
                    break
                exchange(self._executor.watched, 1)
                self._executor.poll()

    def _collect_copies(self) -> None:
        for dp_rank in self._tiered:
            dp_rank.scheduler.copied(self._executor.copied(dp_rank.number))

    def _start_copies(self) -> bool:
        """Returns whether any pages are on their way between tiers, or were until now."""
        # A fetch may end here, and the loop must then come round to plan its request.
        was_copying = any(dp_rank.scheduler.is_copying for dp_rank in self._tiered)
        self._collect_copies()  # or after a long step, reads that have ended would seem late
        for dp_rank in self._tiered:
            for copy in dp_rank.scheduler.copies():
                self._executor.copy(dp_rank.number, copy)
        return was_copying or any(dp_rank.scheduler.is_copying for dp_rank in self._tiered)

    def _handle(self, message: ToCore) -> None:
        dp_ranks = self._dp_ranks
        match message:
            case Submit():
                message = self._repeats.restore(message)
                if self._disagg:
                    self._disagg.submit(choose_dp_rank(dp_ranks, message), message)
                else:
                    choose_dp_rank(dp_ranks, message).submit(message)
            case Pixels(key=key, pixels=pixels):
                self._pixels.put(key, pixels)
            case Abort(request=request):
                for dp_rank in dp_ranks:
                    dp_rank.abort(request)
                if self._disagg:
                    self._disagg.ended(request)
            case Flush():
                busy = any(load.running or load.queued for load in map(DpRank.load, dp_ranks))
                self._link.send(
                    Flushed(not busy and all(each.scheduler.flush() for each in dp_ranks))
                )
            case Ping():
                self._executor.ping()
                self._report(dp_ranks[0], StepOutputs())
            case StartProfile() | StopProfile():
                self._link.send(Profiled(self._executor.profile(message)))

    def _heartbeat(self) -> int | None:
        """Shows the front end that the core is alive, where no step is in flight to show it."""
        if any(dp_rank.scheduler.in_flight for dp_rank in self._dp_ranks):
            return None
        if time.monotonic() - self._reported_at > _HEARTBEAT_MS / 1000:
            self._report(self._dp_ranks[0], StepOutputs())
        return _HEARTBEAT_MS

    def _report(self, dp_rank: DpRank, outputs: StepOutputs) -> None:
        outputs.load = self._loads[dp_rank] = dp_rank.load()
        if len(self._dp_ranks) > 1:
            outputs.load = _total(list(self._loads.values()))
        if self._disagg:
            outputs.stalled_seconds = self._disagg.stalled_seconds
        outputs.sent_at = self._reported_at = time.monotonic()
        self._link.send(outputs)
        if self._disagg:
            for finished in outputs.finished:
                self._disagg.ended(finished.request)


def _least(*waits: int | None) -> int | None:
    return min((wait for wait in waits if wait is not None), default=None)


def _total(loads: list[Load]) -> Load:
    names = (name for name in Load.__struct_fields__ if name not in ("cache", "dp_ranks"))
    sums = {name: sum(getattr(load, name) for load in loads) for name in names}
    caches = zip(*(astuple(load.cache) for load in loads), strict=True)
    return Load(**sums, cache=CacheStats(*map(sum, caches)), dp_ranks=loads)


def _free_memory(settings: Settings) -> int:
    hardware = probe_hardware(gpus=settings.device == "cuda")
    return (hardware.gpus[settings.base_gpu_id] if hardware.gpus else hardware).free_memory
