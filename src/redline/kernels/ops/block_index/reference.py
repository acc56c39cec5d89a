"""The index heads of one sequence that starts on a block, in plain PyTorch: fp64 arithmetic."""

import torch
from torch import Tensor

from redline.kernels.layer_weights import Rope
from redline.kernels.ops.norm.reference import rms_norm


def index_blocks(heads: Tensor, rope: Rope, block: int) -> tuple[Tensor, Tensor]:
    """The queries [tokens, heads * dim], and the keys [whole blocks, dim].

    A block's key is the mean of its tokens' keys, normed, and rotated to its first position.
    """
    assert rope.norms is not None
    (query_gain, key_gain), whole = rope.norms, len(heads) // block * block
    x = heads.double().unflatten(1, (-1, len(key_gain)))
    queries = rms_norm(x[:, :-1], query_gain, rope.eps)
    keys = rms_norm(x[:whole, -1:].unflatten(0, (-1, block)).mean(1), key_gain, rope.eps)
    return _rotate(queries, rope.rotations[: len(x)]), _rotate(keys, rope.rotations[:whole:block])


def _rotate(x: Tensor, rotations: Tensor) -> Tensor:
    (cos, sin), half = rotations.double()[:, None].chunk(2, 2), rotations.shape[1] // 2
    first, second, rest = x.double().tensor_split([half, 2 * half], 2)
    rotated = first * cos - second * sin, second * cos + first * sin, rest
    return torch.cat(rotated, 2).flatten(1).float()
