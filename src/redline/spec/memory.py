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
    values = 2 * shape.cached_layers * shape.kv_heads * shape.head_dim
    return values * _CACHE_ITEM_BYTES[kv_cache_dtype]


def state_bytes(shape: ModelShape) -> int:
    """What a request's delta-net layers keep, whatever its length."""
    delta = shape.delta
    return 4 * len(delta.layers) * delta.state_floats(shape.drafts) if delta else 0


def state_pages(shape: ModelShape, kv_cache_dtype: str) -> int:
    """State is kept in the cache's own pages, so the two share one budget."""
    return -(-state_bytes(shape) // (PAGE_TOKENS * cache_bytes_per_token(shape, kv_cache_dtype)))


def declared_weight_bytes(shape: ModelShape) -> int:
    """The size of what is loaded, in the formats that the configs declare."""
    sparse_layers, delta_layers = len(shape.expert_layers), len(shape.delta_layers)
    attention = ((2 + shape.gated_attention) * shape.heads + 2 * shape.kv_heads) * shape.head_dim
    experts, shared = 3 * shape.experts * shape.expert_width, 3 * shape.shared_width
    # Each weight has `hidden` as one of its dimensions; these count the other.
    rows: list[tuple[WeightFormat, int]] = [
        ("bf16", shape.vocab * (1 if shape.tied_head else 2)),
        ("bf16", 2 * shape.layers + 1 + sparse_layers * shape.experts),  # norms and routers
        (shape.attention_format, (shape.layers - delta_layers) * attention),
        (shape.mlp_format, (shape.layers - sparse_layers) * 3 * shape.mlp_width),
        (shape.mlp_format, sparse_layers * shared),
        (shape.expert_format, sparse_layers * experts),
    ]
    if delta := shape.delta:
        rows.append((shape.attention_format, delta_layers * (delta.channels + 2 * delta.values)))
        rows.append(("bf16", delta_layers * 2 * delta.value_heads))
    if shape.uses_draft_head:
        rows.append((shape.draft_format, attention + experts + shared))
        rows.append(("bf16", 2 * shape.hidden + shape.experts))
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
        + 4 * (shape.mlp_width + shape.shared_width)
        + (4 * (shape.delta.channels + 2 * shape.delta.values) if shape.delta else 0)
    )
    if device == "cpu":
        per_token *= 2  # its kernels work in fp32
    per_row = _ROW_BYTES + 4 * pages_for(context)
    return _FIXED_WORKSPACE[device] + step_tokens * per_token + rows * per_row
