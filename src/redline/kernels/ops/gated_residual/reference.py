"""The gated residual in plain PyTorch: fp64 arithmetic, fp32 results."""

from torch import Tensor
from torch.nn import functional

from redline.kernels.ops.norm.reference import rms_norm


def write(streams: Tensor, output: Tensor, weights: Tensor) -> Tensor:
    """Adds a block's `output` [tokens, hidden] to each stream, by `weights` [tokens, streams]."""
    return (streams + (weights.double()[:, :, None] * output[:, None]).flatten(1)).float()


def norm(streams: Tensor, n: int, gain: Tensor, eps: float) -> Tensor:
    """Each of the `n` streams has an RMS norm and gains of its own."""
    return rms_norm(streams.unflatten(1, (n, -1)), gain.view(n, -1), eps).flatten(1)


def activate(logits: Tensor, n: int, rank: int) -> tuple[Tensor, Tensor]:
    """The input of the gates' projection, and the weights for `write`."""
    low, written = (logits.double() / n).tensor_split([rank], 1)
    return functional.silu(low).float(), (2 * written.sigmoid()).float()


def read(normed: Tensor, gates: Tensor, n: int) -> Tensor:
    """A block's input."""
    return (normed.double() * gates.double().sigmoid()).unflatten(1, (n, -1)).mean(1).float()
