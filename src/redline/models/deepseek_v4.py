"""DeepSeek-V4: window attention and experts, each between hyper-connections.

Its hidden state is all the streams, because the MTP head reads those. `logits` collapses them.
"""

from collections.abc import Sequence

from torch import Tensor

from redline.kernels.batch import Batch, BlockOutput, SparseCache
from redline.kernels.interface import Kernels
from redline.layers.attention.compressed import CompressedAttention
from redline.layers.hyper_connections import load_connection
from redline.layers.linear import Linear
from redline.layers.loader import Loader
from redline.layers.moe import Moe, load_router
from redline.layers.norm import AddNorm, load_gain
from redline.layers.vocabulary import Embedding, Head
from redline.parallel.ranks import Ranks
from redline.parallel.sums import AllReduce
from redline.spec.parallel import stage_layers
from redline.spec.shape import ModelShape


class _Block:
    def __init__(self, loader: Loader, name: str, layer: int, shape: ModelShape) -> None:
        self.before_attention = load_connection(
            loader, f"{name}.hc_attn", f"{name}.attn_norm", shape
        )
        self.attention = CompressedAttention(loader, f"{name}.attn", layer, shape)
        self.before_experts = load_connection(loader, f"{name}.hc_ffn", f"{name}.ffn_norm", shape)
        hashed = self.hashed = layer < shape.hashed_layers
        scored = load_router(
            loader, f"{name}.ffn.gate.{'tid2eid' if hashed else 'bias'}", shape, hashed=hashed
        )
        self.experts = Moe(
            loader, f"{name}.ffn", shape, router="gate", scored=scored, names=("w1", "w3", "w2")
        )


def _run(
    ranks: Ranks,
    kernels: Kernels,
    blocks: Sequence[_Block],
    streams: Tensor,
    rotations: Tensor,
    batch: Batch,
    caches: Sequence[SparseCache],
) -> Tensor:
    slot_tokens, written = kernels.locate_tokens(batch), None
    sums = AllReduce(ranks, kernels, batch, with_ids=blocks[0].hashed)
    for block, cache in zip(blocks, caches, strict=False):
        x, shares = kernels.hc_mix(streams, written, block.before_attention, batch.count)
        # An idle cache's ranks only lend the others their experts.
        part = (
            block.attention(kernels, x, rotations, cache, slot_tokens, batch)
            if len(x)
            else BlockOutput(x)
        )
        written = sums.attention(part), shares
        x, shares = kernels.hc_mix(streams, written, block.before_experts, batch.count)
        written = sums.feed_forward(block.experts, x), shares
    kernels.hc_mix(streams, written, None, batch.count)
    return streams


class _DraftHead:
    def __init__(self, loader: Loader, name: str, shape: ModelShape) -> None:
        hidden = shape.hidden
        self.token_norm = AddNorm(loader, f"{name}.enorm", shape)
        self.from_token = Linear(loader, {f"{name}.e_proj": hidden}, hidden, "attention")
        self.stream_gain = load_gain(loader, f"{name}.hnorm", hidden, shape)
        self.from_stream = Linear(loader, {f"{name}.h_proj": hidden}, hidden, "attention")
        self.block = _Block(loader, name, shape.layers, shape)
        self.end = load_connection(loader, f"{name}.hc_head", f"{name}.norm", shape, last=True)


class StreamDecoder:
    def __init__(self, loader: Loader, shape: ModelShape) -> None:
        assert shape.streams is not None
        self._ranks, place = loader.ranks, loader.ranks.place
        self._embedding = Embedding(loader, "embed", shape)
        if place.is_last_stage:
            self._head = Head(loader, "head", shape)
            self._end = load_connection(loader, "hc_head", "norm", shape, last=True)
        layers = stage_layers(shape, place.layout.pp)[place.stage]
        self._blocks = [_Block(loader, f"layers.{i}", i, shape) for i in layers]
        if shape.uses_draft_head and place.is_last_stage:
            self._draft_head = _DraftHead(loader, "mtp.0", shape)
        self._streams, self._eps = shape.streams.count, shape.norm_eps
        self.cache_scales: list[tuple[float, float]] = []

    def __call__(
        self, kernels: Kernels, rotations: Tensor, batch: Batch, caches: Sequence[SparseCache]
    ) -> Tensor:
        if self._ranks.place.stage:
            streams = self._embedding.resume(kernels, batch)
        else:
            streams = kernels.hc_expand(
                self._embedding(kernels, batch), self._streams, None, batch.count
            )
        _run(self._ranks, kernels, self._blocks, streams, rotations, batch, caches)
        if not self._ranks.place.is_last_stage:
            self._ranks.pipeline.send_on(streams)
        return streams

    def logits(self, kernels: Kernels, hidden: Tensor, count: Tensor, drafted: bool) -> Tensor:
        end = self._draft_head.end if drafted else self._end
        x, _ = kernels.hc_mix(hidden, None, end, count)
        return self._head(kernels, x, count)

    def draft(
        self, kernels: Kernels, rotations: Tensor, hidden: Tensor, batch: Batch, cache: SparseCache
    ) -> Tensor:
        streams = self._enter_head(kernels, hidden, batch)
        return _run(
            self._ranks, kernels, [self._draft_head.block], streams, rotations, batch, [cache]
        )

    def remember(
        self, kernels: Kernels, rotations: Tensor, hidden: Tensor, batch: Batch, cache: SparseCache
    ) -> None:
        block = self._draft_head.block
        streams = self._enter_head(kernels, hidden, batch)
        x, _ = kernels.hc_mix(streams, None, block.before_attention, batch.count)
        block.attention.store(kernels, x, rotations, cache, batch)

    def _enter_head(self, kernels: Kernels, hidden: Tensor, batch: Batch) -> Tensor:
        head, count = self._draft_head, batch.count
        token = head.token_norm(kernels, self._embedding(kernels, batch), None, count)
        normed, rows = kernels.hc_norm(hidden, head.stream_gain, self._eps, count)
        base = head.from_stream(kernels, normed, rows, fp32=True)
        return kernels.hc_expand(
            head.from_token(kernels, token, count, fp32=True), self._streams, base, count
        )
