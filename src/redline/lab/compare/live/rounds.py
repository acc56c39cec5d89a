"""Measures the live sides in alternating rounds, until the comparison has its verdicts."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from time import monotonic

from redline.lab.client.target import Target
from redline.lab.client.workload import Workload
from redline.lab.compare.comparison import compare, letter
from redline.lab.compare.criteria import Criteria
from redline.lab.compare.runs.cases import Load
from redline.lab.compare.runs.series import Series
from redline.lab.compare.runs.stamp import Stamp, new_id, stamped
from redline.lab.errors import UnreachableError
from redline.lab.io.tables import counted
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
    measure: Callable[[Target, Workload, int, str], RunRecord]  # also takes a salt and a title
    keep: Callable[[str, RunRecord], None]
    say: Callable[[str], None]
    first_salt: int
    deadline: float = math.inf  # a time of `monotonic`
    id: str = field(default_factory=new_id)
    earlier: Sequence[RunRecord] = ()  # a launch command's runs with this `id` are not made again
    workloads: list[Workload] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.series = [
            side if isinstance(side, Series) else Series(side.label) for side in self.sides
        ]
        self.warnings: list[RunWarning] = []
        self._live = {i: side for i, side in enumerate(self.sides) if isinstance(side, LiveSide)}
        # Each side's loads that need more runs. It is None until the verdicts are first checked.
        self._undecided: dict[int, set[Load]] | None = None
        self.failed: set[int] = set()
        self._sent: set[tuple[str, int]] = set()

    def run(self, stops: Sequence[int]) -> None:
        """Runs the rounds. After each count in `stops`, only undecided sides and loads go on."""
        for number in range(1, stops[-1] + 1):
            began, goal = monotonic(), next(stop for stop in stops if stop >= number)
            self._round(number, f"round {number}/{goal}")
            if number == goal:
                self._undecided = self._still_undecided()
                if not any(map(self._points, self._live)):
                    return
            if number < stops[-1] and 2 * monotonic() - began > self.deadline:
                return self.say(f"--budget allows no more than {counted(number, 'round')}.")

    def plan_once(self, target: Target) -> None:
        if not self.workloads:
            planned = [replace(workload, flush_cache=True) for workload in self.plan(target)]
            self.workloads = [one for i, one in enumerate(planned) if one not in planned[:i]]

    def _still_undecided(self) -> dict[int, set[Load]]:
        comparison = compare(self.series, self.criteria)
        loads = {
            index: {row.load for row in comparison.undecided(letter(index))}
            for index in range(1, len(self.sides))
        }
        return loads | {
            0: {load for index in loads for load in loads[index] if index not in self.failed}
        }

    def _points(self, index: int) -> list[int]:
        """Returns the indices of the workloads that this side still has to run."""
        return [
            point
            for point, one in enumerate(self.workloads)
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
        while point < max(len(self.workloads), 1):
            for index in order:
                self._turn(index, number, title, point)
            point += 1

    def _turn(self, index: int, number: int, title: str, only: int | None) -> None:
        """Measures one side in one round: at the workload `only`, or at all if that is None."""
        side = self._live[index]
        stamp = Stamp(
            id=self.id,
            side=index,
            label=side.label,
            round=f"{self.id}-{number}",
            launch=side.launch,
            criteria=self.criteria,
        )
        place = {"side": index, "round": stamp.round}.items()
        made = [run for run in self.earlier if run.completed and place <= run.comparison.items()]
        self.series[index].runs.extend(made)

        def points() -> list[int]:
            return [point for point in self._points(index) if only in (None, point)][len(made) :]

        if index in self.failed or (self.workloads and not points()):
            return
        title = f"{letter(index)}, {title}"
        try:
            with side.open() as target:
                self.plan_once(target)
                for point in points():
                    salt = self.salt(number, point, None if side.launch else target.base_url)
                    run = stamped(self.measure(target, self.workloads[point], salt, title), stamp)
                    self.series[index].runs.append(run)
                    self.keep(title, run)
                    if not run.completed:
                        cause = next(iter(run.failures), "no cause was given")
                        raise UnreachableError(f"every request failed: {cause}")
        except (UnreachableError, SettingError) as error:
            self._drop(index, error)

    def salt(self, number: int, point: int, address: str | None = None) -> int:
        """Returns the round's salt for all sides, or a new one if this server already had it."""
        salt = self.first_salt + (number - 1) * len(self.workloads) + point
        while (address, salt) in self._sent:
            salt += 2**32
        if address:
            self._sent.add((address, salt))
        return salt

    def _drop(self, index: int, error: UnreachableError | SettingError) -> None:
        """Goes on without a failed side, such as a bad --vary value, if A and another remain."""
        self.failed.add(index)
        message = f"{letter(index)} ({self._live[index].label}): {error}"
        if (
            index == 0
            or self.failed == self._live.keys()
            or len(self.failed) == len(self.sides) - 1
        ):
            raise type(error)(message) from None
        self.say(f"Going on without {message}")
        self.warnings.append(RunWarning("side-failed", message, {"side": letter(index)}))
