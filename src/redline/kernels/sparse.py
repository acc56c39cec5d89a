"""What GLM-5 and DeepSeek-V4 need besides `Kernels`, and the tensors that those operations take.

A GPU has them only at the published widths; see `ModelShape.gpu_obstacle`. None is told about
spans: each works from the tokens' rows and positions, and the page tables. Rope turns adjacent
pairs throughout, by `rotations` [positions, dims]: cosines, then sines. Small weights and streams
are fp32.

A GPU's kernels overlap, and read some inputs before the kernel ahead of them has ended. Those must
be *settled*: a product must have been launched since they were written. `places` always must be.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from redline.kernels.batch import Batch, BlockOutput
from redline.kernels.interface import Kernels, Packed, Routing
from redline.spec.shape import Scoring, StreamShape
from redline.spec.sparse_cache import LayerCache, Pool, Ring

Shares = Any  # of a hyper-connection, in the form that its device takes


class Arena(NamedTuple):
    """The memory that `spec/sparse_cache.py` lays out. The tables are int32."""

    data: Tensor  # uint8 [pages, page bytes]
    state_tables: Tensor  # [rows + snapshots, pages per state]
    # [room, 3] a row, a number of tokens, and the table that gets a copy of the row's rings as
    # they are after that many. It is made by a batch that holds the last of those tokens.
    snapshots: Tensor
    snapshot_count: Tensor  # [1]


class SparseCache(NamedTuple):
    arena: Arena
    layer: LayerCache


class LatentNorms(NamedTuple):
    query_gain: Tensor
    row_gain: Tensor  # of as many of the row's first values
    eps: float
    # The index key has a layer norm, whose epsilon does not come from the model's config.
    key_gain: Tensor | None = None
    key_bias: Tensor | None = None
    key_eps: float = 1e-6


class Compression(NamedTuple):
    offsets: Tensor  # [ratio, values] added to the logits, by a token's place in its block
    gain: Tensor
    eps: float


class Router(NamedTuple):
    """Experts are chosen by score plus `bias`, or looked up in `table`."""

    k: int
    scoring: Scoring
    renormalize: bool
    scale: float
    bias: Tensor | None = None
    table: Tensor | None = None  # int32 [vocab, k]


class StreamWeights(NamedTuple):
    """The logits are for reading each of n streams; then n for writing, and n * n for mixing.

    The connection at a model's end has only the first n.
    """

    shape: StreamShape
    projection: Tensor  # [logits, n * hidden]
    offsets: Tensor  # [logits]
    scales: Tensor  # one for each kind of logit
    gain: Tensor
    norm_eps: float


class SparseKernels(Kernels, Protocol):
    def limit_gate(self, weights: Packed, limit: float) -> Packed:
        """The same gated pack, with the gate capped at `limit` and up clamped to ±`limit`."""

    def stop_sending_ahead(self) -> None:
        """Fetching later weights early would only delay sparse attention's many short kernels."""

    def grouped_matmul(self, x: Tensor, weights: Packed, count: Tensor) -> Tensor:
        """Cuts a token into one equal part for each stacked matrix, which takes its start."""

    def route_scored(
        self,
        logits: Tensor,
        router: Router,
        batch: Batch,
        baseline: int = 0,
        held: range | None = None,
    ) -> Routing:
        """As `route`, but a weight is the expert's own score, without the bias, times the scale."""

    def locate(self, batch: Batch) -> Tensor:
        """int32 [slots]: at each token's slot, its index in the batch; elsewhere, anything.

        These `places` tell whether a row's position is in this step, or must come from a ring.
        """

    def store_latents(
        self, x: Tensor, norms: LatentNorms, rotations: Tensor, cache: SparseCache, batch: Batch
    ) -> tuple[Tensor, Tensor | None]:
        """`x` is [query latent, row] and maybe an index key. Returns the first, normed.

        The row is normed and its end rotated; the key is normed and its start rotated. Both are
        cached. A window's rows are returned instead, as stored, because its ring is still needed.
        """

    def compress(
        self,
        x: Tensor,
        weights: Compression,
        rotations: Tensor,
        arena: Arena,
        tail: Ring,
        pool: Pool,
        places: Tensor,
        batch: Batch,
    ) -> None:
        """Stores an entry for each token that ends a block. Earlier inputs are in `tail`.

        `x` is fp32 [values, logits], maybe of a wider tensor.
        `compressor/reference.py` has the maths.
        """

    def pick(
        self,
        queries: Tensor,
        weights: Tensor,
        most: int,
        rotations: Tensor,
        cache: SparseCache,
        batch: Batch,
    ) -> Tensor:
        """int32 [tokens, most]: the visible entries that score best, in order, and then -1.

        Position p sees (p + 1) // ratio entries. A score is Σ weight * relu(query · key) over the
        heads, and a tie goes to the earlier entry. A query is rotated as its keys were: at its
        start, or at its end if they are compressed. `weights` is fp32, and the keys are settled.
        """

    def latent_attend(
        self,
        absorbed: Tensor,
        queries: Tensor,
        picks: Tensor,
        scale: float,
        rotations: Tensor,
        cache: SparseCache,
        batch: Batch,
    ) -> Tensor:
        """A head's query is its part of `absorbed`, then the rotated end of its part of `queries`.

        A picked row is the key, and without its rotated end the value. The cache and the picks
        are settled.
        """

    def window_attend(
        self,
        queries: Tensor,
        rows: Tensor,
        picks: Tensor | None,
        sinks: Tensor,
        window: int,
        eps: float,
        scale: float,
        rotations: Tensor,
        cache: SparseCache,
        places: Tensor,
        batch: Batch,
    ) -> Tensor:
        """One softmax over a head's sink, the window, and the picked or else all visible entries.

        A query is RMS-normed and its end rotated, a row is both key and value, and the result's
        end is rotated back. `rows` are the step's own, from `store_latents`. They, the
        cache and the picks are settled.
        """

    def keep(
        self, rings: Sequence[tuple[Ring, Tensor]], arena: Arena, places: Tensor, batch: Batch
    ) -> None:
        """Makes any snapshots, and then moves the step's rows into their rings.

        It comes after everything that reads those rings in this step.
        """

    def spread(self, x: Tensor, streams: int, base: Tensor | None, count: Tensor) -> Tensor:
        """fp32 [tokens, streams * hidden]: fp32 `x` in each stream, added to `base` in place."""

    def mix_streams(
        self,
        streams: Tensor,
        written: tuple[BlockOutput, Shares] | None,
        weights: StreamWeights | None,
        count: Tensor,
    ) -> tuple[Tensor, Shares]:
        """Writes a branch into the streams, in place, and then reads them for the next.

        Returns that branch's normed input, and the shares with which it is to be `written`. By
        then they and the streams are settled. `streams/reference.py` has the maths.
        """

    def norm_streams(
        self, streams: Tensor, gain: Tensor, eps: float, count: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each stream's RMS norm, as activations [tokens * streams, hidden]; and their count."""
