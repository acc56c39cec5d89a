"""Qwen3.5 MoE's text model: delta-net layers among gated attention, and a shared expert."""

from redline.layers.attention.gated_delta_net import DeltaNet
from redline.layers.attention.gqa import Attention
from redline.layers.loader import Loader
from redline.layers.moe import Moe
from redline.spec.shape import ModelShape


def block(
    loader: Loader, name: str, layer: int, shape: ModelShape
) -> tuple[Attention | DeltaNet, Moe]:
    mixer = (
        DeltaNet(loader, f"{name}.linear_attn", layer, shape)
        if layer in shape.delta_layers
        else Attention(loader, f"{name}.self_attn", shape, head_norms=True)
    )
    return mixer, Moe(loader, f"{name}.mlp", shape, router="gate")
