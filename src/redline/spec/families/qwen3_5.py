"""Dense Qwen3.5, 3.6 and 3.8: gated delta-net layers, gated GQA layers, and an MTP head."""

from typing import Any, ClassVar, Literal

from redline.spec.attention.gated_delta_net import GatedDeltaNetSpec
from redline.spec.errors import CheckpointError
from redline.spec.families.gqa import GqaConfig
from redline.spec.families.values import Size
from redline.spec.layers.blocks import MlpSpec, NormSpec
from redline.spec.shape import DraftSpec, LayerSpec, ModuleNames

# A text-only checkpoint has no `language_model` in its names, unless transformers saved it from a
# multimodal one. Some versions of transformers repeat that name, and put the vision tower under it.
_VISION = r"^model\.(language_model\.)+visual\.", "model.visual."
_BODY = r"^model\.(language_model\.)*(?=(layers|embed_tokens|norm)\.)"


class Qwen35(GqaConfig, kw_only=True):
    architectures = "Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM"
    partial_rope = 0.25
    body: ClassVar[str] = "model.language_model"

    intermediate_size: int | None = None
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    full_attention_interval: Size = 4
    attn_output_gate: bool = True
    output_gate_type: Literal["swish", "silu"] | None = None
    linear_num_key_heads: Size
    linear_num_value_heads: Size
    linear_key_head_dim: Size
    linear_value_head_dim: Size
    linear_conv_kernel_dim: Size = 4
    mtp_num_hidden_layers: int = 0
    mtp_use_dedicated_embeddings: bool = False

    @property
    def norm(self) -> NormSpec:
        return NormSpec(self.rms_norm_eps, centred=True)

    def unsupported(self) -> dict[str, bool]:
        return super().unsupported() | {"attn_output_gate": not self.attn_output_gate}

    def mlp(self) -> MlpSpec:
        return self.dense_mlp(self.intermediate_size)

    def layer(self, number: int) -> LayerSpec:
        if not self._is_linear(number):
            return self._gqa_layer()
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise CheckpointError("linear_num_key_heads does not divide linear_num_value_heads")
        delta_net = GatedDeltaNetSpec(
            hidden=self.hidden_size,
            heads=self.linear_num_value_heads,
            norm=self.norm,
            key_heads=self.linear_num_key_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            conv_width=self.linear_conv_kernel_dim,
        )
        return LayerSpec(delta_net, self.mlp())

    def shape_fields(self) -> dict[str, Any]:
        if all(map(self._is_linear, range(layers := self.num_hidden_layers))):
            raise CheckpointError(f"none of the {layers} layers has full_attention; one must")
        draft = DraftSpec(
            layer=self._gqa_layer(),
            prefix="mtp.",
            layer_prefix="layers.0.",
            input_norms=("pre_fc_norm_embedding", "pre_fc_norm_hidden"),
            joins=("fc",),
        )
        has_draft = self.mtp_num_hidden_layers == 1 and not self.mtp_use_dedicated_embeddings
        names = ModuleNames(
            body=self.body,
            renames=(_VISION, (_BODY, f"{self.body}.")),
            skipped=("model.visual.", draft.prefix),
        )
        return {"names": names, "draft": draft if has_draft else None}

    def _gqa_layer(self) -> LayerSpec:
        return LayerSpec(self.gqa(head_norms=True, gated=True), self.mlp())

    def _is_linear(self, number: int) -> bool:
        if self.layer_types is None:
            return (number + 1) % self.full_attention_interval != 0
        return self.by_layer("layer_types", self.layer_types)[number] == "linear_attention"


class Qwen35Text(Qwen35):
    architectures = Qwen35.architectures[::-1]
    body = "model"
