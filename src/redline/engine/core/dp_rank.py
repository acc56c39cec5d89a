"""The core's state for one DP rank: a group of workers that share one KV cache."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from redline.engine.core.step_log import StepLog
from redline.engine.core.structured_output import GrammarMasks, Vocabulary
from redline.engine.launch import Launch
from redline.scheduler.config import SchedulerConfig
from redline.scheduler.pixels import PixelStore
from redline.scheduler.plan import Plan
from redline.scheduler.scheduler import Scheduler
from redline.spec.copies import TierContents
from redline.spec.cost.floor import attention_parity
from redline.spec.cost.memory import stored_page_bytes
from redline.spec.errors import RequestError
from redline.spec.messages import Finished, Load, StepOutputs, Submit
from redline.spec.parallel import RankInfo, layout_of
from redline.spec.settings.capacity import state_pages
from redline.spec.sharding import stage_shares
from redline.spec.step import PAGE_TOKENS, StepResult

# The most bytes of one rank in a copy to the host or the disk. Its pages are held until it ends.
_COPY_BYTES = 128 << 20
# A running stream should not pause for much longer while prompts are computed.
_STREAM_PAUSE_SECONDS = 0.16
# In choosing a DP rank, each of its requests counts as this many prompt tokens to compute, plus
# this share of the tokens that it holds.
_REQUEST_TOKENS, _HELD_SHARE = 256, 8


class DpRank:
    """Owns the scheduler, the grammars and the step log of one KV cache.

    `EngineCore` gives it requests, and `Replica` runs its steps. A request stays in one DP rank
    from its arrival to its end. `first` is the first of the rank's workers.
    """

    def __init__(
        self,
        launch: Launch,
        first: RankInfo,
        tiers: TierContents,
        vocabulary: Vocabulary,
        report: Callable[["DpRank", StepOutputs], None],
        pixels: PixelStore,
    ) -> None:
        self.number, self.replica = first.dp_rank, first.replica
        self.scheduler = Scheduler(_scheduler_config(launch, tiers), pixels)
        self.has_tiers = bool(tiers.host_pages)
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
            self.scheduler.submit(submit.request, prompt, submit.sampling, submit.call)
        except RequestError as error:
            self.fail(submit.request, str(error), bad_grammar=False)


def choose_dp_rank(dp_ranks: Sequence[DpRank], submit: Submit) -> DpRank:
    """A conversation's next turn goes where its prefix is, in any tier, however busy that rank is.

    Any other request goes to the rank with the least work, less the prefix that it has cached.
    """
    if len(dp_ranks) == 1:
        return dp_ranks[0]
    prompt, sampling = np.frombuffer(submit.prompt, np.int32), submit.sampling
    keys = dp_ranks[0].scheduler.prefixes.keys_of(prompt, sampling.cache_salt, sampling.images)

    def cost(dp_rank: DpRank) -> tuple[int, int, int]:
        scheduler, load = dp_rank.scheduler, dp_rank.load()
        cached = scheduler.prefixes.cached_tokens(keys)
        continued = scheduler.prefixes.continued_tokens(keys, len(prompt))
        work = scheduler.pending_tokens + _REQUEST_TOKENS * (load.running + load.queued)
        work += load.used_tokens // _HELD_SHARE
        if 2 * cached <= continued:  # most of that conversation has been evicted
            continued = 0
        return -continued, work - cached, scheduler.prefixes.cached_pages

    return min(dp_ranks, key=cost)


def _scheduler_config(launch: Launch, tiers: TierContents) -> SchedulerConfig:
    settings = launch.settings
    # Only the CPU's kernels give a token the same bits in decode as in prefill.
    alike = settings.device == "cpu" and not (settings.oea_baseline or launch.shape.fp8_prompts)
    reuse: Literal["everything", "prompts"] = "everything" if alike else "prompts"
    share = stage_shares(launch.shape, layout_of(settings))[0]
    threshold = settings.priority_scheduling_preemption_threshold
    vision, chunk = launch.shape.loaded_vision, settings.chunked_prefill_size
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
        has_draft_head=launch.shape.uses_draft_head,
        encoder_blocks=vision.body_blocks(settings.context_length, chunk) if vision else 0,
        stages=settings.pp_size,
        tiers=tiers,
        copy_pages=max(_COPY_BYTES // stored_page_bytes(share, settings.kv_cache_dtype), 1),
        policy=settings.schedule_policy,
        preemption_threshold=threshold if settings.enable_priority_scheduling else None,
        step_seconds=_STREAM_PAUSE_SECONDS / settings.pp_size,
        attention_parity=attention_parity(launch.shape),
    )
