"""Qwen3 MoE: attention with normed heads, then experts, or a dense MLP in some layers."""

from redline.layers.attention.gqa import Attention
from redline.layers.loader import Loader
from redline.layers.mlp import Mlp
from redline.layers.moe import Moe
from redline.spec.shape import ModelShape


def block(loader: Loader, name: str, layer: int, shape: ModelShape) -> tuple[Attention, Moe | Mlp]:
    attention = Attention(loader, f"{name}.self_attn", shape, head_norms=True)
    if layer in shape.expert_layers:
        return attention, Moe(loader, f"{name}.mlp", shape, router="gate")
    return attention, Mlp(loader, f"{name}.mlp", shape.hidden, shape.mlp_width)
