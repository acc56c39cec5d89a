"""Measures the live sides in alternating rounds, until the comparison has its verdicts."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Protocol

from redline.lab.client.target import Target
from redline.lab.client.workload import Workload
from redline.lab.compare.comparison import compare, letter
from redline.lab.compare.criteria import Criteria
from redline.lab.compare.runs.cases import Load
from redline.lab.compare.runs.series import Series
from redline.lab.compare.runs.stamp import Stamp, new_id, stamped
from redline.lab.errors import UnreachableError
from redline.lab.records import RunRecord, RunWarning
from redline.spec.errors import SettingError

# The verdicts are checked after so many rounds. The numbers are even, so that each side goes first
# as often as last, and steady drift cancels.
DEFAULT_STOPS = (4, 8, 16)


@dataclass(frozen=True)
class LiveSide:
    """A server to measure. `open` yields its target, and starts and stops it if it is a command."""

    label: str
    open: Callable[[], AbstractContextManager[Target]]
    launch: dict[str, str | bool] = field(default_factory=dict)  # empty for a running server


class Measure(Protocol):
    def __call__(self, target: Target, workload: Workload, salt: int, title: str) -> RunRecord: ...


@dataclass
class Rounds:
    """Schedules the runs of one comparison. The command supplies the callbacks that do the I/O.

    `series` holds every finished run, even after an error or Ctrl-C. In one round, all sides get
    the same prompts.

    A launch command is started anew in each round, while no other runs. The sides may need the same
    GPU, and each start has its own noise, which would otherwise look like a real difference.
    """

    sides: Sequence[LiveSide | Series]
    criteria: Criteria
    plan: Callable[[Target], list[Workload]]  # called once, with the first live side
    measure: Measure
    keep: Callable[[str, RunRecord], None]
    say: Callable[[str], None]
    first_salt: int

    def __post_init__(self) -> None:
        self.id = new_id()
        self.kept = 0
        self.series = [
            side if isinstance(side, Series) else Series(side.label) for side in self.sides
        ]
        self.warnings: list[RunWarning] = []
        self._live = {i: side for i, side in enumerate(self.sides) if isinstance(side, LiveSide)}
        self._workloads: list[Workload] = []
        # Each side's loads that need more runs. It is None until the verdicts are first checked.
        self._undecided: dict[int, set[Load]] | None = None
        self._failed: set[int] = set()
        self._salts: dict[tuple[int, int], int] = {}
        self._unused_salts = itertools.count(self.first_salt)
        self._sent: set[tuple[str, int]] = set()

    def run(self, stops: Sequence[int]) -> None:
        """Runs the rounds. After each count in `stops`, only undecided sides and loads go on."""
        for number in range(1, stops[-1] + 1):
            goal = next(stop for stop in stops if stop >= number)
            self._round(number, f"round {number}/{goal}")
            if number == goal:
                self._undecided = self._still_undecided()
                if not any(map(self._points, self._live)):
                    return

    def _still_undecided(self) -> dict[int, set[Load]]:
        comparison = compare(self.series, self.criteria)
        loads = {
            index: {row.load for row in comparison.undecided(letter(index))}
            for index in range(1, len(self.sides))
        }
        return loads | {
            0: {load for index in loads for load in loads[index] if index not in self._failed}
        }

    def _points(self, index: int) -> list[int]:
        """Returns the indices of the workloads that this side still has to run."""
        return [
            point
            for point, one in enumerate(self._workloads)
            if self._undecided is None
            or (one.max_concurrency, one.request_rate) in self._undecided[index]
        ]

    def _round(self, number: int, title: str) -> None:
        order = sorted(self._live, reverse=number % 2 == 0)
        if any(side.launch for side in self._live.values()):
            for index in order:
                self._turn(index, number, title, None)
            return
        # Running servers alternate at each load, so that the two runs of a pair are close in time.
        point = 0
        while point < max(len(self._workloads), 1):
            for index in order:
                self._turn(index, number, title, point)
            point += 1

    def _turn(self, index: int, number: int, title: str, only: int | None) -> None:
        """Measures one side in one round: at the workload `only`, or at all if that is None."""

        def points() -> list[int]:
            return [point for point in self._points(index) if only in (None, point)]

        if index in self._failed or (self._workloads and not points()):
            return
        side = self._live[index]
        stamp = Stamp(
            id=self.id,
            side=index,
            label=side.label,
            round=f"{self.id}-{number}",
            launch=side.launch,
            criteria=self.criteria,
        )
        title = f"{letter(index)}, {title}"
        try:
            with side.open() as target:
                if not self._workloads:
                    planned = self.plan(target)
                    self._workloads = [w for i, w in enumerate(planned) if w not in planned[:i]]
                for point in points():
                    salt = self._salt(number, point, None if side.launch else target.base_url)
                    workload = replace(self._workloads[point], flush_cache=True)
                    run = stamped(self.measure(target, workload, salt, title), stamp)
                    self.series[index].runs.append(run)
                    self.keep(title, run)
                    self.kept += 1
                    if not run.completed:
                        cause = next(iter(run.failures), "no cause was given")
                        raise UnreachableError(f"every request failed: {cause}")
        except (UnreachableError, SettingError) as error:
            self._drop(index, error)

    def _salt(self, number: int, point: int, address: str | None) -> int:
        """Returns the round's salt for all sides, or a new one if this server already had it."""
        if (number, point) not in self._salts:
            self._salts[number, point] = next(self._unused_salts)
        salt = self._salts[number, point]
        if address:
            if (address, salt) in self._sent:
                return next(self._unused_salts)
            self._sent.add((address, salt))
        return salt

    def _drop(self, index: int, error: UnreachableError | SettingError) -> None:
        """Goes on without a failed side, such as a bad --vary value, if A and another remain."""
        self._failed.add(index)
        message = f"{letter(index)} ({self._live[index].label}): {error}"
        if (
            index == 0
            or self._failed == self._live.keys()
            or len(self._failed) == len(self.sides) - 1
        ):
            raise type(error)(message) from None
        self.say(f"Going on without {message}")
        self.warnings.append(RunWarning("side-failed", message, {"side": letter(index)}))
