"""The core's side of all the ranks. It never waits in a collective, so it can name the culprit."""

import logging
import math
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NoReturn

import msgspec

from redline.engine.executor import nodes
from redline.engine.executor.base import worker_config
from redline.engine.executor.messages import Begin, Draw, Forget, FromRank, Pull, Run
from redline.engine.executor.worker_handle import WorkerHandle
from redline.engine.ipc.framing import Decoder, encode
from redline.engine.ipc.link import Channel, Link, exchange
from redline.engine.ipc.listener import listen
from redline.engine.launch import Launch
from redline.spec.errors import EngineError, SettingError
from redline.spec.messages import (
    PROFILER_BUSY_SECONDS,
    Failed,
    ProfilerBusy,
    Ready,
    StartProfile,
    StopProfile,
)
from redline.spec.parallel import layout_of, places_of
from redline.spec.settings.kinds import Address
from redline.spec.settings.parallel import ranks_here
from redline.spec.step import Ints, Step, StepResult

_log = logging.getLogger(__name__)

# Shares of --watchdog-timeout. Together they leave time to tell the front end, whose own watchdog
# could not say which rank it was.
_PATIENCE, _INQUIRY = 0.7, 0.15
_LONGEST_INQUIRY_SECONDS = 5.0
_LEAST_LOADING_SECONDS = 300.0  # importing torch from a cold disk can take minutes
_CAUSE_SECONDS = 2.0  # for the rank that really failed to be heard, after one that it stranded


class MultiprocReplica:
    """The ranks of one replica."""

    def __init__(self, members: Sequence[WorkerHandle]) -> None:
        self.members = members
        groups = range(members[0].place.layout.attention_groups)
        self._dp_ranks = [[m for m in members if m.place.attention_group == n] for n in groups]
        self._drawing = [
            [m for m in dp_rank if m.place.is_last_stage] for dp_rank in self._dp_ranks
        ]

    def submit(self, steps: Sequence[Step]) -> None:
        for members, step in zip(self._dp_ranks, steps, strict=True):
            encoded = encode(Run(step))
            for member in members:
                member.run(encoded)

    def drafts(self, dp_rank: int) -> Ints | None:
        speaker = self._drawing[dp_rank][0]
        drafts, speaker.drafts = speaker.drafts, None
        return drafts

    def draw(self, dp_rank: int, masks: Ints) -> None:
        encoded = encode(Draw(masks))
        for member in self._drawing[dp_rank]:
            member.channel.send(encoded)

    def collect(self) -> list[StepResult] | None:
        if not all(member.results for member in self.members):
            return None
        return list(filter(None, [member.results.popleft() for member in self.members]))

    def stalled_since(self) -> float | None:
        if not any(member.owed_steps for member in self.members):
            return None
        return min(member.stepped_at for member in self.members if member.owed_steps)


class MultiprocExecutor:
    """`Staff` for a layout of several ranks. It is made once they have all loaded the model."""

    def __init__(self, launch: Launch, front: Link) -> None:
        self._front, self._limit = front, launch.settings.watchdog_timeout
        self.members: list[WorkerHandle] = []
        self.watched: list[Channel] = []
        self._pulling: dict[int, list[WorkerHandle]] = {}
        self._is_profiler_busy = False  # on any rank; the others then wait for that one
        self._excused_until = 0.0  # the watchdog counts no time before this
        try:
            self._start(launch)
            self._await_loading()
        except BaseException:
            self.close()
            raise
        replicas = range(layout_of(launch.settings).replicas)
        self.replica_executors = [
            MultiprocReplica([m for m in self.members if m.place.replica == n]) for n in replicas
        ]
        self.ready = _merged([member.ready for member in self.members if member.ready])
        if self.ready.collective_backend:
            chosen = self.ready.collective_backend, self.ready.collective_reason
            _log.info("--collective-backend is %s: %s.", *chosen)

    def poll(self) -> int | None:
        self._listen()
        stalls = [
            (since, replica_executor.members)
            for replica_executor in self.replica_executors
            if (since := replica_executor.stalled_since())
        ]
        stalls += [(member.asked_at, [member]) for member in self.members if member.asked_at]
        if not stalls:
            return None
        since, suspects = min(stalls, key=lambda stall: stall[0])
        since = max(since, self._excused_until)
        if (seconds := since + _PATIENCE * self._limit - time.monotonic()) <= 0:
            self._stop(self._diagnose(suspects))
        return min(int(1000 * seconds) + 1, 60_000)

    def ping(self) -> None:
        for member in self.members:
            member.inquire()

    def addresses(self, cache: int) -> list[bytes]:
        return [member.address for member in self.members if member.place.cache == cache]

    def pull(
        self, cache: int, number: int, addresses: list[bytes], sources: Ints, targets: Ints
    ) -> None:
        members = self._pulling[number] = [m for m in self.members if m.place.cache == cache]
        for member, address in zip(members, addresses, strict=True):
            member.channel.send(Pull(number, address, sources, targets))

    def pulled(self) -> dict[int, str]:
        ended = [n for n, members in self._pulling.items() if all(n in m.pulled for m in members)]
        return {n: max([member.pulled.pop(n) for member in self._pulling.pop(n)]) for n in ended}

    def forget(self, address: bytes) -> None:
        for member in self.members:
            member.channel.send(Forget(address))

    def profile(self, order: StartProfile | StopProfile) -> str:
        """Each rank writes a trace of its own, on its own machine."""
        for member in self.members:
            own = order
            if isinstance(order, StartProfile):
                path, label = Path(order.path), member.place.label.replace(" ", "-")
                own = msgspec.structs.replace(
                    order, path=str(path.with_name(f"{label}-{path.name}"))
                )
            member.profiled = None
            member.channel.send(own)
        self._wait(lambda: all(member.profiled for member in self.members))
        return max(member.profiled.refusal for member in self.members if member.profiled)

    def close(self) -> None:
        processes = [member.process for member in self.members if member.process]
        for process in processes:
            process.kill()
        for channel in self.watched:
            channel.close()
        for process in processes:
            process.wait()

    def _start(self, launch: Launch) -> None:
        settings, places = launch.settings, places_of(layout_of(launch.settings))
        here, host = ranks_here(settings), "127.0.0.1"
        with ExitStack() as stack:
            listener = None
            if settings.dist_init_addr:
                listener = stack.enter_context(closing(nodes.open_rendezvous(settings)))
                host = Address.parts(settings.dist_init_addr)[0]
            store = stack.enter_context(listen(host, 0, "--dist-init-addr"))
            store_address, store_port = store.getsockname()[:2]
            for rank in here:
                ours, theirs = socket.socketpair()
                with theirs:
                    given = [theirs.fileno(), store.fileno()][
                        : 1 + (not rank and places[0].layout.is_linked)
                    ]
                    process = nodes.start_rank(launch, rank, store_address, *given)
                self._enlist(
                    WorkerHandle(places[rank], 0, Channel(ours, Decoder(FromRank)), process)
                )
            joined = nodes.await_nodes(launch, listener, self._front) if listener else {}
            for rank, channel in sorted(joined.items()):
                self._enlist(WorkerHandle(places[rank], rank // len(here), channel, None))
        for member in self.members:
            config = worker_config(launch, member.place)
            member.channel.send(Begin(config, settings.collective_backend, host, store_port))

    def _await_loading(self) -> None:
        """That may take any time, but a rank must still answer."""
        seconds = max(self._limit, _LEAST_LOADING_SECONDS)
        while not all(member.ready for member in self.members):
            self.ping()
            self._wait(lambda: all(member.ready for member in self.members), seconds)
            if silent := [str(each) for each in self.members if each.asked_at and not each.ready]:
                self._stop(Failed(f"{', '.join(silent)} does not answer while it loads the model"))

    def _enlist(self, member: WorkerHandle) -> None:
        self.members.append(member)
        self.watched.append(member.channel)

    def _wait(self, is_done: Callable[[], bool], seconds: float = math.inf) -> None:
        deadline = time.monotonic() + seconds
        while not is_done() and (left := deadline - time.monotonic()) > 0:
            exchange([self._front, *self.watched], 1 + int(1000 * min(left, 60)))
            self._front.check()
            self._listen()

    def _listen(self) -> None:
        for member in self.members:
            if member.channel.has_input:
                member.listen()
                if member.failure or member.channel.fault:
                    self._stop(self._first_cause(member))
                is_busy = any(each.is_profiler_busy for each in self.members)
                if is_busy != self._is_profiler_busy:
                    self._is_profiler_busy = is_busy
                    self._excused_until = time.monotonic() + PROFILER_BUSY_SECONDS * is_busy
                    self._front.send(ProfilerBusy(is_busy))

    def _first_cause(self, first_heard: WorkerHandle) -> Failed:
        deadline = time.monotonic() + _CAUSE_SECONDS
        while True:
            for member in self.members:
                member.listen()
                if isinstance(failure := member.failure, Failed):
                    named = failure.message if failure.bad_input else f"{member}: {failure.message}"
                    return Failed(named + f" (on {member})" * failure.bad_input, failure.bad_input)
                if member.channel.fault:
                    return Failed(f"{member} {member.how_it_ended()}")
            if time.monotonic() >= deadline:
                assert first_heard.failure is not None
                return Failed(f"{first_heard}: {first_heard.failure.message}")
            exchange(self.watched, 10)

    def _diagnose(self, suspects: Sequence[WorkerHandle]) -> Failed:
        for member in suspects:
            member.inquire()
        seconds = min(_INQUIRY * self._limit, _LONGEST_INQUIRY_SECONDS)
        self._wait(lambda: not any(member.asked_at for member in suspects), seconds)
        culprits, state = [member for member in suspects if member.asked_at], "does not answer"
        if not culprits:
            # A GPU waits for its peers without the host's knowing, so all of a stage may be named.
            most = max(member.owed_steps for member in suspects)
            late = [member for member in suspects if member.owed_steps == most]
            busy = [member for member in late if member.standing and not member.standing.waiting]
            culprits, state = busy or late, "is stuck in a step"
        names = ", ".join(map(str, culprits))
        return Failed(f"{names} {state} (--watchdog-timeout is {self._limit:g} s)")

    def _stop(self, failure: Failed) -> NoReturn:
        for member in self.members:
            if member.node:
                member.channel.send(failure)
        raise (SettingError if failure.bad_input else EngineError)(failure.message)


def _merged(all_ready: list[Ready]) -> Ready:
    """With the sizes of the rank that has the most, and the phases of the slowest."""
    names = "weight_bytes", "cache_bytes", "graph_bytes"
    sizes = {name: max(getattr(ready, name) for ready in all_ready) for name in names}
    phases = max((ready.phases for ready in all_ready), key=lambda phases: sum(phases.values()))
    return msgspec.structs.replace(all_ready[-1], **sizes, phases=phases)
