"""The pre-norm transformer that the families share. A family says what each block holds."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from redline.kernels.batch import Batch, BlockOutput
from redline.kernels.interface import Kernels
from redline.layers.attention.gated_delta_net import DeltaNet
from redline.layers.attention.gqa import Attention
from redline.layers.attention.mla import Mla
from redline.layers.linear import Linear
from redline.layers.loader import Loader
from redline.layers.norm import AddNorm
from redline.layers.vocabulary import Embedding, Head
from redline.parallel.sums import AllReduce, FeedForward
from redline.spec.parallel import stage_layers
from redline.spec.shape import ModelShape

Mixer = Attention | DeltaNet | Mla
Family = Callable[[Loader, str, int, ModelShape], tuple[Mixer, FeedForward]]
Cache = Any  # a layer's `KvPages` or `SparseCache`

HEAD = "lm_head"


class DraftNames(NamedTuple):
    """An MTP head's modules, after `ModelShape.draft_prefix`."""

    embedding_norm: str
    hidden_norm: str
    join: str
    block: str
    norm: str


_USUAL_NAMES = DraftNames("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "layers.0", "norm")


class Network(Protocol):
    """What `Model` runs. Takes a cache for each attention layer, and last the MTP head's."""

    cache_scales: list[tuple[float, float]]

    def __call__(
        self, kernels: Kernels, rotations: Tensor, batch: Batch, caches: Sequence[Cache]
    ) -> Tensor: ...

    def logits(self, kernels: Kernels, hidden: Tensor, count: Tensor, drafted: bool) -> Tensor: ...

    def draft(
        self, kernels: Kernels, rotations: Tensor, hidden: Tensor, batch: Batch, cache: Cache
    ) -> Tensor: ...

    def remember(
        self, kernels: Kernels, rotations: Tensor, hidden: Tensor, batch: Batch, cache: Cache
    ) -> None: ...


class _Block:
    def __init__(
        self, loader: Loader, name: str, layer: int, shape: ModelShape, family: Family
    ) -> None:
        self.mixer_norm = AddNorm(loader, f"{name}.input_layernorm", shape)
        self.feed_forward_norm = AddNorm(loader, f"{name}.post_attention_layernorm", shape)
        self.mixer, self.feed_forward = family(loader, name, layer, shape)


class _Stack:
    """Blocks, given as names by layer, and the norm after them."""

    def __init__(
        self, loader: Loader, blocks: dict[int, str], norm: str, shape: ModelShape, family: Family
    ) -> None:
        self._blocks = [_Block(loader, name, i, shape, family) for i, name in blocks.items()]
        self._norm, self._ranks = AddNorm(loader, norm, shape), loader.ranks
        mixers = (block.mixer for block in self._blocks)
        self.cache_scales = [each.cache_scales for each in mixers if isinstance(each, Attention)]

    def __call__(
        self,
        kernels: Kernels,
        residual: Tensor,
        rotations: Tensor,
        batch: Batch,
        caches: Sequence[Cache],
    ) -> Tensor:
        unused, picks, sums = iter(caches), None, AllReduce(self._ranks, kernels, batch)
        branch: BlockOutput | None = (
            None  # each norm first adds the branch before it to the residual
        )
        for block in self._blocks:
            x = block.mixer_norm(kernels, residual, branch, batch.count)
            if not len(x):  # an idle cache's ranks only lend the others their experts
                branch = BlockOutput(x)
            elif isinstance(block.mixer, Attention):
                branch = block.mixer(kernels, x, rotations, next(unused), batch)
            elif isinstance(block.mixer, Mla):
                branch, picks = block.mixer(kernels, x, rotations, next(unused), batch, picks)
            else:
                branch = block.mixer(kernels, x, batch)
            x = block.feed_forward_norm(kernels, residual, sums.attention(branch), batch.count)
            branch = sums.feed_forward(block.feed_forward, x)
        return self._norm(kernels, residual, branch, batch.count)

    def store(
        self, kernels: Kernels, residual: Tensor, rotations: Tensor, batch: Batch, cache: Cache
    ) -> None:
        """All that later tokens need of a single block: what it caches."""
        (block,) = self._blocks
        assert not isinstance(block.mixer, DeltaNet)
        x = block.mixer_norm(kernels, residual, None, batch.count)
        block.mixer.store(kernels, x, rotations, cache, batch)


class _DraftHead:
    """Multi-token prediction: one more block, on a hidden state and the token that followed it."""

    def __init__(
        self, loader: Loader, shape: ModelShape, family: Family, names: DraftNames
    ) -> None:
        *norms, join, block, norm = ((shape.draft_prefix + name).rstrip(".") for name in names)
        self.norms = [AddNorm(loader, name, shape) for name in norms]
        self.join = Linear(loader, {join: shape.hidden}, 2 * shape.hidden, "plain")
        self.stack = _Stack(loader, {shape.layers: block}, norm, shape, family)


class Decoder:
    def __init__(
        self, loader: Loader, shape: ModelShape, family: Family, draft: DraftNames = _USUAL_NAMES
    ) -> None:
        self._ranks, place = loader.ranks, loader.ranks.place
        embedding = f"{shape.body}.embed_tokens"
        self._embedding = Embedding(loader, embedding, shape)
        layers = stage_layers(shape, place.layout.pp)[place.stage]
        # A stage adds its last branch with the next one's first norm, and sends the residual on.
        norm = f"{shape.body}.layers.{layers.stop}.input_layernorm"
        if place.is_last_stage:
            # The head's repacking needs the most room, so it comes while the device is still empty.
            self._head = Head(loader, embedding if shape.tied_head else HEAD, shape)
            norm = f"{shape.body}.norm"
        blocks = {i: f"{shape.body}.layers.{i}" for i in layers}
        self._stack = _Stack(loader, blocks, norm, shape, family)
        self._draft_head = None
        if shape.uses_draft_head and place.is_last_stage:
            self._draft_head = _DraftHead(loader, shape, family, draft)
        drafting = self._draft_head.stack.cache_scales if self._draft_head else []
        self.cache_scales = self._stack.cache_scales + drafting

    def __call__(
        self, kernels: Kernels, rotations: Tensor, batch: Batch, caches: Sequence[Cache]
    ) -> Tensor:
        place, embedding = self._ranks.place, self._embedding
        residual = embedding.resume(kernels, batch) if place.stage else embedding(kernels, batch)
        hidden = self._stack(kernels, residual, rotations, batch, caches)
        if not place.is_last_stage:
            self._ranks.pipeline.send_on(residual)
        return hidden

    def logits(self, kernels: Kernels, hidden: Tensor, count: Tensor, drafted: bool) -> Tensor:
        return self._head(kernels, hidden, count)

    def draft(
        self, kernels: Kernels, rotations: Tensor, hidden: Tensor, batch: Batch, cache: Cache
    ) -> Tensor:
        stack, residual = self._enter_head(kernels, hidden, batch)
        return stack(kernels, residual, rotations, batch, [cache])

    def remember(
        self, kernels: Kernels, rotations: Tensor, hidden: Tensor, batch: Batch, cache: Cache
    ) -> None:
        stack, residual = self._enter_head(kernels, hidden, batch)
        stack.store(kernels, residual, rotations, batch, cache)

    def _enter_head(self, kernels: Kernels, hidden: Tensor, batch: Batch) -> tuple[_Stack, Tensor]:
        head = self._draft_head
        assert head is not None
        inputs = self._embedding(kernels, batch), hidden.float()
        pairs = zip(head.norms, inputs, strict=True)
        both = torch.cat([norm(kernels, x, None, batch.count) for norm, x in pairs], dim=1)
        return head.stack, head.join(kernels, both, batch.count, fp32=True)
