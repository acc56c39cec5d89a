"""Keeps one copy of the model busy: plans its steps, hands them over, and commits the results."""

import dataclasses
from collections import deque
from collections.abc import Sequence

from redline.engine.core.dp_rank import DpRank
from redline.engine.executor.base import ReplicaExecutor
from redline.scheduler.plan import Plan
from redline.spec.settings.table import Settings
from redline.spec.step import DpPadding, Step, no_ints


class Replica:
    """Drives the DP ranks that share one copy of the MoE layers. `EngineCore` calls `advance`.

    Those ranks must step together, so one without work runs an empty step. It keeps one more step
    in flight than there are pipeline stages, so that the host plans while the device runs.
    """

    def __init__(
        self, settings: Settings, dp_ranks: Sequence[DpRank], executor: ReplicaExecutor
    ) -> None:
        self.dp_ranks, self.executor = dp_ranks, executor
        self._pipelined = settings.pp_size > 1
        self._depth = settings.pp_size + (not settings.disable_overlap_schedule)
        self._empty = Step.empty()
        if self._pipelined:
            self._empty = dataclasses.replace(
                self._empty, accepted=no_ints(), next_draft_slots=no_ints()
            )
        self._in_flight: deque[list[Plan | None]] = deque()
        self._unmasked: dict[int, Plan] = {}  # by DP rank, the newest plans that still need masks

    def advance(self) -> bool:
        """Sends masks, submits a step or commits one. Returns False if it can do none now."""
        if self._unmasked:
            # Masks need the earlier steps' tokens. A pipeline has committed those before it plans.
            earlier = len(self._in_flight) > 1 and not self._pipelined
            return self._commit() if earlier else self._mask()
        plans_late = not self._pipelined and all(
            dp_rank.scheduler.should_plan_late for dp_rank in self.dp_ranks
        )
        if len(self._in_flight) < self._depth and not plans_late:
            schedulers = [dp_rank.scheduler for dp_rank in self.dp_ranks]
            streams = len(schedulers) > 1 and any(each.has_streams for each in schedulers)
            plans = [each.plan(other_streams=streams) for each in schedulers]
            if any(plans):
                self._submit(plans)
                return True
        return bool(self._in_flight) and self._commit()

    def _submit(self, plans: list[Plan | None]) -> None:
        steps = [plan.step if plan else self._empty for plan in plans]
        if len(steps) > 1:
            padding = DpPadding(*map(max, *(step.padding for step in steps)))
            steps = [dataclasses.replace(step, dp_padding=padding) for step in steps]
        self.executor.submit(steps)
        self._in_flight.append(plans)
        self._unmasked = {number: plan for number, plan in enumerate(plans) if plan and plan.masked}

    def _mask(self) -> bool:
        waiting = len(self._unmasked)
        for number, plan in list(self._unmasked.items()):
            drafts = plan.step.known_drafts() if self._pipelined else self.executor.drafts(number)
            if drafts is not None:
                del self._unmasked[number]
                self.executor.sample(
                    number, self.dp_ranks[number].grammar_masks.masks(plan.masked, drafts)
                )
        return len(self._unmasked) < waiting

    def _commit(self) -> bool:
        if (results := self.executor.collect()) is None:
            return False
        for dp_rank, plan, result in zip(
            self.dp_ranks, self._in_flight.popleft(), results, strict=True
        ):
            if plan:
                dp_rank.commit(plan, result)
        return True
