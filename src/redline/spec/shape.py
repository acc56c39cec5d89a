"""A model's architecture, as far as its config files tell it."""

from typing import Literal

import msgspec

WeightFormat = Literal["fp32", "bf16", "fp8", "nvfp4", "mxfp4"]


class Llama3Scaling(msgspec.Struct, frozen=True):
    """Stretches the slow rope frequencies by `factor` and leaves the fast ones alone."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


class ModelShape(msgspec.Struct, frozen=True, kw_only=True):
    family: str  # the config's model_type
    architecture: str
    vocab: int
    hidden: int
    layers: int
    context: int  # the most positions that the model was trained for
    norm_eps: float
    tied_head: bool

    heads: int
    kv_heads: int
    head_dim: int
    attention_scale: float
    rope_theta: float
    rope_scaling: Llama3Scaling | None = None

    mlp_width: int = 0  # of the layers without experts
    experts: int = 0
    experts_per_token: int = 0
    expert_width: int = 0
    expert_layers: tuple[int, ...] = ()
    renormalize_routing: bool = True
    oea_baseline: int = 0  # in no config: `load_model` sets it; see `Kernels.route`

    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_divisor: float = 1.0

    # What the configs declare. They size a plan and fill a dummy model; when real weights are
    # loaded, each layer's format is decided from its tensors.
    attention_format: WeightFormat = "bf16"
    mlp_format: WeightFormat = "bf16"
    expert_format: WeightFormat = "bf16"

    eos_ids: tuple[int, ...] = ()  # from config.json and generation_config.json
