"""How many bytes a model takes, from its shape alone."""

from redline.spec.floor import WEIGHT_BYTES
from redline.spec.shape import ModelShape, WeightFormat
from redline.spec.step import PAGE_TOKENS

GIB = 2**30

_CACHE_ITEM_BYTES = {"float32": 4, "bf16": 2, "fp8_e4m3": 1}
# On a GPU: the CUDA context, graphs, logits tiles and attention partials.
_FIXED_WORKSPACE = {"cuda": 3 * GIB // 2, "cpu": GIB // 2}
_ROW_BYTES = 10_000  # sampling parameters


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def cache_bytes_per_token(shape: ModelShape, kv_cache_dtype: str) -> int:
    return 2 * shape.layers * shape.kv_heads * shape.head_dim * _CACHE_ITEM_BYTES[kv_cache_dtype]


def declared_weight_bytes(shape: ModelShape) -> int:
    """The size of a checkpoint in the formats that its configs declare."""
    sparse_layers = len(shape.expert_layers)
    attention = 2 * (shape.heads + shape.kv_heads) * shape.head_dim
    # Each weight has `hidden` as one of its dimensions; these count the other.
    rows: list[tuple[WeightFormat, int]] = [
        ("bf16", shape.vocab * (1 if shape.tied_head else 2)),
        ("bf16", 2 * shape.layers + 1 + sparse_layers * shape.experts),  # norms and routers
        (shape.attention_format, shape.layers * attention),
        (shape.mlp_format, (shape.layers - sparse_layers) * 3 * shape.mlp_width),
        (shape.expert_format, sparse_layers * shape.experts * 3 * shape.expert_width),
    ]
    return round(shape.hidden * sum(WEIGHT_BYTES[format] * count for format, count in rows))


def loaded_weight_bytes(shape: ModelShape, stored_bytes: int) -> int:
    """A tied embedding is held twice, because the head needs it in another layout."""
    return stored_bytes + (2 * shape.vocab * shape.hidden if shape.tied_head else 0)


def workspace_bytes(
    shape: ModelShape, device: str, *, step_tokens: int, rows: int, context: int
) -> int:
    """All that the largest step needs besides weights and cache."""
    per_token = (
        4 * shape.experts_per_token * (shape.hidden + shape.expert_width)
        + 16 * shape.hidden
        + 8 * (shape.heads + shape.kv_heads) * shape.head_dim
        + 4 * shape.mlp_width
    )
    if device == "cpu":
        per_token *= 2  # its kernels work in fp32
    per_row = _ROW_BYTES + 4 * pages_for(context)
    return _FIXED_WORKSPACE[device] + step_tokens * per_token + rows * per_row
