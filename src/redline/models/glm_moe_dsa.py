"""GLM-5: latent attention over picked tokens; then experts, or a dense MLP in the first layers."""

from redline.layers.attention.mla import Mla
from redline.layers.loader import Loader
from redline.layers.mlp import Mlp
from redline.layers.moe import Moe, load_router
from redline.models.decoder import DraftNames
from redline.spec.shape import ModelShape

DRAFT_NAMES = DraftNames("enorm", "hnorm", "eh_proj", block="", norm="shared_head.norm")


def block(loader: Loader, name: str, layer: int, shape: ModelShape) -> tuple[Mla, Moe | Mlp]:
    attention = Mla(loader, f"{name}.self_attn", layer, shape)
    if layer < shape.layers and layer not in shape.expert_layers:
        return attention, Mlp(loader, f"{name}.mlp", shape.hidden, shape.mlp_width)
    scored = load_router(loader, f"{name}.mlp.gate.e_score_correction_bias", shape)
    return attention, Moe(loader, f"{name}.mlp", shape, router="gate", scored=scored)
