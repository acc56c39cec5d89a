"""Granite MoE: attention and experts in every layer. Its four multipliers are in the shape."""

from redline.layers.attention.gqa import Attention
from redline.layers.loader import Loader
from redline.layers.moe import Moe
from redline.spec.shape import ModelShape


def block(loader: Loader, name: str, layer: int, shape: ModelShape) -> tuple[Attention, Moe]:
    attention = Attention(loader, f"{name}.self_attn", shape)
    experts = Moe(
        loader,
        f"{name}.block_sparse_moe",
        shape,
        router="router.layer",
        stacked=("input_linear.weight", "output_linear.weight"),
    )
    return attention, experts
