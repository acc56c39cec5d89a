"""Top-k routing in plain PyTorch."""

from torch import Tensor


def route(logits: Tensor, k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """The ids (int32) and weights (fp32) that `Kernels.route` gives."""
    ordered, ids = logits.double().sort(dim=1, descending=True, stable=True)
    weights = ordered[:, :k].softmax(1) if renormalize else ordered.softmax(1)[:, :k]
    return ids[:, :k].int(), weights.float()
