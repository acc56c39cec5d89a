"""Llama and SmolLM2: attention and a dense MLP."""

from redline.layers.attention.gqa import Attention
from redline.layers.loader import Loader
from redline.layers.mlp import Mlp
from redline.spec.shape import ModelShape


def block(loader: Loader, name: str, layer: int, shape: ModelShape) -> tuple[Attention, Mlp]:
    attention = Attention(loader, f"{name}.self_attn", shape)
    return attention, Mlp(loader, f"{name}.mlp", shape.hidden, shape.mlp_width)
