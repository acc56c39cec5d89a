"""The step loop: messages in, steps to the workers, news out."""

import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import numpy as np

from redline.engine.core.disagg.decode import DecodeHalf
from redline.engine.core.disagg.prefill import PrefillHalf
from redline.engine.core.dp_rank import Lane
from redline.engine.core.replica import Replica
from redline.engine.core.structured_output import Vocabulary, load_vocabulary
from redline.engine.errors import as_failure
from redline.engine.executor.base import LoneWorker, Staff, StepRunner, worker_config
from redline.engine.executor.multiproc import Team
from redline.engine.ipc.link import Link, LinkClosed, exchange
from redline.engine.ipc.listener import Listener, listen
from redline.engine.launch import Launch
from redline.engine.probe import probe_hardware
from redline.spec.messages import (
    Abort,
    Flush,
    Flushed,
    Load,
    Ping,
    Profiled,
    Progress,
    StartProfile,
    StopProfile,
    Submit,
    ToCore,
)
from redline.spec.parallel import layout_of, places_of
from redline.spec.settings.table import Settings
from redline.worker.config import WorkerConfig

# In choosing a cache, a request that is there already weighs as much as this many prompt tokens.
_REQUEST_TOKENS = 256
_HEARTBEAT_MS = 250  # while requests wait for the other half of a pair, which is no stall of ours


def load_worker(config: WorkerConfig) -> StepRunner:
    from redline.worker.worker import Worker  # torch stays out of the front end's process

    return Worker(config)


def run_core(
    launch: Launch, connection: socket.socket, make_worker: Callable[[WorkerConfig], StepRunner]
) -> bool:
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


def _serve(launch: Launch, link: Link, make_worker: Callable[[WorkerConfig], StepRunner]) -> None:
    settings, door = launch.settings, None
    with ExitStack() as stack:
        if settings.disaggregation_mode == "prefill":  # a taken port is told before the long load
            port, setting = (
                settings.disaggregation_bootstrap_port,
                "--disaggregation-bootstrap-port",
            )
            door = stack.enter_context(closing(listen(settings.host, port, setting)))
        reader = stack.enter_context(ThreadPoolExecutor(1, "redline-vocabulary"))
        vocabulary = reader.submit(load_vocabulary, launch)  # while the model loads
        staff: Staff = (
            Team(launch, link)
            if layout_of(settings).gpus > 1
            else LoneWorker(make_worker(worker_config(launch)), settings)
        )
        stack.callback(staff.close)
        stack.enter_context(closing(_Core(launch, link, staff, door, vocabulary.result()))).run()


class _Core:
    def __init__(
        self,
        launch: Launch,
        link: Link,
        staff: Staff,
        door: Listener | None,
        vocabulary: Vocabulary,
    ) -> None:
        self._settings, self._link, self._staff = launch.settings, link, staff
        places = places_of(layout_of(launch.settings))
        firsts = [place for place in places if not place.stage and not place.attention.number]
        self._lanes = [Lane(launch, place, vocabulary, self._report) for place in firsts]
        self._replicas = [
            Replica(
                launch.settings, [each for each in self._lanes if each.place.replica == n], crew
            )
            for n, crew in enumerate(staff.crews)
        ]
        self._loads = {lane: Load() for lane in self._lanes}  # as last reported
        self._reported_at = 0.0
        self._half: PrefillHalf | DecodeHalf | None = None
        if door:
            self._half = PrefillHalf(launch, self._lanes, staff, door)
        elif launch.settings.disaggregation_mode == "decode":
            self._half = DecodeHalf(launch, self._lanes, staff)

    def close(self) -> None:
        for lane in self._lanes:
            lane.guides.close()
        if self._half:
            self._half.close()

    def run(self) -> None:
        link, staff, free = self._link, self._staff, _free_memory(self._settings)
        for lane in self._lanes:
            lane.step_log.started(staff.ready.cache_bytes, free)
        link.send(staff.ready)
        patience: int | None = 0
        while True:
            idle = [lane for lane in self._lanes if lane.scheduler.idle]
            for lane in idle:
                if lane.load() != self._loads[lane]:
                    self._report(lane, Progress())
            peers = self._half.watched if self._half else ()
            exchange([link, *staff.watched, *peers], 0 if link.has_news else patience)
            link.check()
            for lane in idle:
                lane.step_log.woke()
            for message in link.take():
                self._handle(message)
            patience = staff.poll()
            if self._half:
                patience = _least(patience, self._half.poll(), self._heartbeat(self._half))
            for lane in self._lanes:
                if lane.guides.working:
                    lane.guides.poll()
                    patience = 1  # its threads ring no bell
            if [replica for replica in self._replicas if replica.advance()]:
                patience = 0

    def _handle(self, message: ToCore) -> None:
        lanes = self._lanes
        match message:
            case Submit():
                if self._half:
                    self._half.submit(self._lane_for(message), message)
                else:
                    self._lane_for(message).submit(message)
            case Abort(request=request):
                for lane in lanes:
                    lane.abort(request)
                if self._half:
                    self._half.ended(request)
            case Flush():
                busy = any(load.running or load.queued for load in map(Lane.load, lanes))
                self._link.send(Flushed(not busy and all(each.scheduler.flush() for each in lanes)))
            case Ping():
                self._staff.ping()
                self._report(lanes[0], Progress())
            case StartProfile() | StopProfile():
                self._link.send(Profiled(self._staff.profile(message)))

    def _lane_for(self, order: Submit) -> Lane:
        """The one with the least to do before and for it."""
        if len(self._lanes) == 1:
            return self._lanes[0]
        keys = self._lanes[0].scheduler.bundles.keys_of(np.frombuffer(order.prompt, np.int32))

        def work(lane: Lane) -> int:
            scheduler, load = lane.scheduler, lane.load()
            waiting = scheduler.pending_tokens + _REQUEST_TOKENS * (load.running + load.queued)
            return waiting - scheduler.bundles.cached_tokens(keys)

        return min(self._lanes, key=work)

    def _heartbeat(self, half: PrefillHalf | DecodeHalf) -> int | None:
        if not half.is_busy or any(lane.scheduler.in_flight for lane in self._lanes):
            return None
        if time.monotonic() - self._reported_at > _HEARTBEAT_MS / 1000:
            self._report(self._lanes[0], Progress())
        return _HEARTBEAT_MS

    def _report(self, lane: Lane, progress: Progress) -> None:
        progress.load = self._loads[lane] = lane.load()
        if len(self._lanes) > 1:
            progress.load = _total(list(self._loads.values()))
        progress.sent_at = self._reported_at = time.monotonic()
        self._link.send(progress)
        if self._half:
            for finished in progress.finished:
                self._half.ended(finished.request)


def _least(*waits: int | None) -> int | None:
    return min((wait for wait in waits if wait is not None), default=None)


def _total(loads: list[Load]) -> Load:
    names = (name for name in Load.__struct_fields__ if name != "caches")
    return Load(
        **{name: sum(getattr(load, name) for load in loads) for name in names}, caches=loads
    )


def _free_memory(settings: Settings) -> int:
    hardware = probe_hardware(gpus=settings.device == "cuda")
    return (hardware.gpus[settings.base_gpu_id] if hardware.gpus else hardware).free_memory
