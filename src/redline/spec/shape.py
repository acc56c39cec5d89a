"""A model's architecture, as far as its config files tell it."""

import math
from typing import Literal

import msgspec

from redline.spec.weight_formats import WeightFormat

Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]


class Llama3Scaling(msgspec.Struct, frozen=True):
    """Stretches the slow rope frequencies by `factor` and leaves the fast ones alone."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


class YarnScaling(msgspec.Struct, frozen=True):
    """Stretches the frequencies that turn less than `slow_turns` in the original context."""

    factor: float
    fast_turns: float
    slow_turns: float
    original_context: int


class DeltaShape(msgspec.Struct, frozen=True, kw_only=True):
    """The gated delta-net layers, which keep a fixed state instead of keys and values."""

    layers: tuple[int, ...]
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """The queries, keys and values, which pass through the convolution."""
        return 2 * self.key_heads * self.key_dim + self.values

    def input_slots(self, drafts: int) -> int:
        """For drafts. A GPU also keeps other tokens in them, to write its matrices less often."""
        return max(drafts, 2)

    def state_floats(self, drafts: int) -> int:
        """Of one layer: its matrices, the convolution's past inputs, and the slots."""
        past, slot = (self.conv_width - 1) * self.channels, self.channels + 2 * self.value_heads
        return self.values * self.key_dim + past + self.input_slots(drafts) * slot


class IndexerShape(msgspec.Struct, frozen=True, kw_only=True):
    """A small attention that only scores, and so picks the cached entries that a token sees."""

    layers: tuple[int, ...]  # that own one; an MTP head's layer comes after the model's last
    heads: int
    dim: int
    picks: int


class LatentShape(msgspec.Struct, frozen=True, kw_only=True):
    """GLM-5's attention. A token caches one latent, from which every head's key and value come."""

    query_rank: int
    rank: int
    value_dim: int


class WindowShape(msgspec.Struct, frozen=True, kw_only=True):
    """DeepSeek-V4's attention, over the latest tokens and entries that each compress several."""

    query_rank: int
    tokens: int
    ratios: tuple[int, ...]  # tokens per entry, or 0 for none; by layer, and last the MTP head's
    output_groups: int
    output_rank: int  # of each group
    compressed_theta: float  # the rope of the layers that have entries
    compressed_scaling: YarnScaling | None


class StreamShape(msgspec.Struct, frozen=True, kw_only=True):
    """Hyper-connections: the residual is several streams, which are mixed around each branch."""

    count: int
    rounds: int  # of Sinkhorn's normalization
    eps: float


class ModelShape(msgspec.Struct, frozen=True, kw_only=True):
    family: str  # the config's model_type
    architecture: str
    vocab: int
    hidden: int
    layers: int
    context: int  # the most positions that the model was trained for
    norm_eps: float
    tied_head: bool
    body: str = "model"  # the module that holds the embedding and the layers
    centred_norms: bool = False  # an RMS norm multiplies by one plus its weight

    heads: int
    kv_heads: int
    head_dim: int
    attention_scale: float
    rope_theta: float
    rope_scaling: Llama3Scaling | None = None
    unrotated_dims: int = 0  # at the end of each head; at its start where there is an indexer
    gated_attention: bool = False
    delta: DeltaShape | None = None
    indexer: IndexerShape | None = None  # with one of the next two
    latent: LatentShape | None = None
    window: WindowShape | None = None
    streams: StreamShape | None = None

    mlp_width: int = 0  # of the layers without experts
    experts: int = 0
    experts_per_token: int = 0
    expert_width: int = 0
    expert_layers: tuple[int, ...] = ()
    shared_width: int = 0  # of the expert that every token gets, in `mlp_format`
    renormalize_routing: bool = True
    scoring: Scoring = "softmax"
    routing_scale: float = 1.0
    hashed_layers: int = 0  # the first layers, which look a token's experts up by its id
    swiglu_limit: float = math.inf  # caps the gate, and clamps up on both sides
    oea_baseline: int = 0  # in no config: `load_model` sets it; see `Kernels.route`

    has_draft_head: bool = False  # the config declares an MTP head
    # In no config: `resolve` sets them.
    uses_draft_head: bool = False
    drafts: int = 0  # the most that a request verifies in one step
    dense_format: Literal["stored", "fp8"] = "stored"  # see `held_as`

    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_divisor: float = 1.0

    # What the configs declare. They size a plan and fill a dummy model; when real weights are
    # loaded, each layer's format is decided from its tensors.
    attention_format: WeightFormat = "bf16"
    mlp_format: WeightFormat = "bf16"
    expert_format: WeightFormat = "bf16"
    draft_format: WeightFormat = "bf16"  # of the MTP head's layer

    eos_ids: tuple[int, ...] = ()  # from config.json and generation_config.json

    def held_as(self, stored: WeightFormat) -> WeightFormat:
        """The format in memory of a matrix of attention, an MLP, a shared expert or the head."""
        return "fp8" if self.dense_format == "fp8" and stored in ("fp32", "bf16") else stored

    @property
    def delta_layers(self) -> tuple[int, ...]:
        return self.delta.layers if self.delta else ()

    @property
    def cached_layers(self) -> int:
        """Those that keep keys and values, the MTP head's included."""
        return self.layers - len(self.delta_layers) + self.uses_draft_head

    @property
    def rope_dims(self) -> int:
        return self.head_dim - self.unrotated_dims

    @property
    def residual_width(self) -> int:
        return self.hidden * (self.streams.count if self.streams else 1)

    @property
    def draft_prefix(self) -> str:
        """Of the names of the MTP head's tensors."""
        return f"{self.body}.layers.{self.layers}." if self.latent else "mtp."

    @property
    def draft_dense_format(self) -> WeightFormat:
        """Of the MTP head's attention and shared expert."""
        return self.attention_format if self.window else self.draft_format

    @property
    def unread_prefixes(self) -> tuple[str, ...]:
        """Of the checkpoint's tensors that are skipped on purpose."""
        head = () if self.uses_draft_head else (self.draft_prefix,)
        if self.family == "qwen3_5_moe":
            return ("model.visual.", *head)
        return head if self.indexer else ()

    @property
    def gpu_obstacle(self) -> str | None:
        """Why the GPU's kernels cannot run this model."""
        if self.indexer and not self._has_published_widths:
            return (
                "the GPU's sparse attention takes rows of 512 values, 64 rotated dimensions, index "
                "keys of 128, entries of 4 or 128 tokens, and four streams of 128 to 7,936 values"
            )
        delta = self.delta
        if delta is None or (
            (delta.key_dim, delta.value_dim, delta.conv_width) == (128, 128, 4)
            and delta.value_heads in range(0, 4 * delta.key_heads + 1, 4)
            and self.kv_heads * self.head_dim % 256 == 0
        ):
            return None
        return (
            "the GPU's delta-net kernels take heads of size 128, value heads in fours and up to 4 "
            "per key head, a convolution of width 4, and keys of a multiple of 256 values a token"
        )

    @property
    def _has_published_widths(self) -> bool:
        assert self.indexer is not None
        row = self.latent.rank if self.latent else self.head_dim
        return (
            (row, self.rope_dims, self.indexer.dim) == (512, 64, 128)
            and (not self.window or set(self.window.ratios) <= {0, 4, 128})
            and (
                not self.streams
                or (self.streams.count == 4 and self.hidden in range(128, 7937, 128))
            )
        )
