"""How many bytes a model takes, from its shape alone."""

from collections.abc import Callable

from redline.spec.shape import ModelShape
from redline.spec.sparse_cache import cache_layout
from redline.spec.sparse_sizes import absorbed_weights, attention_weights, connection_weights
from redline.spec.step import PAGE_TOKENS
from redline.spec.weight_formats import WEIGHT_BYTES, WeightFormat

GIB = 2**30

_CACHE_ITEM_BYTES = {"float32": 4, "bf16": 2, "fp8_e4m3": 1}
_RUNTIME_BYTES = {"cuda": 3 * GIB // 4, "cpu": GIB // 2}  # on a GPU, the context and kernels
_GRAPH_BYTES = {"cuda": 3 * GIB // 4, "cpu": 0}  # with their logits tiles and attention partials
_COLLECTIVE_BYTES = {"cuda": GIB // 2, "cpu": 0}  # an estimate
_ROW_BYTES = 10_000  # sampling parameters


def size_text(count: int) -> str:
    return f"{count / GIB:.2f} GiB" if count >= GIB // 10 else f"{count / 2**20:.1f} MiB"


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def page_bytes(shape: ModelShape, kv_cache_dtype: str) -> int:
    if shape.indexer:
        return cache_layout(shape, kv_cache_dtype).page_bytes
    values = 2 * shape.cached_layers * shape.kv_heads * shape.head_dim
    return PAGE_TOKENS * values * _CACHE_ITEM_BYTES[kv_cache_dtype]


def cache_bytes_per_token(shape: ModelShape, kv_cache_dtype: str) -> int:
    return page_bytes(shape, kv_cache_dtype) // PAGE_TOKENS


def state_bytes(shape: ModelShape, kv_cache_dtype: str = "bf16") -> int:
    """What a request keeps whatever its length: delta-net state, or windows and their tails."""
    if shape.window:
        return cache_layout(shape, kv_cache_dtype).state_bytes
    delta = shape.delta
    return 4 * len(delta.layers) * delta.state_floats(shape.drafts) if delta else 0


def state_pages(shape: ModelShape, kv_cache_dtype: str) -> int:
    """State is kept in the cache's own pages, so the two share one budget."""
    if shape.window:
        return cache_layout(shape, kv_cache_dtype).state_pages
    return -(-state_bytes(shape) // page_bytes(shape, kv_cache_dtype))


def declared_weight_bytes(shape: ModelShape) -> int:
    """The size of what is loaded, in the formats that the configs declare."""
    return _weight_bytes(shape, lambda format: format)


def _weight_bytes(shape: ModelShape, held_as: Callable[[WeightFormat], WeightFormat]) -> int:
    """With the head in bf16."""
    attention_format, mlp_format = held_as(shape.attention_format), held_as(shape.mlp_format)
    sparse_layers, delta_layers = len(shape.expert_layers), len(shape.delta_layers)
    experts, shared = 3 * shape.experts * shape.expert_width, 3 * shape.shared_width
    # Each weight has `hidden` as one of its dimensions; these count the other.
    rows: list[tuple[WeightFormat, int]] = [
        ("bf16", shape.vocab * (1 if shape.tied_head else 2)),
        ("bf16", 2 * shape.layers + 1 + sparse_layers * shape.experts),  # norms and routers
        (mlp_format, (shape.layers - sparse_layers) * 3 * shape.mlp_width),
        (mlp_format, sparse_layers * shared),
        (shape.expert_format, sparse_layers * experts),
    ]
    attending = [i for i in range(shape.layers) if i not in shape.delta_layers]
    attention = sum(_attention_bytes(shape, i, attention_format) for i in attending)
    if delta := shape.delta:
        rows.append((attention_format, delta_layers * (delta.channels + 2 * delta.values)))
        rows.append(("bf16", delta_layers * 2 * delta.value_heads))
    if shape.uses_draft_head:
        dense = held_as(shape.draft_dense_format)
        attention += _attention_bytes(shape, shape.layers, dense)
        rows += [(shape.draft_format, experts), (dense, shared), ("bf16", shape.experts)]
        rows.append((dense if shape.window else "bf16", 2 * shape.hidden))
    matrices = shape.hidden * sum(WEIGHT_BYTES[format] * count for format, count in rows)
    return round(attention + matrices)


def _attention_bytes(shape: ModelShape, layer: int, format: WeightFormat) -> float:
    """With the layer's hyper-connections."""
    if shape.indexer:
        inputs, output, plain = attention_weights(shape, layer)
        return WEIGHT_BYTES[format] * (inputs + output) + 2 * plain + 4 * connection_weights(shape)
    heads = (2 + shape.gated_attention) * shape.heads + 2 * shape.kv_heads
    return WEIGHT_BYTES[format] * heads * shape.head_dim * shape.hidden


def loaded_weight_bytes(shape: ModelShape, stored_bytes: int, *, head: bool = True) -> int:
    """A tied embedding is held twice, because the head needs it in another layout.

    Absorbed weights are cut across their scales' blocks, so quantized ones become fp32, and
    the others are not rounded. `head` is False for a pipeline's stage that has none.
    """
    absorbed = shape.cached_layers * absorbed_weights(shape)
    size = WEIGHT_BYTES[shape.attention_format]
    if size < 2:
        stored_bytes += round(absorbed * (4 - size))
    if shape.dense_format == "fp8":
        saved = declared_weight_bytes(shape) - _weight_bytes(shape, shape.held_as)
        others = head * shape.vocab * shape.hidden - (size >= 2) * absorbed
        stored_bytes -= saved + round(others * (WEIGHT_BYTES["bf16"] - WEIGHT_BYTES["fp8"]))
    return stored_bytes + (2 * shape.vocab * shape.hidden if shape.tied_head else 0)


def workspace_parts(
    shape: ModelShape, device: str, *, step_tokens: int, rows: int, context: int, pooled: int = 1
) -> dict[str, int]:
    """All that the largest step needs besides weights and cache, by use.

    The MLPs and experts see the steps of `pooled` caches at once.
    """
    experts = 4 * shape.experts_per_token * (shape.hidden + shape.expert_width)
    per_token = (
        pooled * (experts + 4 * (shape.mlp_width + shape.shared_width))
        + 16 * shape.hidden
        + 8 * (shape.heads + shape.kv_heads) * shape.head_dim
        + (4 * (shape.delta.channels + 2 * shape.delta.values) if shape.delta else 0)
    )
    fixed = 0
    if indexer := shape.indexer:
        per_token += 8 * indexer.picks + 2 * indexer.heads * indexer.dim + 8 * shape.residual_width
        per_token += 4 * shape.heads * shape.latent.rank if shape.latent else 0
        fixed += 4 * context * shape.rope_dims * (2 if shape.window else 1)  # the rotations
    if device == "cpu":
        per_token *= 2  # its kernels work in fp32
    per_row = _ROW_BYTES + 4 * pages_for(context)
    return {
        "graphs": _GRAPH_BYTES[device],
        "workspace": fixed + step_tokens * per_token + rows * per_row,
        "runtime": _RUNTIME_BYTES[device],
    }


def collective_bytes(shape: ModelShape, device: str, step_tokens: int) -> int:
    """The library's buffers, and a sum on its way: the rank's part, the slices and the result."""
    return _COLLECTIVE_BYTES[device] + 3 * 2 * step_tokens * shape.hidden
