"""Top-k routing in plain PyTorch."""

import torch
from torch import Tensor


def route(logits: Tensor, k: int, renormalize: bool, baseline: int = 0) -> tuple[Tensor, Tensor]:
    """The ids (int32) and weights (fp32) that `Kernels.route` gives."""
    ordered, ranking = logits.double().sort(dim=1, descending=True, stable=True)
    allowed = torch.isin(ranking, ranking[:, : baseline or k].unique())
    places = allowed.byte().argsort(dim=1, descending=True, stable=True)[:, :k]
    chosen = allowed.gather(1, places)
    if renormalize:
        weights = ordered.gather(1, places).where(chosen, -torch.inf).softmax(1)
    else:
        weights = ordered.softmax(1).gather(1, places).where(chosen, 0)
    return ranking.gather(1, places).where(chosen, -1).int(), weights.float()
