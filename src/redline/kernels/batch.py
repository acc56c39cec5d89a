"""The tensors that describe a step to the kernels. All are on the kernels' device.

A row is a running request's index in the worker's tables. A CUDA graph fixes addresses and sizes,
so on a GPU the tensors are padded, and a count says how much is real. On a CPU nothing is padded,
and a count equals the length that it counts.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from redline.kernels.mailbox import Mailbox
from redline.spec.layers.cache import LayerCache


class Features(NamedTuple):
    """The vision tower's outputs, which take the place of embeddings."""

    values: Tensor  # [any, this rank's columns] in bf16, or in fp32 on a CPU
    rows: Tensor  # int32 [most tokens]: each token's row of `values`, or -1


@dataclass(frozen=True)
class ImageTables:
    """Where the requests' images are, for rope, and what stands for their tokens' embeddings.

    Rope has three position axes. All three are equal for text. An image's tokens share the first,
    and add their row and their column in the image to the other two. The text after an image goes
    on from its largest position, so a token's rope position is its position less a `shift`.
    """

    # int32 [rows, most images + 1, 4]: start, end, columns and the shift after it, for each image
    # from the last to the first. An entry of zeros follows them.
    entries: Tensor
    axis_pairs: tuple[int, int]  # how many pairs of dimensions turn with the row, and the column
    features: Features | None = None  # None where only ids are embedded, as for an MTP head


@dataclass(frozen=True)
class Tables:
    """What lasts from step to step, besides the KV cache. All tensors are int32."""

    pages: Tensor  # [rows, pages per row]; position p is in page pages[row, p // PAGE_TOKENS]
    history: Tensor  # [pages, PAGE_TOKENS] the token at each cached position
    last_tokens: Tensor  # [rows] the token last sampled
    images: ImageTables | None = None  # set if the model sees


@dataclass(frozen=True)
class AttentionWork:
    """The work lists of the GPU's GQA kernels; see `ops/attention/work.py`."""

    decode: Tensor
    decode_count: Tensor
    prefill: Tensor | None  # None in a graph that takes no prompt tokens
    prefill_count: Tensor
    chained: bool  # whether a token may attend to another token of the same step
    # The last layer's lists, if they differ. They leave out the prompt tokens that nothing reads.
    last_layer: "AttentionWork | None" = None
    complete: bool = True  # if not, the tokens that no list has get zeros


@dataclass(frozen=True)
class StateWork:
    """Where the CPU finds recurrent state, and the order in which a step's tokens advance it.

    A state is a sequence of floats spread over a table of pages: all chunks of the first page,
    then those of the next. A run is one request's tokens in this step, of which the last may be
    drafts. Drafts do not change the state. Only their inputs are kept, and the next step first
    replays those that were accepted.
    """

    arena: Tensor  # fp32 [chunks per page, pages, floats per chunk]: a view of the cache's memory
    drafts: int  # how many drafts' inputs a state can keep
    # The other tensors are int32.
    tables: Tensor  # [runs + snapshots, pages per state]
    runs: Tensor  # [runs, 5] start in `order`, tokens, non-draft tokens, inputs to replay, position
    order: Tensor  # [tokens] indices into the batch, sorted by row and then by position
    saves: Tensor  # [tokens] the table that gets a snapshot of the state after this token, or -1


@dataclass(frozen=True)
class StateLists:
    """The GPU's counterpart of `StateWork`; see `ops/delta/work.py`."""

    arena: Tensor
    drafts: int
    tables: Tensor  # [rows + snapshots, pages per state]
    runs: Tensor
    run_count: Tensor
    chunks: Tensor | None  # None, like `prompts`, in a graph that takes no prompt tokens
    chunk_count: Tensor
    prompts: Tensor | None
    prompt_count: Tensor
    layers: int  # that share a request's state


@dataclass(frozen=True)
class Batch:
    """A step's tokens. All tensors are int32."""

    count: Tensor  # [1], or [3]; see `has_prompt_range`
    token_ids: Tensor  # [tokens]; FEEDBACK stands for the row's last sampled token
    rows: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens] page * PAGE_TOKENS + offset: where the token is cached
    tables: Tables
    work: AttentionWork | None = None
    decoding: bool = False  # whether the step holds no prompt tokens
    state: StateWork | StateLists | None = None
    block: int = 0  # for DSpark's drafter, the tokens come in blocks of this many
    # [1] on a GPU, if the step may hold prompt tokens: how many of its first tokens are such
    prompt_count: Tensor | None = None

    @property
    def features(self) -> Features | None:
        """None unless the batch may hold an image's tokens."""
        images = self.tables.images
        return images.features if images and not self.decoding else None


def has_prompt_range(count: Tensor) -> bool:
    """Whether the count is followed by the indices at which the step's prompt tokens start and end.

    With FP8 activations, it is in every step that may hold prompt tokens. Only GEMMs and the
    routing read the range.
    """
    return len(count) == 3


@dataclass(frozen=True)
class LogitsIndices:
    """The tokens whose logits are wanted. Each is called a read. All tensors are int32."""

    count: Tensor  # [1]
    tokens: Tensor  # [reads] index into the batch
    rows: Tensor  # [reads]
    positions: Tensor  # [reads] the read token's position; the sampled token comes one later
    targets: Tensor  # [reads] the token to score, or SAMPLE


class KvPages(NamedTuple):
    """One GQA layer's KV cache: [pages, kv heads, PAGE_TOKENS, head dim] in fp32, bf16 or e4m3.

    e4m3 stores x / scale, clamped to ±448. The other types ignore the scales. Keys and values may
    be two halves of each page, except for the CPU's kernels and for prompts' attention.
    """

    keys: Tensor
    values: Tensor
    key_scale: float = 1.0
    value_scale: float = 1.0


class PickedBlocks(NamedTuple):
    """A token sees these blocks of `size` tokens, and its own block if that is unfinished."""

    blocks: Tensor  # int32 [tokens, k], from `Kernels.index_topk`
    size: int


class Arena(NamedTuple):
    """The cache memory of MLA and compressed attention, as `spec/layers/cache.py` lays it out."""

    data: Tensor  # uint8 [pages, page bytes]
    state_tables: Tensor  # int32 [rows + snapshots, pages per state]
    # int32 [most snapshots, 3]: a row, a number of tokens, and the table that gets a copy of the
    # row's rings as they are after that many tokens. The batch must hold the last of those tokens.
    snapshots: Tensor
    snapshot_count: Tensor  # int32 [1]


class SparseCache(NamedTuple):
    """One layer's part of an `Arena`."""

    arena: Arena
    layer: LayerCache


class BlockOutput(NamedTuple):
    """The output of attention or an MLP (a residual branch), as parts that are not yet added up.

    The kernel that adds it to the residual also sums the parts, always in order. `values` is:

    - [tokens, hidden] in the plain case.
    - [tokens * k, hidden] with `weights` [tokens, k]. A token's output is the weighted sum of its
      k rows. A row of weight 0 is skipped, and may hold anything.
    - [tokens * slices, hidden] after a split-K GEMM on a GPU.
    - [ranks * tokens, hidden] with several `ranks`, each of which computed one part. Their sum is
      rounded to the activations' type.
    """

    values: Tensor
    weights: Tensor | None = None
    shared: Tensor | None = None  # [tokens, hidden] on a GPU, a shared expert's output, added last
    shared_logits: Tensor | None = None  # fp32 [tokens, 1]; their sigmoid weights `shared`
    ranks: int = 1
    slices: int = 1
    mailbox: Mailbox | None = None  # the above is one rank's part, which the norm kernel exchanges
