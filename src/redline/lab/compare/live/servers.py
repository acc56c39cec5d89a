"""Turns each running server and each launch command into a `LiveSide` that `Rounds` can open."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from redline.lab.client.control import Control
from redline.lab.client.handshake import run_handshake
from redline.lab.client.progress import Progress, Report, ignore_progress
from redline.lab.client.server_facts import ask_server
from redline.lab.client.target import BACKENDS, Target
from redline.lab.client.vocabulary import find_vocabulary
from redline.lab.client.workload import Workload
from redline.lab.compare.live.launch import launched, listening_address
from redline.lab.compare.live.rounds import LiveSide
from redline.lab.compare.live.sides import Address, Launch, Side
from redline.lab.compare.runs.series import Series


@dataclass(frozen=True)
class Servers:
    """The user's flags for reaching and launching the live sides."""

    target_at: Callable[[str], Target]  # adds the user's client flags to a URL
    progress: Callable[[str], AbstractContextManager[Report]]
    port: int | None
    launch_timeout: float
    log: Path | None

    def prepare(self, sides: Sequence[Side], workload: Workload) -> list[LiveSide | Series]:
        """Contacts every running server now, so that a wrong address is found before any run."""
        backend = self._common_backend(sides, workload)
        prepared: list[LiveSide | Series] = []
        for side in sides:
            if isinstance(side, Address):
                target = self._target(side.url, backend)
                prepared.append(LiveSide(target.base_url, partial(_running, target)))
            elif isinstance(side, Launch):
                listening_address(side.command, self.port)
                start = partial(self._start, side, backend)
                prepared.append(LiveSide(side.label, start, side.command.parts))
            else:
                prepared.append(side)
        return prepared

    def _common_backend(self, sides: Sequence[Side], workload: Workload) -> str | None:
        """Picks one back end for all sides, or else different routes would be compared."""
        backend = None
        for side in sides:
            if isinstance(side, Address):
                target = self.target_at(side.url)
                with Control(target) as control:
                    facts = ask_server(control)
                if facts.info is None and not backend and not target.backend:
                    vocabulary = find_vocabulary(target, facts)
                    backend = run_handshake(
                        target, facts, workload, vocabulary, ignore_progress
                    ).backend
        recorded = [side.runs[-1].backend or "" for side in sides if isinstance(side, Series)]
        portable = (name for name in recorded if BACKENDS.get(name, "generate") != "generate")
        return next(portable, backend)

    def _target(self, url: str, backend: str | None) -> Target:
        target = self.target_at(url)
        return replace(target, backend=target.backend or backend)

    @contextlib.contextmanager
    def _start(self, side: Launch, backend: str | None) -> Iterator[Target]:
        with contextlib.ExitStack() as stack:
            with self.progress("starting") as report:
                url, _ = stack.enter_context(
                    launched(
                        side.command,
                        self.port,
                        self.launch_timeout,
                        lambda state: report(Progress(state)),
                        self.log,
                    )
                )
            target = self._target(url, backend)
            if key := side.command.value_of("--api-key"):
                target = replace(
                    target, headers={"Authorization": f"Bearer {key}"} | target.headers
                )
            yield target


def _running(target: Target) -> AbstractContextManager[Target]:
    return contextlib.nullcontext(target)
