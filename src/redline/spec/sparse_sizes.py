"""How many weights a layer of sparse attention has, and how many cached rows a token reads."""

from typing import NamedTuple

from redline.spec.shape import ModelShape
from redline.spec.sparse_cache import overlaps


class AttentionWeights(NamedTuple):
    inputs: int  # these two are in the attention's format
    output: int
    plain: int  # the compressors' and the indexer's head weights, in bf16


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
