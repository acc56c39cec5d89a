"""Top-k routing in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from redline.kernels.layer_weights import ScoredRouter


def route(logits: Tensor, k: int, renormalize: bool, baseline: int = 0) -> tuple[Tensor, Tensor]:
    """The ids (int32) and weights (fp32) that `Kernels.route` gives."""
    ordered, ranking = logits.double().sort(dim=1, descending=True, stable=True)
    allowed = torch.isin(ranking, ranking[:, : baseline or k].unique())
    ranks = allowed.byte().argsort(dim=1, descending=True, stable=True)[:, :k]
    chosen = allowed.gather(1, ranks)
    if renormalize:
        weights = ordered.gather(1, ranks).where(chosen, -torch.inf).softmax(1)
    else:
        weights = ordered.softmax(1).gather(1, ranks).where(chosen, 0)
    return ranking.gather(1, ranks).where(chosen, -1).int(), weights.float()


def route_scored(
    logits: Tensor, router: ScoredRouter, token_ids: Tensor, baseline: int = 0
) -> tuple[Tensor, Tensor]:
    """The ids (int32) and weights (fp32) that `Kernels.route_scored` gives."""
    logits = logits.double()
    scores = logits.sigmoid() if router.scoring == "sigmoid" else functional.softplus(logits).sqrt()
    if router.table is not None:
        ids = router.table[token_ids]
    else:
        assert router.bias is not None
        ids, _ = route(scores + router.bias, router.k, True, baseline)
    weights = scores.gather(1, ids.clamp(min=0).long()).where(ids >= 0, 0)
    if router.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return ids, (weights * router.scale).float()
