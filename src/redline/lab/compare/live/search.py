"""Searches the settings of several `--vary` flags for the best, and confirms it against A."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from time import monotonic

import numpy as np
from msgspec import structs

from redline.lab.bench.sweep import SweepRequest
from redline.lab.client.workload import Workload
from redline.lab.compare.criteria import METRICS
from redline.lab.compare.live.replay import replay
from redline.lab.compare.live.rounds import DEFAULT_STOPS, LiveSide, Rounds
from redline.lab.compare.live.sides import Launch
from redline.lab.compare.live.surrogate import estimate
from redline.lab.compare.rows import TOLERATED_FAILURES
from redline.lab.compare.runs.series import Series
from redline.lab.compare.runs.stamp import Stamp, stamped
from redline.lab.errors import UnreachableError
from redline.lab.records import RunRecord
from redline.spec.errors import SettingError

_MOST_TRIALS = 4  # for one setting
_TRIALS_PER_SETTING = 1.5  # the limit on the mean over the grid, however noisy the machine is
# The trials end when the other settings' expected improvements add up to this share of the margin.
_REGRET = 1 / 3
_POOR = 0.8  # lower scores are raised to this share of the median; see `_rank`
_FINAL_STOPS = (3, 6, 16)  # a search's gain is often large, and three rounds can then prove it
_FIRST_FAILURES = 6  # after so many failures and no success, the command is taken to be wrong


@dataclass
class Search:
    """Owns the trials of one search. A trial is one start of one setting, with a run at each load.

    The command calls `run`, and can read the results so far after an error or Ctrl-C. Trials only
    pick a challenger. Its gain comes from `final` alone, since the best of many noisy trials is
    also a lucky one. Records are found again by a hash of the command, workload and `asked`.
    """

    settings: Sequence[Launch]
    rounds: Rounds  # it is never run, and only holds the live sides and the callbacks
    request: SweepRequest
    asked: object  # all else that shapes a run, such as the back end

    def __post_init__(self) -> None:
        criteria, workloads = self.rounds.criteria, self.request.workloads()
        self.metric = (criteria.metrics or [_usual_metric(workloads[0])])[0]
        if self.metric.endswith("goodput") and not workloads[0].goodput:
            raise SettingError(f"--metric {self.metric} needs limits, like --goodput ttft:500")
        self.rounds.criteria = structs.replace(criteria, metrics=criteria.metrics or (self.metric,))
        self.trials: list[tuple[int, list[float]]] = []  # a setting, and its metric at each load
        self.failures: dict[int, str] = {}
        self.ranking: list[int] = []  # the settings that ran and never failed, the best first
        self.final: Rounds | None = None  # the rounds of the two `finalists`, A first
        self.finalists: tuple[int, ...] = ()
        self._sides = [side for side in self.rounds.sides if isinstance(side, LiveSide)]
        self._ids = [_hashed(side.launch, workloads, self.asked) for side in self._sides]
        self._grid = np.array([setting.values for setting in self.settings])

    def run(self, stops: Sequence[int]) -> None:
        self._resume()
        seconds: list[float] = []
        short = _FINAL_STOPS if stops == DEFAULT_STOPS else stops
        half = (self.rounds.deadline - monotonic()) / 2
        while (index := self._next()) is not None:
            began, usual = monotonic(), float(np.mean(seconds or [0]))
            for_final = min(2 * short[0] * usual, half)
            if len(self.ranking) > 1 and began + usual + for_final > self.rounds.deadline:
                self.rounds.say("--budget allows no more trials.")
                break
            self._try(index)
            seconds.append(monotonic() - began)
        while len(self.ranking) > 1:
            a = min(self.ranking)
            self.finalists = a, next(one for one in self.ranking if one != a)
            name = _hashed([self._ids[one] for one in self.finalists], self.rounds.criteria)
            sides = [self._sides[one] for one in self.finalists]
            self.final = replace(self.rounds, sides=sides, id=name, first_salt=int(name, 16))
            self.rounds.say(f"Confirming B ({sides[1].label}) against A ({sides[0].label}).")
            # A side without any goodput needs four rounds for a verdict.
            no_zeros = all(np.all(self.values(one)) for one in self.finalists)
            try:
                return self.final.run(short if no_zeros else stops)
            except (UnreachableError, SettingError) as error:
                self._fail(self.finalists[self.final.failed.pop()], str(error))
                self.final = None

    def values(self, index: int) -> list[list[float]]:
        return [values for setting, values in self.trials if setting == index]

    def _rank(self) -> None:
        """A trial scores its share of the best value, averaged over the loads.

        The best setting is often next to one that fails or collapses, which must not drag it down.
        So low scores are clipped, and a failure only lowers the chance that its values will run.
        """
        tried = [index for index, _ in self.trials if index not in self.failures]
        shared = self._grid[:, None] == self._grid[[*tried, *self.failures]]
        self._gains = ((shared[:, : len(tried)].sum(1) + 1) / (shared.sum(1) + 1)).min(1)
        self.ranking = []
        if tried:
            values = np.array([each for index, each in self.trials if index in tried], float)
            values = values if METRICS[self.metric].higher_is_better else 1 / values.clip(1e-9)
            scores = (values / values.max(0).clip(1e-9)).mean(1)
            expected, gains = estimate(self._grid, tried, scores.clip(_POOR * np.median(scores)))
            self._gains *= gains
            self.ranking = sorted({*tried}, key=lambda index: -expected[index])

    def _next(self) -> int | None:
        """Picks the greatest expected improvement, or the leader if that has had fewer trials."""
        counts = np.bincount([index for index, _ in self.trials], minlength=len(self.settings))
        if not counts[0] and 0 not in self.failures:
            return 0
        leader, gains = self.ranking[:1], self._gains.copy()
        gains[[*leader, *self.failures, *np.flatnonzero(counts >= _MOST_TRIALS)]] = -1
        rival, left = int(gains.argmax()), gains.max() >= 0
        if not leader and (not left or len(self.failures) >= _FIRST_FAILURES):
            raise UnreachableError(f"no setting has run. The first: {self.failures[0]}")
        # The search does not end early until it has had as many trials as the flags have values.
        informed = len(self.trials) >= sum(len(set(values)) for values in self._grid.T)
        if not left or (informed and gains.clip(0).sum() <= _REGRET * self.rounds.criteria.margin):
            return None
        spent = len(self.trials) >= _TRIALS_PER_SETTING * len(self.settings)
        return None if spent else min([rival, *leader], key=lambda index: counts[index])

    def _try(self, index: int) -> None:
        """A trial's runs are stored together, so that a resumed search finds every load."""
        rounds, side, name = self.rounds, self._sides[index], self._ids[index]
        title, number = f"trial {len(self.trials) + 1}", len(self.values(index))
        stamp = Stamp(id=name, side=0, label=side.label, round=f"{number}", launch=side.launch)
        try:
            with side.open() as target:
                rounds.plan_once(target)
                runs = [
                    rounds.measure(target, workload, rounds.salt(number + 1, point), title)
                    for point, workload in enumerate(rounds.workloads)
                ]
        except (UnreachableError, SettingError) as error:
            return self._fail(index, str(error))
        for run in runs:
            rounds.keep(f"{title}, {side.label}", stamped(run, stamp))
        self._add(index, runs)

    def _add(self, index: int, runs: list[RunRecord]) -> None:
        for run in runs:
            if (run.failed or 0) > TOLERATED_FAILURES * (run.completed or 0):
                cause = next(iter(run.failures), "no cause was given")
                return self._fail(index, f"{run.failed} of its requests failed: {cause}")
            if getattr(run, self.metric) is None:
                raise SettingError(f"these runs do not measure {self.metric}; see --metric")
        self.trials.append((index, [getattr(run, self.metric) for run in runs]))
        self._rank()

    def _fail(self, index: int, cause: str) -> None:
        self.failures[index] = cause
        self._rank()
        self.rounds.say(f"Going on without {self.settings[index].label}: {cause}")

    def _resume(self) -> None:
        found: dict[tuple[str, str], list[RunRecord]] = {}
        for run in self.rounds.earlier:
            if (name := run.comparison.get("id")) in self._ids:
                found.setdefault((name, str(run.comparison.get("round"))), []).append(run)
        if first := next(iter(found.values()), None):
            workloads = replay(Series("the search", first), self.request)
            self.rounds.workloads = [replace(one, flush_cache=True) for one in workloads]
            self.rounds.say(f"Resuming from {first[0].started_at}; another --tag starts anew.")
            for (name, _), runs in found.items():
                if [run.workload for run in runs] == [run.workload for run in first]:
                    self._add(self._ids.index(name), runs)


def _usual_metric(workload: Workload) -> str:
    if workload.goodput:
        return "output_goodput"
    if workload.request_rate:  # every setting that keeps up has the same throughput
        return "mean_e2e_latency_ms"
    return "turn_throughput" if workload.agentic else "output_throughput"


def _hashed(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]
