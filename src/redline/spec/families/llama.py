"""Llama and SmolLM2: GQA and a dense MLP."""

from redline.spec.families.base import Config
from redline.spec.shape import LayerSpec


class Llama(Config):
    architecture = "LlamaForCausalLM"

    def layer(self, number: int) -> LayerSpec:
        return LayerSpec(self.gqa(), self.mlp())
