"""Llama and SmolLM2: GQA and a dense MLP."""

from redline.spec.families.gqa import GqaConfig
from redline.spec.families.values import Size
from redline.spec.shape import LayerSpec


class Llama(GqaConfig, kw_only=True):
    architectures = ("LlamaForCausalLM",)

    intermediate_size: Size
    mlp_bias: bool = False

    def unsupported(self) -> dict[str, bool]:
        return super().unsupported() | {"mlp_bias": self.mlp_bias}

    def layer(self, number: int) -> LayerSpec:
        return LayerSpec(self.gqa(), self.dense_mlp(self.intermediate_size))
