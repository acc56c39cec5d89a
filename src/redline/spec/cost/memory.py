"""How many bytes a model takes, from its shape alone."""

from collections import Counter
from functools import lru_cache

from redline.spec.buckets import buckets
from redline.spec.layers.rope import RopeSpec
from redline.spec.layers.weights import LinearSpec, ModelWeights, TensorSpec, leaves
from redline.spec.parallel import ParallelConfig
from redline.spec.shape import ModelShape
from redline.spec.step import PAGE_TOKENS
from redline.spec.weight_formats import FORMATS, WEIGHT_BYTES, for_columns

GIB = 2**30
# Copies to and from the host cache each pass through a buffer of this size on the device.
STAGING_BYTES = 32 << 20

_TENSOR_BYTES = {"projection": 4, "ids": 8}  # by role; any other tensor counts as bf16
_RUNTIME_BYTES = {"cuda": 3 * GIB // 4, "cpu": GIB // 2}  # on a GPU, the CUDA context and code
_GRAPH_BYTES = {"cuda": 3 * GIB // 4, "cpu": 0}  # includes logits and attention's partials
# These are estimates. NCCL takes the first once, and again for each process group. Over NVLink it
# opens many more channels: an all-to-all among eight H100s is reported to take 3.3 GB.
_NCCL_BYTES, _NVLINK_PEER_BYTES = GIB // 4, 470_000_000
_GRAPH_LAYER_BYTES = 128 << 10  # of one layer's launches in one graph
_ROW_BYTES = 10_000  # a request's sampling parameters


def size_text(count: int) -> str:
    return f"{count / GIB:.2f} GiB" if count >= GIB // 10 else f"{count / 2**20:.1f} MiB"


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def page_bytes(shape: ModelShape, kv_cache_dtype: str) -> int:
    return shape.cache_layout(kv_cache_dtype).page_bytes


def stored_page_bytes(shape: ModelShape, kv_cache_dtype: str) -> int:
    """A page with its token ids, which penalties and NGRAM read. Every tier keeps both."""
    return page_bytes(shape, kv_cache_dtype) + 4 * PAGE_TOKENS


def cache_bytes_per_token(shape: ModelShape, kv_cache_dtype: str) -> int:
    return page_bytes(shape, kv_cache_dtype) // PAGE_TOKENS


def state_bytes(shape: ModelShape, kv_cache_dtype: str = "bf16") -> int:
    """What a request keeps whatever its length, such as recurrent state or sliding windows."""
    return shape.cache_layout(kv_cache_dtype).state_bytes


def state_pages(shape: ModelShape, kv_cache_dtype: str) -> int:
    """State is kept in the cache's own pages, so the two share one budget."""
    return shape.cache_layout(kv_cache_dtype).state_pages


def declared_weight_bytes(shape: ModelShape) -> int:
    """The stored size of what is loaded, in the formats that the configs declare."""
    return _weight_bytes(shape, in_memory=False)


def loaded_weight_bytes(shape: ModelShape, stored_bytes: int) -> int:
    """The memory that these stored bytes take once they are loaded."""
    return stored_bytes + _weight_bytes(shape, in_memory=True) - declared_weight_bytes(shape)


@lru_cache(maxsize=256)  # a plan asks for the same shares many times
def _weight_bytes(shape: ModelShape, in_memory: bool) -> int:
    parts = [(n, False, shape.layer_weights(layer)) for layer, n in Counter(shape.layers).items()]
    parts += (1, False, shape.outer_weights()), (1, True, shape.draft_weights())
    total = 0.0
    for count, in_draft, weights in parts:
        for leaf in leaves(weights):
            if isinstance(leaf, TensorSpec):
                total += count * leaf.size * _TENSOR_BYTES.get(leaf.role, 2)
            if not isinstance(leaf, LinearSpec):
                continue
            for spec in leaf.matrices:
                format = shape.declared_format(spec, in_draft)
                if in_memory and leaf.cuts_blocks:
                    format = "fp32" if FORMATS[format].is_quantized else format
                elif in_memory:
                    columns = spec.shard.columns if spec.shard else range(spec.columns)
                    format = for_columns(shape.held_as(format, spec.role, spec.rounded), columns)
                elif spec.role == "draft_head" or (spec.role == "head" and shape.tied_head):
                    continue  # it is stored once, and this is a copy in another layout
                total += count * spec.size * WEIGHT_BYTES[format]
    return round(total)


def workspace_parts(
    shape: ModelShape, device: str, *, step_tokens: int, rows: int, context: int, pooled: int = 1
) -> dict[str, int]:
    """All that the largest step needs besides weights and cache, by use.

    With DP attention, the MLPs and experts see the steps of `pooled` DP ranks at once.
    """
    layers = set(shape.loaded_layers)
    # The allocator reuses memory between layers of one kind, but seldom between kinds.
    largest: dict[type, int] = {}
    for layer in layers:
        for block, copies in (layer.attention, 1), (layer.mlp, pooled):
            largest[type(block)] = max(
                copies * block.workspace_bytes(), largest.get(type(block), 0)
            )
    per_token = sum(largest.values()) + 8 * (shape.hidden + shape.residual_width)
    per_token += max(layer.ngram.workspace_bytes() if layer.ngram else 0 for layer in layers)
    weights = (leaf for layer in layers for leaf in leaves(layer.attention.weights("")))
    fixed = sum(4 * context * rope.dims for rope in set(weights) if isinstance(rope, RopeSpec))
    if shape.fp8_prompts:
        # A quantized row is as long as a bf16 one. A GEMM's input has one, and so do two norms.
        matrices = (
            m for layer in layers for m in ModelWeights(shape.layer_weights(layer)).matrices
        )
        widest = max(len(m.shard.columns) if m.shard else m.columns for m in matrices)
        per_token += 2 * (widest + 2 * shape.hidden)
    if device == "cpu":
        per_token *= 2  # its kernels work in fp32
    per_row = _ROW_BYTES + 4 * pages_for(context) * (2 if shape.dspark else 1)  # page tables
    return {
        "graphs": _GRAPH_BYTES[device],
        "workspace": fixed + step_tokens * per_token + rows * per_row,
        "runtime": _RUNTIME_BYTES[device],
    } | _vision_part(shape, device, step_tokens, rows, context)


def _vision_part(
    shape: ModelShape, device: str, step_tokens: int, rows: int, context: int
) -> dict[str, int]:
    """Every rank has rope's tables, and those of the first pipeline stage the whole tower too."""
    if not (vision := shape.loaded_vision):
        return {}
    tower = vision.memory_bytes(4 if device == "cpu" else 2, context, step_tokens)
    return {"vision": 16 * rows * (vision.max_images + 1) + tower * (not shape.rank.stage)}


def collective_bytes(
    shape: ModelShape, layout: ParallelConfig, device: str, step_tokens: int, has_nvlink: bool
) -> int:
    """An all-reduce's input, slices and result; and on a GPU, NCCL's buffers and finer graphs."""
    total = 3 * 2 * step_tokens * layout.attention_groups * shape.hidden
    if device == "cpu":
        return total
    is_split = 1 < layout.attention_groups < layout.tp
    all_to_all = [layout.tp, *[layout.attention_ranks] * is_split]
    groups = sum(size > 1 for size in all_to_all) + is_split + (layout.pp > 1)
    total += _NCCL_BYTES * (1 + groups)
    total += _NVLINK_PEER_BYTES * sum(size - 1 for size in all_to_all) * has_nvlink
    finer = len(buckets(step_tokens, fine=layout.tp > 1)) - len(buckets(step_tokens))
    return total + finer * len(shape.layers) * _GRAPH_LAYER_BYTES
