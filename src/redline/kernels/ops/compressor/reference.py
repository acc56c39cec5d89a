"""The compressor on one whole sequence from position 0, in plain PyTorch: fp64 arithmetic."""

import torch
from torch import Tensor
from torch.nn import functional

from redline.kernels.layer_weights import Compression
from redline.kernels.ops.norm.reference import rms_norm
from redline.kernels.ops.rope.reference import rotate_end


def compress(x: Tensor, weights: Compression, rotations: Tensor) -> Tensor:
    """One entry for each whole block: each channel's values, averaged by its logits' softmax.

    If the inputs are twice as wide as an entry, the entry pools two blocks: the second half of its
    own block's inputs, and the first half of the previous block's. An entry is rotated to its own
    block's first position.
    """
    ratio, width = len(weights.offsets), len(weights.gain)
    blocks = len(x) // ratio
    values, logits = x[: blocks * ratio].double().view(blocks, ratio, x.shape[1]).chunk(2, 2)
    logits = logits + weights.offsets
    if weights.bias is not None:
        values = (
            functional.layer_norm(values, [width], eps=weights.eps) * weights.gain + weights.bias
        )

    def with_block_before(both: Tensor, nothing: float) -> Tensor:
        before = functional.pad(both[..., :width], (0, 0, 0, 0, 1, 0), value=nothing)[:-1]
        return torch.cat([before, both[..., width:]], 1)

    if values.shape[2] > width:
        values, logits = with_block_before(values, 0), with_block_before(logits, -torch.inf)
    entries = (values * logits.softmax(1)).sum(1)
    if weights.bias is None:
        entries = rms_norm(entries, weights.gain, weights.eps)
    return rotate_end(entries, rotations[: blocks * ratio : ratio]).float()
