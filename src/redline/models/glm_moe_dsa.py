"""GLM-5: latent attention over picked tokens; then experts, or a dense MLP in the first layers."""

from redline.layers.attention.mla import LatentAttention
from redline.layers.loader import Loader
from redline.layers.mlp import Mlp
from redline.layers.moe import Experts, load_router
from redline.models.decoder import DraftNames
from redline.spec.shape import ModelShape

DRAFT_NAMES = DraftNames("enorm", "hnorm", "eh_proj", block="", norm="shared_head.norm")


def block(
    loader: Loader, name: str, layer: int, shape: ModelShape
) -> tuple[LatentAttention, Experts | Mlp]:
    attention = LatentAttention(loader, f"{name}.self_attn", layer, shape)
    if layer < shape.layers and layer not in shape.expert_layers:
        return attention, Mlp(loader, f"{name}.mlp", shape.hidden, shape.mlp_width)
    scored = load_router(loader, f"{name}.mlp.gate.e_score_correction_bias", shape)
    return attention, Experts(loader, f"{name}.mlp", shape, router="gate", scored=scored)
