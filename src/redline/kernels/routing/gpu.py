from dataclasses import dataclass

import torch
from torch import Tensor

from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Runtime
from redline.spec.errors import CheckpointError

_MAX_EXPERTS, _MAX_CHOICES = 1024, 32
_COUNTER_PITCH = 32
_ONE_BLOCK_TOKENS = 64  # up to here, one block is quicker than a meeting of several


@dataclass(frozen=True)
class Groups:
    """Tokens sorted by expert; route.cu describes the lists."""

    ids: Tensor
    weights: Tensor
    slots: Tensor
    groups: Tensor
    count: Tensor
    size: int  # the most tokens in a group


class Router:
    """Owns the counters that blocks share, which are zero between launches."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._counters = torch.zeros(
            (_MAX_EXPERTS + 1) * _COUNTER_PITCH, dtype=torch.int32, device=runtime.device
        )

    def route(self, logits: Tensor, k: int, renormalize: bool, count: Tensor, size: int) -> Groups:
        tokens, experts = logits.shape
        ids, weights = count.new_empty(tokens, k), logits.new_empty(tokens, k)
        return self._launch(logits, renormalize, ids, weights, experts, count, size)

    def group(self, ids: Tensor, weights: Tensor, experts: int, count: Tensor, size: int) -> Groups:
        """For choices made elsewhere. A token's experts must be distinct."""
        return self._launch(None, False, ids, weights, experts, count, size)

    def _launch(
        self,
        logits: Tensor | None,
        renormalize: bool,
        ids: Tensor,
        weights: Tensor,
        experts: int,
        count: Tensor,
        size: int,
    ) -> Groups:
        tokens, k = ids.shape
        if experts > _MAX_EXPERTS or k > _MAX_CHOICES:
            raise CheckpointError(
                f"the GPU router picks up to {_MAX_CHOICES} of {_MAX_EXPERTS} experts, not {k} of "
                f"{experts}; serve this model with --device cpu"
            )
        most_groups = min(tokens * k, experts + tokens * k // size)
        lists = ids.new_empty(experts, tokens), ids.new_empty(most_groups, 4), ids.new_empty(1)
        one_block = tokens <= _ONE_BLOCK_TOKENS
        warps = max(32 if one_block and tokens > 8 else 8, -(-experts // 32))
        defines = {"EXPERTS": experts, "TOP_K": k, "THREADS": warps * 32, "GIVEN": logits is None}
        self._runtime.launch(
            kernel("routing/route.cu", warps * 32, **defines),
            1 if one_block else min(-(-tokens // warps), 4 * self._runtime.card.processors),
            *(logits, count, ids, weights, *lists, self._counters),
            *(0 if logits is None else logits.stride(0), renormalize, size, tokens),
        )
        return Groups(ids, weights, *lists, size)
