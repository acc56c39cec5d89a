"""GLM-5.3-Flash, without vision: KDA layers, sparse MLA layers, and four residual streams."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from redline.spec.attention.kda import KdaSpec
from redline.spec.attention.mla import MlaSpec
from redline.spec.errors import CheckpointError
from redline.spec.families.glm import GlmConfig
from redline.spec.families.values import Positive, Size
from redline.spec.layers.blocks import HyperConnectionSpec
from redline.spec.layers.rope import RopeSpec
from redline.spec.shape import LayerSpec, ModuleNames

_BODY = "model.language_model"
_RENAMES = (
    # The published FP8 config names its unquantized modules without `language_model`.
    (r"^model\.(?=(layers|embed_tokens|norm)\.)", f"{_BODY}."),
    (r"\.forget_gate\.", "."),
    (r"\.(attn|ffn)_hc\.(\w+)$", r".hc_\1_\2"),
)
_JOINED = ((".conv1d.weight", tuple(f".{kind}_conv1d.weight" for kind in "qkv")),)
_DEFAULT_BOUND = -5.0

_Bound = Annotated[float, msgspec.Meta(ge=-80, le=-1e-30)]
_Kind = Literal[
    "linear_attention", "deepseek_sparse_attention", "indexed_attention", "full_attention"
]


class _LinearKeys(msgspec.Struct):
    """`linear_attn_config`. As in transformers, its keys win over the flat `linear_` ones."""

    num_heads: Size | None = None
    head_dim: Size | None = None
    short_conv_kernel_size: Size | None = None
    gate_lower_bound: _Bound | msgspec.UnsetType | None = msgspec.UNSET
    safe_gate: bool = True


class Glm5Next(GlmConfig, kw_only=True):
    architectures = ("Glm5NextForConditionalGeneration",)

    layer_types: list[_Kind] | None = None
    qk_rope_head_dim: Literal[0] = 0
    index_kpool: Literal[2, 4, 8, 16, 32, 64] = 16  # a pool never crosses a page
    index_kpool_compress: bool = True
    index_kpool_always_select_tail: bool = True
    linear_attn_config: _LinearKeys | None = None
    linear_num_heads: Size = 64
    linear_head_dim: Size = 128
    linear_conv_kernel_dim: Size = 4
    linear_lower_bound: _Bound | None = _DEFAULT_BOUND
    mhc: bool = True
    hc_mult: Annotated[int, msgspec.Meta(ge=2, le=64)] = 4
    hc_sinkhorn_iters: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 20
    hc_eps: Positive = 1e-6
    swiglu_limit: Positive = 10.0

    @property
    def context(self) -> int:
        return self.max_position_embeddings  # there is no rope to stretch

    def unsupported(self) -> dict[str, bool]:
        keys = "mhc", "index_kpool_compress", "index_kpool_always_select_tail"
        return super().unsupported() | {key: not getattr(self, key) for key in keys}

    def layer(self, number: int) -> LayerSpec:
        mlp = replace(self.mlp(number), limit=self.swiglu_limit)
        if number == self.num_hidden_layers:
            return LayerSpec(self._mla(True), mlp)
        if self._is_linear(number):
            return LayerSpec(self._kda(), mlp)
        indexed = self.is_indexed(number)
        if not indexed and self._is_linear(number - 1):
            raise CheckpointError(
                f"layer {number} has no indexer, and the layer before it has none to share"
            )
        return LayerSpec(self._mla(indexed), mlp)

    def shape_fields(self) -> dict[str, Any]:
        if all(map(self._is_linear, range(layers := self.num_hidden_layers))):
            raise CheckpointError(f"none of the {layers} layers has sparse attention; one must")
        prefix, rounds = f"{_BODY}.layers.{layers}.", self.hc_sinkhorn_iters
        return {
            "names": ModuleNames(
                body=_BODY, renames=_RENAMES, joined=_JOINED, skipped=("model.visual.", prefix)
            ),
            "hyper_connections": HyperConnectionSpec(self.hc_mult, rounds, self.hc_eps, True),
            "draft": self.draft(self.layer(layers), prefix),
        }

    def _is_linear(self, number: int) -> bool:
        if self.layer_types is None:
            return number % 4 != 3
        return self.by_layer("layer_types", self.layer_types)[number] == "linear_attention"

    def _kda(self) -> KdaSpec:
        keys, bound = self.linear_attn_config or _LinearKeys(), self.linear_lower_bound
        if keys.gate_lower_bound is not msgspec.UNSET:
            bound = keys.gate_lower_bound
        if bound is None and not (self.linear_attn_config and keys.safe_gate):
            raise CheckpointError("a decay gate without a lower bound is not supported")
        heads, dim = keys.num_heads or self.linear_num_heads, keys.head_dim or self.linear_head_dim
        return KdaSpec(
            hidden=self.hidden_size,
            heads=heads,
            norm=self.norm,
            key_heads=heads,
            key_dim=dim,
            value_dim=dim,
            conv_width=keys.short_conv_kernel_size or self.linear_conv_kernel_dim,
            max_decay=-(bound or _DEFAULT_BOUND),
        )

    def _mla(self, indexed: bool) -> MlaSpec:
        pools, rest = divmod(self.index_topk, self.index_kpool)
        if rest:
            raise CheckpointError("index_kpool does not divide index_topk")
        fields = self.attention_fields(self.qk_nope_head_dim)
        fields["indexer"] = replace(fields["indexer"], top_k=pools, pool=self.index_kpool)
        return MlaSpec(
            **fields,
            rope=RopeSpec(0, 1.0),
            indexed=indexed,
            latent_rank=self.kv_lora_rank,
            value_dim=self.v_head_dim,
        )
