"""The sizes and policies that a scheduler works within."""

from dataclasses import dataclass, field
from typing import Literal

from redline.spec.copies import TierContents

Policy = Literal["sjf", "fcfs", "lpm", "lof", "random"]


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    rows: int  # the most requests that run at once
    pages: int  # at least enough for one request of `context` tokens, and its state
    context: int
    vocab: int
    chunk_tokens: int  # the most prompt and replayed tokens in a step; decoding comes on top
    # What the prefix cache keeps. Generated tokens may be kept only where decode's arithmetic
    # gives the same bits as prefill's.
    reuse: Literal["nothing", "prompts", "everything"]
    state_pages: int = 0  # each request holds this many for its recurrent state
    page_group: int = 1  # this many pages are shared only together; above 1 needs state pages
    drafts: int = 0  # the most draft tokens that a request verifies in a step
    has_draft_head: bool = False
    encoder_blocks: int = 0  # `VisionSpec.body_blocks`, if the model sees
    stages: int = 1  # pipeline stages

    tiers: TierContents = field(default_factory=TierContents)
    copy_pages: int = 64  # the most pages in a copy to the host, or to or from the disk

    policy: Policy = "sjf"
    preemption_threshold: int | None = None  # None if all priorities are equal
    # How long a step with prompts should take while streams run. 0 always takes whole chunks.
    step_seconds: float = 0.0
    # The context length at which a token's attention costs as much as the rest of its work.
    attention_parity: float = float("inf")
