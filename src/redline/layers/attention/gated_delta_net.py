"""Linear attention by the gated delta rule. `kernels/ops/delta/reference.py` has the maths."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from redline.kernels.batch import Batch, BlockOutput, StateLists, StateWork
from redline.kernels.interface import Kernels
from redline.kernels.layer_weights import DeltaWeights
from redline.kernels.ops.delta import work
from redline.layers.attention.base import AttentionLayer, Bucket, CacheMemory, ListViews, StepSpans
from redline.layers.forward_pass import ForwardPass
from redline.layers.loader import Loaded
from redline.spec.attention.gated_delta_net import GatedDeltaNetSpec
from redline.spec.layers.cache import LayerCache
from redline.spec.step import Ints, SpanKind, Step, unroll


class GatedDeltaNet(AttentionLayer):
    """The batch says where each request's state is, so a layer's cache view is only its index."""

    def __init__(self, spec: GatedDeltaNetSpec, weights: Loaded, kernels: Kernels) -> None:
        kernels.prepare("delta_net")
        self._kernels, self._packs, self._out = kernels, weights["inputs"].packs, weights["out"]
        shape = spec.own_shape
        self._weights = DeltaWeights(
            shape, **weights["small"], eps=spec.norm.eps, sigmoid_gate=spec.sigmoid_gate
        )
        self._widths = [shape.channels + shape.values, 2 * shape.value_heads]

    def __call__(self, x: Tensor, cache: int, step: ForwardPass) -> BlockOutput:
        inputs, gates = self._project(x, step.batch.count)
        mixed = self._kernels.delta_net(inputs, gates, self._weights, cache, step.batch.state)
        return self._out.block_output(mixed, step.batch.count)

    def _project(self, x: Tensor, count: Tensor) -> list[Tensor]:
        """There is one GEMM in bf16, and there are two if only the gates were left unquantized."""
        first, *others = self._packs
        starts = [self._kernels.gemm_overlapped(x, pack, count, False) for pack in others]
        parts = [self._kernels.gemm(x, first, count), *(start() for start in starts)]
        if [part.shape[1] for part in parts] == self._widths:
            return parts
        whole = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        return list(whole.split(self._widths, dim=1))

    def cache_view(self, memory: CacheMemory, placed: LayerCache) -> int:
        return placed.state_index

    def cpu_batch(self, batch: Batch, step: Step, memory: CacheMemory, accepted: Ints) -> Batch:
        rows, positions = batch.rows.numpy(), batch.positions.numpy()
        order = np.lexsort((positions, rows))  # a row's replay lies before its prompt in a step
        owners, firsts, counts = np.unique(rows[order], return_index=True, return_counts=True)
        spans, offsets = unroll(step.lengths)
        is_no_draft = (step.kinds[spans] != SpanKind.DECODE) | (offsets == 0)
        settled = np.add.reduceat(is_no_draft[order], firsts, dtype=np.int32)
        runs = np.stack([firsts, counts, settled, accepted[owners], positions[order[firsts]]], 1)

        saves = np.full(len(rows), -1)
        for number, snapshot in enumerate(step.snapshots, len(owners)):
            saves[(rows == snapshot.row) & (positions == snapshot.tokens - 1)] = number
        own_tables = memory.arena.state_tables.numpy()[owners]
        tables = np.vstack([own_tables, *(snapshot.pages for snapshot in step.snapshots)])
        arrays = (torch.from_numpy(each.astype(np.int32)) for each in (tables, runs, order, saves))
        return dataclasses.replace(batch, state=StateWork(memory.chunks, memory.drafts, *arrays))

    def work_lists(self, bucket: Bucket, memory: CacheMemory) -> "_DeltaLists":
        return _DeltaLists(bucket, memory)


class _DeltaLists:
    """Generated tokens go one by one, in a run for each span. Prompts go in chunks of 64."""

    def __init__(self, bucket: Bucket, memory: CacheMemory) -> None:
        self._memory = memory
        self._layers = sum(bool(layer.state_bytes) for layer in memory.layout.layers)
        self.sizes = {"runs": (bucket.spans, work.RUN_WORDS)}
        if bucket.has_prompts:
            self.sizes["chunks"] = work.max_chunks(bucket.tokens, bucket.spans), work.CHUNK_WORDS
            self.sizes["prompts"] = bucket.spans, work.PROMPT_WORDS

    def build(self, spans: StepSpans) -> dict[str, Ints]:
        firsts, rows, _, lengths = spans.generated
        lists = {
            "runs": work.run_items(firsts, rows, lengths, np.where(spans.decoding, 1, lengths))
        }
        if "chunks" in self.sizes:
            lists["chunks"], lists["prompts"] = work.chunk_items(*spans.prompts, spans.snapshots)
        return lists

    def attach(self, batch: Batch, views: ListViews) -> Batch:
        memory, lists = self._memory, (*views("runs"), *views("chunks"), *views("prompts"))
        state = StateLists(
            memory.chunks, memory.drafts, memory.arena.state_tables, *lists, self._layers
        )
        return dataclasses.replace(batch, state=state)
