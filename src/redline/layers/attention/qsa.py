"""GQA over the blocks of tokens that an indexer picks."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from redline.kernels.batch import Batch, BlockOutput, KvPages, PickedBlocks, SparseCache
from redline.kernels.interface import Kernels
from redline.kernels.layer_weights import Rope
from redline.kernels.ops.attention import work
from redline.layers.attention.base import Bucket, CacheMemory, StepSpans
from redline.layers.attention.gqa import Gqa, GqaLists
from redline.layers.forward_pass import ForwardPass
from redline.layers.loader import Loaded
from redline.spec.attention.qsa import QsaSpec
from redline.spec.layers.cache import LayerCache
from redline.spec.step import Ints


class QsaCache(NamedTuple):
    pages: KvPages
    keys: SparseCache  # its arena's data is the chunk that has the layer's index keys
    tail: SparseCache


class Qsa(Gqa):
    """`index_blocks` rotates the indexer's heads, so `index_topk` is given no rotations."""

    groups_prefixes = False

    def __init__(self, spec: QsaSpec, weights: Loaded, kernels: Kernels) -> None:
        super().__init__(spec, weights, kernels)
        kernels.prepare("block_index", "indexer")
        self._spec, self._index_heads = spec, weights["index_heads"]
        rotations, norms = weights["rotations"], weights["index_norms"]
        self._index_rope = Rope(rotations, (norms["q"], norms["k"]), spec.norm.eps)
        self._no_rotations = rotations.new_empty(1, 0)
        self._head_weights = rotations.new_ones(1, spec.indexer.heads)

    def begin(self, step: ForwardPass) -> None:
        step.slot_tokens = self._kernels.locate_tokens(step.batch)

    def __call__(self, x: Tensor, cache: QsaCache, step: ForwardPass) -> BlockOutput:  # type: ignore[override]
        kernels, spec, batch = self._kernels, self._spec, step.batch
        assert step.slot_tokens is not None
        start_qkv = self._qkv.overlapped(x, batch.count)  # it runs beside the indexer's kernels
        queries = self._index(x, cache, step.slot_tokens, batch)
        weights, top_k = self._head_weights.expand(len(x), -1), spec.indexer.top_k
        where = self._no_rotations, cache.keys, batch
        blocks = kernels.index_topk(queries, weights, top_k, *where, fresh_keys=True)
        qkv, picks = start_qkv(), PickedBlocks(blocks, spec.block)
        mixed = kernels.gqa_attend(qkv, self._rope, cache.pages, self._scale, batch, picks)
        return self._out.block_output(mixed, batch.count)

    def store(self, x: Tensor, cache: QsaCache, batch: Batch) -> None:  # type: ignore[override]
        self._index(x, cache, self._kernels.locate_tokens(batch), batch)
        super().store(x, cache.pages, batch)

    def cache_view(self, memory: CacheMemory, placed: LayerCache) -> QsaCache:  # type: ignore[override]
        chunk = memory.arena._replace(data=memory.chunks[placed.pool_chunk].view(torch.uint8))
        views = SparseCache(chunk, placed), SparseCache(memory.arena, placed)
        return QsaCache(super().cache_view(memory, placed), *views)

    def work_lists(self, bucket: Bucket, memory: CacheMemory) -> "_QsaLists":
        return _QsaLists(bucket, self._spec)

    def draft_items(self, bucket: int, sm_count: int, rows: Ints, reach: Ints) -> Ints:
        width, spec = work.decode_width(sm_count, self._heads[1]), self._spec
        tokens = np.arange(len(rows), dtype=np.int32)
        return work.picked_items(tokens, rows, reach, spec.budget + spec.block - 1, width)

    def _index(self, x: Tensor, cache: QsaCache, slot_tokens: Tensor, batch: Batch) -> Tensor:
        """Caches the keys of the blocks that the step finishes, and returns the index queries."""
        kernels, (arena, layer) = self._kernels, cache.tail
        assert layer.key_tail is not None
        heads = self._index_heads(x, batch.count, fp32=True)
        where = cache.keys, cache.tail, slot_tokens, batch
        queries = kernels.index_blocks(heads, self._index_rope, *where)
        keys = heads[:, -self._spec.indexer.dim :]
        kernels.store_rings([(layer.key_tail, keys)], arena, slot_tokens, batch)
        return queries


class _QsaLists(GqaLists):
    def __init__(self, bucket: Bucket, spec: QsaSpec) -> None:
        bucket = bucket._replace(only_reads=False)
        super().__init__(bucket, spec.own_heads, spec.own_kv_heads, 1)
        self._spec = spec

    def build(self, spans: StepSpans) -> dict[str, Ints]:
        sizes = self._spec.budget, self._spec.block, self._group, self._width
        lists = work.picked_lists(np.stack(spans.generated), np.stack(spans.prompts), *sizes)
        return dict(zip(self.sizes, lists, strict=False))
