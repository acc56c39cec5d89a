"""The residual update and RMS norm in plain PyTorch: fp64 arithmetic, fp32 results."""

from torch import Tensor

from redline.kernels.batch import BlockOutput


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.double()
    return (x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).float()


def add_norm(
    residual: Tensor, branch: BlockOutput | None, multiplier: float, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """The new residual and its norm. The arguments are left as they are."""
    total = residual.double()
    if branch is not None:
        values = branch.values.double()
        if branch.weights is not None:
            factors = branch.weights[..., None]
            values = values.view(*branch.weights.shape, -1) * factors
            values = values.where(factors != 0, 0).sum(1)
        if branch.shared is not None and branch.shared_logits is not None:
            values = values + branch.shared * branch.shared_logits.double().sigmoid()
        total = total + multiplier * values
    return total.float(), rms_norm(total, weight, eps)
