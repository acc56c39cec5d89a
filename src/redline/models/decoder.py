"""The pre-norm transformer that the families share. A family says what each block holds."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from redline.checkpoint.wanted import TensorSpec
from redline.kernels.batch import Batch, Branch, KvPages
from redline.kernels.interface import Kernels
from redline.layers.attention import Attention
from redline.layers.delta import DeltaNet
from redline.layers.linear import Linear
from redline.layers.loader import Loader
from redline.layers.norm import AddNorm
from redline.spec.shape import ModelShape

FeedForward = Callable[[Kernels, Tensor, Batch], Branch]
Family = Callable[[Loader, str, int, ModelShape], tuple[Attention | DeltaNet, FeedForward]]

HEAD = "lm_head"


class _Block:
    def __init__(
        self, loader: Loader, name: str, layer: int, shape: ModelShape, family: Family
    ) -> None:
        self.mixer_norm = AddNorm(loader, f"{name}.input_layernorm", shape)
        self.feed_forward_norm = AddNorm(loader, f"{name}.post_attention_layernorm", shape)
        self.mixer, self.feed_forward = family(loader, name, layer, shape)


class _Stack:
    """Blocks, and the norm after them."""

    def __init__(
        self, loader: Loader, name: str, layers: range, shape: ModelShape, family: Family
    ) -> None:
        self._blocks = [
            _Block(loader, f"{name}.layers.{number}", layer, shape, family)
            for number, layer in enumerate(layers)
        ]
        self._norm = AddNorm(loader, f"{name}.norm", shape)
        mixers = (block.mixer for block in self._blocks)
        self.cache_scales = [each.cache_scales for each in mixers if isinstance(each, Attention)]

    def __call__(
        self,
        kernels: Kernels,
        residual: Tensor,
        rotations: Tensor,
        batch: Batch,
        caches: Sequence[KvPages],
    ) -> Tensor:
        unused = iter(caches)
        branch = None  # each norm first adds the branch before it to the residual
        for block in self._blocks:
            x = block.mixer_norm(kernels, residual, branch, batch.count)
            if isinstance(block.mixer, Attention):
                branch = block.mixer(kernels, x, rotations, next(unused), batch)
            else:
                branch = block.mixer(kernels, x, batch)
            x = block.feed_forward_norm(kernels, residual, branch, batch.count)
            branch = block.feed_forward(kernels, x, batch)
        return self._norm(kernels, residual, branch, batch.count)

    def store(
        self, kernels: Kernels, residual: Tensor, rotations: Tensor, batch: Batch, cache: KvPages
    ) -> None:
        """All that later tokens need of a single block: what it caches."""
        (block,) = self._blocks
        assert isinstance(block.mixer, Attention)
        x = block.mixer_norm(kernels, residual, None, batch.count)
        block.mixer.store(kernels, x, rotations, cache, batch)


class _DraftHead:
    """Multi-token prediction: one more block, on a hidden state and the token that followed it."""

    def __init__(self, loader: Loader, shape: ModelShape, family: Family) -> None:
        self.norms = [
            AddNorm(loader, f"mtp.pre_fc_norm_{kind}", shape) for kind in ("embedding", "hidden")
        ]
        self.join = Linear(loader, {"mtp.fc": shape.hidden}, 2 * shape.hidden, "plain")
        self.stack = _Stack(loader, "mtp", range(shape.layers, shape.layers + 1), shape, family)


class Decoder:
    """Takes a cache for each attention layer, in order, and last the MTP head's."""

    def __init__(self, loader: Loader, shape: ModelShape, family: Family) -> None:
        embedding = f"{shape.body}.embed_tokens"
        table = TensorSpec(f"{embedding}.weight", (shape.vocab, shape.hidden), "embedding")
        self._table = loader.tensor(table)
        self._multiplier = shape.embedding_multiplier
        # The head's repacking needs the most room, so it comes while the device is still empty.
        head = embedding if shape.tied_head else HEAD
        self.head = Linear(loader, {head: shape.vocab}, shape.hidden, "head")
        self._stack = _Stack(loader, shape.body, range(shape.layers), shape, family)
        self._draft_head = _DraftHead(loader, shape, family) if shape.uses_draft_head else None
        drafting = self._draft_head.stack.cache_scales if self._draft_head else []
        self.cache_scales = self._stack.cache_scales + drafting

    def __call__(
        self, kernels: Kernels, rotations: Tensor, batch: Batch, caches: Sequence[KvPages]
    ) -> Tensor:
        residual = kernels.embed(self._table, self._multiplier, batch)
        return self._stack(kernels, residual, rotations, batch, caches)

    def draft(
        self, kernels: Kernels, rotations: Tensor, hidden: Tensor, batch: Batch, cache: KvPages
    ) -> Tensor:
        stack, residual = self._enter_head(kernels, hidden, batch)
        return stack(kernels, residual, rotations, batch, [cache])

    def remember(
        self, kernels: Kernels, rotations: Tensor, hidden: Tensor, batch: Batch, cache: KvPages
    ) -> None:
        stack, residual = self._enter_head(kernels, hidden, batch)
        stack.store(kernels, residual, rotations, batch, cache)

    def _enter_head(self, kernels: Kernels, hidden: Tensor, batch: Batch) -> tuple[_Stack, Tensor]:
        head = self._draft_head
        assert head is not None
        inputs = kernels.embed(self._table, self._multiplier, batch), hidden.float()
        pairs = zip(head.norms, inputs, strict=True)
        both = torch.cat([norm(kernels, x, None, batch.count) for norm, x in pairs], dim=1)
        return head.stack, head.join(kernels, both, batch.count, fp32=True)
