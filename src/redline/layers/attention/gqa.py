"""Grouped-query attention (GQA) with rope, over a paged KV cache."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from redline.kernels.batch import AttentionWork, Batch, BlockOutput, KvPages
from redline.kernels.interface import Kernels
from redline.kernels.layer_weights import Rope
from redline.kernels.ops.attention import work
from redline.layers.attention.base import AttentionLayer, Bucket, CacheMemory, ListViews, StepSpans
from redline.layers.forward_pass import ForwardPass
from redline.layers.loader import Loaded
from redline.spec.attention.gqa import GqaSpec
from redline.spec.layers.cache import LayerCache
from redline.spec.step import PAGE_TOKENS, Ints, unroll


class Gqa(AttentionLayer):
    """Two GEMMs around one kernel, which also does the head norms, rope and the cache write."""

    groups_prefixes = True

    def __init__(self, spec: GqaSpec, weights: Loaded, kernels: Kernels) -> None:
        kernels.prepare("gqa")
        if spec.gated:
            kernels.prepare("sigmoid_gate")
        self._kernels, self._scale = kernels, spec.scale
        self._heads = spec.own_heads, spec.own_kv_heads, spec.head_dim
        self._qkv, self._out, self._kv_scales = weights["qkv"], weights["out"], weights["kv_scales"]
        norms = tuple(weights["norms"].values()) or None
        self._rope = Rope(weights["rotations"], norms, spec.norm.eps, spec.gated)

    def __call__(self, x: Tensor, cache: KvPages, step: ForwardPass) -> BlockOutput:
        batch = step.batch
        if self.is_last and batch.work and batch.work.last_layer:
            batch = dataclasses.replace(batch, work=batch.work.last_layer)
        qkv = self._qkv(x, batch.count)
        mixed = self._kernels.gqa_attend(qkv, self._rope, cache, self._scale, batch)
        return self._out.block_output(mixed, batch.count)

    def store(self, x: Tensor, cache: KvPages, batch: Batch) -> None:
        self._kernels.store_kv(self._qkv(x, batch.count), self._rope, cache, batch)

    def cache_view(self, memory: CacheMemory, placed: LayerCache) -> KvPages:
        _, kv_heads, dim = self._heads
        planes = memory.chunks[placed.first_plane :][: len(placed.planes)]
        if len(planes) == 1:  # see `GqaSpec.is_rounded`
            planes = planes[0].view(torch.float8_e4m3fn).unflatten(1, (2, -1)).transpose(0, 1)
        else:
            planes = planes.view(memory.dtype)
        keys, values = planes.unflatten(2, (kv_heads, PAGE_TOKENS, dim))
        return KvPages(keys, values, *self._kv_scales)

    def work_lists(self, bucket: Bucket, memory: CacheMemory) -> "GqaLists":
        heads, kv_heads, dim = self._heads
        most = work.group_tokens(dim, memory.dtype.itemsize, bucket.has_wgmma)
        return GqaLists(bucket, heads, kv_heads, most if bucket.chained else 1)

    def finds_prefixes(self, memory: CacheMemory, pages: Ints, rows: Ints, starts: Ints) -> bool:
        return self.groups_prefixes and work.grouping_pays(
            pages, rows, starts, memory.dtype.itemsize
        )

    def draft_items(self, bucket: int, sm_count: int, rows: Ints, reach: Ints) -> Ints:
        kv_heads, tokens = self._heads[1], np.arange(len(rows), dtype=np.int32)
        sizes = work.decode_width(sm_count, kv_heads), work.max_splits(kv_heads)
        return work.decode_items(tokens, rows, reach, reach, *sizes)


class GqaLists:
    """Generated tokens go to the decode kernel, and prompt tokens to the prefill kernel."""

    def __init__(self, bucket: Bucket, heads: int, kv_heads: int, together: int) -> None:
        self._group, self._chained = heads // kv_heads, bucket.chained
        self._width = work.decode_width(bucket.sm_count, kv_heads)
        self._splits, self._together = work.max_splits(kv_heads), together
        self.sizes = {"decode": (work.max_decode_items(bucket.tokens), work.decode_words(together))}
        if bucket.has_prompts:
            most = work.max_prefill_items(bucket.tokens, bucket.spans, self._group)
            self.sizes["prefill"] = most, work.PREFILL_WORDS
            if bucket.only_reads:
                self.sizes["last_prefill"] = self.sizes["prefill"]

    def build(self, spans: StepSpans) -> dict[str, Ints]:
        firsts, rows, starts, lengths = spans.generated
        owners, offsets = unroll(lengths)
        # A replayed token may read what this very step writes, for its own row or a shared prefix.
        cached = np.where(spans.decoding, starts, 0)[owners]
        tokens = firsts[owners] + offsets, rows[owners], starts[owners] + offsets
        sizes = self._width, self._splits, self._together
        lists = {"decode": work.decode_items(*tokens, cached, *sizes, pages=spans.pages)}
        if "prefill" in self.sizes:
            lists["prefill"] = work.prefill_items(*spans.prompts, self._group)
        if "last_prefill" in self.sizes:
            firsts, counts, reads = *lists["prefill"].T[[0, 3]], np.sort(spans.reads)
            is_read = reads.searchsorted(firsts) < reads.searchsorted(firsts + counts)
            lists["last_prefill"] = lists["prefill"][is_read]
        return lists

    def attach(self, batch: Batch, views: ListViews) -> Batch:
        lists = AttentionWork(*views("decode"), *views("prefill"), self._chained)
        if "last_prefill" in self.sizes:
            items, count = views("last_prefill")
            last = dataclasses.replace(lists, prefill=items, prefill_count=count, complete=False)
            lists = dataclasses.replace(lists, last_layer=last)
        return dataclasses.replace(batch, work=lists)
