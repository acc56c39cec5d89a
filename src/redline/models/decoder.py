"""The pre-norm transformer that the families share. A family says what each block holds."""

from collections.abc import Callable, Sequence

from torch import Tensor

from redline.checkpoint.wanted import TensorSpec
from redline.kernels.batch import Batch, Branch, KvPages
from redline.kernels.interface import Kernels
from redline.layers.attention import Attention
from redline.layers.linear import Linear
from redline.layers.loader import Loader
from redline.layers.norm import AddNorm
from redline.spec.shape import ModelShape

FeedForward = Callable[[Kernels, Tensor, Batch], Branch]
Family = Callable[[Loader, str, int, ModelShape], tuple[Attention, FeedForward]]

HEAD = "lm_head"
_EMBEDDING = "model.embed_tokens"


class _Block:
    def __init__(self, loader: Loader, layer: int, shape: ModelShape, family: Family) -> None:
        name = f"model.layers.{layer}"
        self.attention_norm = AddNorm(loader, f"{name}.input_layernorm", shape)
        self.feed_forward_norm = AddNorm(loader, f"{name}.post_attention_layernorm", shape)
        self.attention, self.feed_forward = family(loader, name, layer, shape)


class Decoder:
    def __init__(self, loader: Loader, shape: ModelShape, family: Family) -> None:
        table = TensorSpec(f"{_EMBEDDING}.weight", (shape.vocab, shape.hidden), "embedding")
        self._table = loader.tensor(table)
        self._multiplier = shape.embedding_multiplier
        # The head's repacking needs the most room, so it comes while the device is still empty.
        head = _EMBEDDING if shape.tied_head else HEAD
        self.head = Linear(loader, {head: shape.vocab}, shape.hidden, "head")
        self._blocks = [_Block(loader, layer, shape, family) for layer in range(shape.layers)]
        self._norm = AddNorm(loader, "model.norm", shape)
        self.cache_scales = [block.attention.cache_scales for block in self._blocks]

    def __call__(
        self, kernels: Kernels, rotations: Tensor, batch: Batch, caches: Sequence[KvPages]
    ) -> Tensor:
        residual = kernels.embed(self._table, self._multiplier, batch)
        branch = None  # each norm first adds the branch before it to the residual
        for block, cache in zip(self._blocks, caches, strict=True):
            x = block.attention_norm(kernels, residual, branch, batch.count)
            branch = block.attention(kernels, x, rotations, cache, batch)
            x = block.feed_forward_norm(kernels, residual, branch, batch.count)
            branch = block.feed_forward(kernels, x, batch)
        return self._norm(kernels, residual, branch, batch.count)
