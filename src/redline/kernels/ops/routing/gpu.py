"""Launches route.cu, which selects experts and groups the tokens by expert for the GEMMs."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from redline.kernels.batch import Batch, has_prompt_range
from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Runtime, Struct
from redline.kernels.layer_weights import ScoredRouter
from redline.kernels.token_sizes import generated_group_size, group_size
from redline.spec.errors import CheckpointError

_MAX_EXPERTS, _MAX_CHOICES = 1024, 32
_COUNTER_PITCH = 32
# Up to this many tokens, one block is faster than several that must synchronize.
_ONE_BLOCK_TOKENS = 32
_SPREAD_TOKENS = 4  # a block takes only this many while there are idle SMs


@dataclass(frozen=True)
class Groups:
    """A routing's result on the GPU: each token's experts, and the tokens grouped by expert."""

    ids: Tensor
    weights: Tensor
    size: int  # the most tokens in a group
    count: Tensor  # the number of groups; without `lists`, the number of tokens
    # The groups and slots that route.cu describes. Without them, each slot is its own group.
    lists: tuple[Tensor, Tensor] | None
    # If prompt tokens have groups of their own, this is the step's count with their range. `size`
    # is then that of the other groups.
    kinds: Tensor | None = None


class Rule(NamedTuple):
    """How a router chooses and weights experts."""

    renormalize: bool
    scale: float = 1.0
    scoring: int = 0  # SCORING in route.cu
    bias: Tensor | None = None
    table: Tensor | None = None
    # Hash routing finds the token ids through the history and the tokens' cache slots.
    tokens_at: tuple[Tensor | None, Tensor | None] = None, None
    held: range | None = None

    @classmethod
    def of(cls, router: ScoredRouter) -> "Rule":
        scoring = 1 if router.scoring == "sigmoid" else 2
        return cls(router.renormalize, router.scale, scoring, router.bias, router.table)

    def to_struct(self) -> Struct:
        """`struct Rule` in select_experts.cuh."""
        return self.bias, self.table, *self.tokens_at, self.renormalize, float(self.scale)


def logit_slices(logits: Tensor | None) -> tuple[int, int]:
    """The number of split-K slices and the row pitch of logits [tokens, experts(, slices)]."""
    if logits is None:
        return 1, 0
    slices = logits.shape[2] if logits.dim() == 3 else 1
    return slices, logits.stride(0) // slices


class Router:
    """Launches routing. It owns the counters that blocks share, which are zero between launches."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._counters = torch.zeros(
            (_MAX_EXPERTS + 1) * _COUNTER_PITCH, dtype=torch.int32, device=runtime.device
        )

    def route(
        self,
        logits: Tensor,
        k: int,
        renormalize: bool,
        count: Tensor,
        baseline: int = 0,
        held: range | None = None,
    ) -> Groups:
        tokens, experts = logits.shape[:2]
        ids, weights = count.new_empty(tokens, k), logits.new_empty(tokens, k)
        groups = self._allocate(ids, weights, experts, count, needs_lists=bool(baseline or held))
        self._launch(groups, experts, count, logits, Rule(renormalize, held=held), baseline)
        return groups

    def route_scored(
        self,
        logits: Tensor,
        router: ScoredRouter,
        batch: Batch,
        baseline: int = 0,
        held: range | None = None,
    ) -> Groups:
        (tokens, experts), count = logits.shape[:2], batch.count
        baseline = baseline if router.table is None else 0
        ids, weights = count.new_empty(tokens, router.k), logits.new_empty(tokens, router.k)
        # A table that was remapped after pruning may name one expert for all of a token's choices.
        repeats = 1 if router.table is None else router.k
        groups = self._allocate(ids, weights, experts, count, bool(baseline or held), repeats)
        rule = Rule.of(router)._replace(tokens_at=(batch.tables.history, batch.slots), held=held)
        self._launch(groups, experts, count, logits, rule, baseline)
        return groups

    def group(self, ids: Tensor, weights: Tensor, experts: int, count: Tensor) -> Groups:
        """Only groups choices that were made elsewhere. A token's experts must be distinct."""
        groups = self._allocate(ids, weights, experts, count, needs_lists=False)
        if groups.lists is not None:
            self._launch(groups, experts, count, None, Rule(False), 0)
        return groups

    def _allocate(
        self,
        ids: Tensor,
        weights: Tensor,
        experts: int,
        count: Tensor,
        needs_lists: bool,
        repeats: int = 1,
    ) -> Groups:
        """`repeats` is the most times that one token can choose the same expert."""
        tokens, choices = ids.shape
        if experts > _MAX_EXPERTS or choices > _MAX_CHOICES:
            raise CheckpointError(
                f"the GPU router picks up to {_MAX_CHOICES} of {_MAX_EXPERTS} experts, not "
                f"{choices} of {experts}; serve this model with --device cpu"
            )
        size = group_size(tokens, choices, experts, self._runtime.card)
        kinds, unfilled = None, experts  # each expert has at most one unfilled group of a kind
        if has_prompt_range(count):
            size = generated_group_size(tokens, choices, experts, self._runtime.card)
            kinds, unfilled = count, 2 * experts
        if size == 1 and not needs_lists:
            return Groups(ids, weights, size, count, None)
        most_groups = min(ids.numel(), unfilled + ids.numel() // size)
        lists = ids.new_empty(most_groups, 4), ids.new_empty(experts, tokens * repeats)
        return Groups(ids, weights, size, ids.new_empty(1), lists, kinds)

    def _launch(
        self,
        out: Groups,
        experts: int,
        count: Tensor,
        logits: Tensor | None,
        rule: Rule,
        baseline: int,
    ) -> None:
        tokens, choices = out.ids.shape
        one_block = baseline > 0 or tokens <= _ONE_BLOCK_TOKENS * (2 if logits is None else 1)
        warps = max(32 if one_block and tokens > 8 else 8, -(-experts // 32))
        slices, pitch = logit_slices(logits)
        build = kernel(
            "ops/routing/route.cu",
            warps * 32,
            EXPERTS=experts,
            TOP_K=choices,
            THREADS=warps * 32,
            SLICES=slices,
            SCORING=rule.scoring,
            HASHED=rule.table is not None,
            GIVEN=logits is None,
            GROUPS=out.lists is not None,
            KINDS=out.kinds is not None,
            BASELINE=baseline,
            FIRST_HELD=rule.held.start if rule.held else 0,
            HELD=len(rule.held or ()),
        )
        groups, slots = out.lists or (None, None)
        sm_count = self._runtime.card.sm_count
        spread = min(-(-tokens // _SPREAD_TOKENS), sm_count)
        self._runtime.launch(
            build,
            1 if one_block else min(max(-(-tokens // warps), spread), 4 * sm_count),
            *(logits, count, out.ids, out.weights, slots, groups, out.count, self._counters),
            rule.to_struct(),
            *(pitch, out.size, tokens if slots is None else slots.shape[1]),
        )
