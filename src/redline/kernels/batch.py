"""The tensors that describe a step to the kernels. All are on the kernels' device.

A CUDA graph fixes addresses and sizes, so on a GPU these are padded and a count says how much
is real. On a CPU nothing is padded, and a count equals the length that it counts.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from redline.spec.shape import DeltaShape


@dataclass(frozen=True)
class Tables:
    """What lasts from step to step, besides keys and values. All int32."""

    pages: Tensor  # [rows, pages per row]; position p is in page pages[row, p // PAGE_TOKENS]
    history: Tensor  # [pages, PAGE_TOKENS] the token at each cached position
    last_tokens: Tensor  # [rows] the token last sampled


@dataclass(frozen=True)
class AttentionWork:
    """The GPU attention kernels' work lists; see `attention/work.py`."""

    decode: Tensor
    decode_count: Tensor
    prefill: Tensor | None  # None where the step cannot hold prompt tokens
    prefill_count: Tensor
    chained: bool  # tokens may attend to others of the same step


@dataclass(frozen=True)
class StateWork:
    """Where recurrent state lives, and the order in which a step's tokens advance it.

    A state is a run of floats spread over a table of pages: a page's chunks, then the next page's.
    A row's unsettled tokens are drafts. They leave its state alone, and only their inputs are
    kept; the next step first replays those that were accepted.
    """

    arena: Tensor  # fp32 [chunks per page, pages, floats per chunk]: the cache's own memory
    drafts: int  # the inputs that a state has room for
    # The rest are int32.
    tables: Tensor  # [runs + snapshots, pages per state]
    runs: Tensor  # [runs, 5] place in `order`, tokens, settled tokens, inputs to replay, position
    order: Tensor  # [tokens] by row, then by position
    saves: Tensor  # [tokens] the table that gets a copy of the state after this token, or -1


@dataclass(frozen=True)
class StateLists:
    """`StateWork` as the GPU's kernels take it; see `delta/work.py`."""

    arena: Tensor
    drafts: int
    tables: Tensor  # [rows + snapshots, pages per state]
    runs: Tensor
    run_count: Tensor
    chunks: Tensor | None  # None, like `prompts`, where the step cannot hold prompt tokens
    chunk_count: Tensor
    prompts: Tensor | None
    prompt_count: Tensor


@dataclass(frozen=True)
class Batch:
    """A step's tokens. All tensors are int32."""

    count: Tensor  # [1]
    token_ids: Tensor  # [tokens], or FEEDBACK
    rows: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens] page * PAGE_TOKENS + offset: where the token is cached
    tables: Tables
    work: AttentionWork | None = None
    decoding: bool = False  # the step holds no prompt tokens
    state: StateWork | StateLists | None = None


@dataclass(frozen=True)
class LogitsIndices:
    """The tokens whose logits are wanted. All int32."""

    count: Tensor  # [1]
    tokens: Tensor  # [reads] index into the batch
    rows: Tensor  # [reads]
    positions: Tensor  # [reads] of the token read; the token drawn will sit one later
    targets: Tensor  # [reads] the token to score, or SAMPLE


class KvPages(NamedTuple):
    """One layer's cache: [pages, kv heads, PAGE_TOKENS, head dim] in fp32, bf16 or e4m3.

    e4m3 stores x / scale, clamped to ±448. The other types ignore the scales.
    """

    keys: Tensor
    values: Tensor
    key_scale: float = 1.0
    value_scale: float = 1.0


class Rope(NamedTuple):
    """Each query and key head is RMS-normed, if there are `norms`, and then rotated by halves."""

    rotations: Tensor  # fp32 [positions, dims]: cosines, then sines, for a head's first dims
    norms: tuple[Tensor, Tensor] | None  # fp32 [head dim], for queries and for keys
    eps: float
    gated: bool = False  # a gate follows each query head; the head's result takes its sigmoid


class DeltaWeights(NamedTuple):
    """A delta-net layer's small weights, in fp32."""

    shape: DeltaShape
    conv: Tensor  # [channels, 1, width], the newest input last
    log_rates: Tensor  # [value heads]
    rate_biases: Tensor  # [value heads]
    gain: Tensor  # [value dim]
    eps: float


class BlockOutput(NamedTuple):
    """A block's output, not yet added to the residual.

    With `weights` [tokens, k], `values` is [tokens * k, hidden] and a token's output is the
    weighted sum of its k rows, in order; a row of weight 0 may hold anything, and is skipped.
    Without, `values` is [tokens, hidden]. On a GPU, a shared expert's row may follow apart;
    or a token may have a row for each of several `slices` of a long sum, which are added in order.

    With several `ranks`, `values` is [ranks * tokens, hidden]: each rank's part of the output. The
    parts are added in the order of the ranks, and their sum is rounded to the activations' type.
    """

    values: Tensor
    weights: Tensor | None = None
    shared: Tensor | None = None  # [tokens, hidden]
    shared_logits: Tensor | None = None  # fp32 [tokens, 1]; their sigmoid is its weight
    ranks: int = 1
    slices: int = 1


class ExpertLayer(NamedTuple):
    """A softmax router and its experts, all packed. A pair is a gated product, and a second one."""

    router: Any  # with a shared expert, the logit of its gate follows the experts'
    routed: tuple[Any, Any]
    shared: tuple[Any, Any] | None
    k: int
    renormalize: bool


class SharedExpert(NamedTuple):
    """The expert that every token gets, weighted by the sigmoid of the token's logit."""

    up: Any  # packed, and gated
    down: Any
    logits: Tensor | None  # fp32 [tokens, 1]; without them the weight is one
