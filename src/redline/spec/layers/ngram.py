"""Qwen4's per-layer embedding (PLE), which adds the embeddings of n-grams to the residual."""

import itertools
import math
from functools import cache

import msgspec

from redline.spec.layers.blocks import NormSpec
from redline.spec.layers.cache import Ring, RowFormat
from redline.spec.layers.weights import LinearSpec, TableSpec, TensorSpec, Weights, matrix


class NgramSpec(msgspec.Struct, frozen=True, kw_only=True):
    """Each head hashes the n-gram that a token ends, and looks up a row in its part of one table.

    Every rank holds all of this. `kernels/ops/ngram/reference.py` has the maths.
    """

    hidden: int
    streams: int
    norm: NormSpec
    vocab: int
    order: int  # the longest n-gram; it is also the convolution's dilation
    heads_per_order: int
    width: int  # of all the heads' rows together
    least_rows: int  # a head has a prime number of rows, from this number up
    skipped_primes: int  # those that earlier layers' heads took
    row_multiple: int  # the table is padded to this
    conv_width: int
    eos: int  # no n-gram reaches back across this token
    item_bytes: int = 2  # as the table is stored

    @property
    def heads(self) -> int:
        return (self.order - 1) * self.heads_per_order

    @property
    def table_bytes(self) -> int:
        table = self.table("")
        return table.rows * table.width * self.item_bytes

    def table(self, name: str) -> TableSpec:
        sizes = _primes(self.least_rows, self.skipped_primes + self.heads)[self.skipped_primes :]
        rows = -(-sum(sizes) // self.row_multiple) * self.row_multiple
        width = self.width // self.heads
        return TableSpec(f"{name}.ple_embedding", rows, width, sizes, self.order, self.vocab)

    def weights(self, name: str) -> Weights:
        channels = self.streams * self.hidden
        kinds = "query", "key", "conv"
        return {
            "table": self.table(name),
            "projection": LinearSpec(
                matrix(f"{name}.key_proj", channels, self.width, "plain"),
                matrix(f"{name}.value_proj", self.hidden, self.width, "plain"),
            ),
            "gains": {kind: self.norm.gain(f"{name}.norm_{kind}", channels) for kind in kinds},
            "conv": TensorSpec(f"{name}.conv1d.weight", (channels, 1, self.conv_width), "offset"),
        }

    def ring(self, drafts: int) -> Ring:
        """Keeps what the convolution reads of earlier tokens."""
        reach = (self.conv_width - 1) * self.order
        return Ring(RowFormat(4, row_width(self.hidden, self.streams)), slots=1 + reach + drafts)

    def workspace_bytes(self) -> int:
        return 2 * self.width + (4 * self.streams + 6) * self.hidden

    def gpu_obstacle(self) -> str | None:
        if self.width // self.heads in range(8, 257, 8) and self.width % 64 == 0:
            return None
        return "the GPU's n-gram look-up takes rows of 8 to 256 values, in eights"


def row_width(hidden: int, streams: int) -> int:
    """The floats in a result of `Kernels.gate_ngrams`, padded to 16 bytes."""
    return -(-(hidden + 2 * streams) // 4) * 4


@cache
def _primes(least: int, count: int) -> tuple[int, ...]:
    candidates = itertools.count(max(least, 2))
    primes = (n for n in candidates if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return tuple(itertools.islice(primes, count))
