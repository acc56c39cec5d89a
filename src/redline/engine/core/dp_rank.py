"""The core's state for one DP rank: a group of workers that share one KV cache."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from redline.engine.core.step_log import StepLog
from redline.engine.core.structured_output import GrammarMasks, Vocabulary
from redline.engine.launch import Launch
from redline.scheduler.plan import Plan
from redline.scheduler.scheduler import Scheduler, SchedulerConfig
from redline.spec.errors import RequestError
from redline.spec.messages import Finished, Load, StepOutputs, Submit
from redline.spec.parallel import RankInfo, layout_of
from redline.spec.settings.capacity import state_pages
from redline.spec.step import PAGE_TOKENS, StepResult


class DpRank:
    """Owns the scheduler, the grammars and the step log of one KV cache.

    `EngineCore` gives it requests, and `Replica` runs its steps. A request stays in one DP rank
    from its arrival to its end. `first` is the first of the rank's workers.
    """

    def __init__(
        self,
        launch: Launch,
        first: RankInfo,
        vocabulary: Vocabulary,
        report: Callable[["DpRank", StepOutputs], None],
    ) -> None:
        self.number, self.replica = first.dp_rank, first.replica
        self.scheduler = Scheduler(_scheduler_config(launch))
        self.grammar_masks = GrammarMasks(vocabulary, self.scheduler, self._admit, self.fail)
        self.step_log = StepLog(launch.settings, first.label)
        self.arriving = 0  # requests whose prompts are on their way from a prefill server
        self._report = report

    def submit(self, submit: Submit) -> None:
        if submit.sampling.grammar:
            self.grammar_masks.start(submit)
        else:
            self._admit(submit)

    def abort(self, request: int) -> None:
        self.scheduler.abort(request)
        self.grammar_masks.forget(request)

    def fail(self, request: int, message: str, *, bad_grammar: bool = True) -> None:
        self.abort(request)
        failure = Finished(request, "error", 0, message, bad_grammar)
        self._report(self, StepOutputs(finished=[failure]))

    def commit(self, plan: Plan, result: StepResult) -> None:
        load = self.scheduler.load()
        outputs = self.scheduler.commit(result)
        self.step_log.committed(
            plan,
            result,
            load,
            generated=len(outputs.tokens) // 4,
            verified=outputs.verified,
            pending_tokens=self.scheduler.pending_tokens,
        )
        self._report(self, outputs)
        if self.grammar_masks.requests:
            self.grammar_masks.advance(outputs)

    def load(self) -> Load:
        load = self.scheduler.load()
        load.queued += self.grammar_masks.held_back + self.arriving
        load.tokens_per_s = self.step_log.tokens_per_s
        load.busy_seconds = self.step_log.busy_seconds
        load.active_seconds = self.step_log.active_seconds
        return load

    def _admit(self, submit: Submit) -> None:
        try:
            prompt = np.frombuffer(submit.prompt, np.int32)
            self.scheduler.submit(submit.request, prompt, submit.sampling)
        except RequestError as error:
            self.fail(submit.request, str(error), bad_grammar=False)


def _scheduler_config(launch: Launch) -> SchedulerConfig:
    settings = launch.settings
    # Only the CPU's kernels give a token the same bits in decode as in prefill.
    reuse: Literal["everything", "prompts"] = (
        "everything" if settings.device == "cpu" and not settings.oea_baseline else "prompts"
    )
    return SchedulerConfig(
        rows=settings.max_running_requests,
        pages=settings.max_total_tokens // PAGE_TOKENS,
        context=settings.context_length,
        vocab=launch.shape.vocab,
        chunk_tokens=settings.chunked_prefill_size,
        reuse="nothing" if settings.disable_radix_cache else reuse,
        state_pages=state_pages(launch.shape, layout_of(settings), settings.kv_cache_dtype),
        page_group=launch.shape.cache_layout(settings.kv_cache_dtype).page_group,
        drafts=launch.shape.drafts,
        stages=settings.pp_size,
    )
