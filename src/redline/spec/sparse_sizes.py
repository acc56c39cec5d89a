"""The sizes of sparse attention: its weights, its cached rows, and how many a token reads."""

from typing import NamedTuple

from redline.spec.shape import ModelShape

_ITEM_BYTES = {"float32": 4, "bf16": 2, "bfloat16": 2, "fp8_e4m3": 1}


class RowFormat(NamedTuple):
    """`width` values in fp32, bf16 or e4m3. The last three fields matter only to e4m3.

    An e4m3 row is the codes of its first `coded` values, a scale for each `block` of them, padding
    to four bytes, and the other values in bf16. A scale brings its block's largest value to 448,
    in fp32; or just below, as a power of two in one byte (E8M0).
    """

    item_bytes: int
    width: int
    coded: int = 0
    block: int = 1
    scale_bytes: int = 4

    @property
    def uncoded_at(self) -> int:
        end = self.coded + -(-self.coded // self.block) * self.scale_bytes
        return end + -end % 4

    @property
    def nbytes(self) -> int:
        if self.item_bytes == 1:
            return self.uncoded_at + 2 * (self.width - self.coded)
        return self.item_bytes * self.width


class AttentionWeights(NamedTuple):
    inputs: int  # these two are in the attention's format
    output: int
    plain: int  # the compressors' and the indexer's head weights, in bf16


def row_formats(shape: ModelShape, cache_dtype: str) -> tuple[RowFormat, RowFormat]:
    """Of what attention reads, and of an index key."""
    indexer, item_bytes = shape.indexer, _ITEM_BYTES[cache_dtype]
    assert indexer is not None
    key = RowFormat(item_bytes, indexer.dim, indexer.dim, 128)
    if latent := shape.latent:
        return RowFormat(item_bytes, latent.rank + shape.rope_dims, latent.rank, 128), key
    return RowFormat(item_bytes, shape.head_dim, shape.unrotated_dims, 64, 1), key


def overlaps(ratio: int) -> bool:
    """Whether an entry also pools the block before its own."""
    return ratio == 4


def attention_weights(shape: ModelShape, layer: int) -> AttentionWeights:
    indexer, latent, window = shape.indexer, shape.latent, shape.window
    assert indexer is not None
    hidden, queries, indexed = shape.hidden, shape.heads * shape.head_dim, layer in indexer.layers
    plain = indexed * indexer.heads * hidden
    if latent:
        rank, output = latent.query_rank, hidden * shape.heads * latent.value_dim
        inputs = hidden * (latent.rank + shape.rope_dims + indexed * indexer.dim)
        inputs += absorbed_weights(shape)
    else:
        assert window is not None
        rank, inputs, ratio = window.query_rank, hidden * shape.head_dim, window.ratios[layer]
        output = window.output_rank * (queries + window.output_groups * hidden)
        if ratio:
            plain += 2 * (1 + overlaps(ratio)) * (shape.head_dim + indexed * indexer.dim) * hidden
    inputs += rank * (hidden + queries + indexed * indexer.heads * indexer.dim)
    return AttentionWeights(inputs, output, plain)


def absorbed_weights(shape: ModelShape) -> int:
    """Those of a layer that would expand its latents into keys and values."""
    latent = shape.latent
    return latent.rank * shape.heads * (shape.unrotated_dims + latent.value_dim) if latent else 0


def connection_weights(shape: ModelShape) -> int:
    """Of a layer's two hyper-connections, in fp32."""
    n = shape.streams.count if shape.streams else 0
    return 2 * (2 + n) * n * shape.residual_width


def rows_seen(shape: ModelShape, layer: int, length: int) -> tuple[int, int]:
    """By the last of `length` tokens: the index keys that it scores, and the rows it attends to."""
    indexer, window = shape.indexer, shape.window
    assert indexer is not None
    ratio = window.ratios[layer] if window else 1
    entries, recent = length // ratio if ratio else 0, min(length, window.tokens) if window else 0
    indexed = layer in indexer.layers
    if entries <= indexer.picks or (window and not indexed):
        return 0, recent + entries
    return indexed * entries, recent + indexer.picks
