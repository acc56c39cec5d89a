"""`SparseKernels` on the CPU."""

import dataclasses
from functools import partial

import torch
from torch import Tensor

from redline.kernels.batch import Batch, BlockOutput
from redline.kernels.cpu import CpuKernels
from redline.kernels.jit import rows as cpu_rows
from redline.kernels.ops.compressor import cpu as compressor
from redline.kernels.ops.gemm import cpu as matmul
from redline.kernels.ops.gemm.cpu_pack import Panels
from redline.kernels.ops.hyper_connections import cpu as hyper
from redline.kernels.ops.indexer import cpu as indexer
from redline.kernels.ops.mla import cpu as latent
from redline.kernels.ops.mla import cpu_store
from redline.kernels.ops.routing import cpu_scored
from redline.kernels.ops.routing.cpu import Routing
from redline.kernels.sparse import Router, StreamWeights


class CpuSparseKernels(CpuKernels):
    """`windows` also compiles what only DeepSeek-V4 runs."""

    def __init__(self, threads: int | None = None, *, windows: bool = True) -> None:
        super().__init__(threads)
        for kernel in (
            cpu_store.store_kernel,
            indexer.index_kernel,
            latent.attention_kernel,
            cpu_scored.score_kernel,
            *((cpu_rows.keep_kernel, compressor.compress_kernel, hyper.mix_kernel) * windows),
        ):
            kernel.compile()
        self.locate = cpu_rows.locate
        self.store_latents = partial(cpu_store.store_latents, self._team)
        self.compress = partial(compressor.compress, self._team)
        self.keep = partial(cpu_rows.keep, self._team)
        self.pick = partial(indexer.pick, self._team)
        self.latent_attend = partial(latent.latent_attend, self._team)
        self.window_attend = partial(latent.window_attend, self._team)

    def limit_gate(self, weights: Panels, limit: float) -> Panels:
        return dataclasses.replace(weights, limit=limit)

    def stop_sending_ahead(self) -> None:
        """A CPU sends nothing ahead."""

    def grouped_matmul(self, x: Tensor, weights: Panels, count: Tensor) -> Tensor:
        return matmul.grouped(self._team, x, weights)

    def route_scored(
        self,
        logits: Tensor,
        router: Router,
        batch: Batch,
        baseline: int = 0,
        held: range | None = None,
    ) -> Routing:
        return cpu_scored.route_scored(self._team, logits, router, batch, baseline).among(held)

    def spread(self, x: Tensor, streams: int, base: Tensor | None, count: Tensor) -> Tensor:
        return hyper.spread(x, streams, base)

    def mix_streams(
        self,
        streams: Tensor,
        written: tuple[BlockOutput, Tensor] | None,
        weights: StreamWeights | None,
        count: Tensor,
    ) -> tuple[Tensor, Tensor]:
        if written and written[0].ranks > 1:
            written = BlockOutput(self.sum_branch(written[0], count)), written[1]
        return hyper.mix_streams(self._team, streams, written, weights)

    def norm_streams(
        self, streams: Tensor, gain: Tensor, eps: float, count: Tensor
    ) -> tuple[Tensor, Tensor]:
        rows = streams.view(-1, len(gain))
        count = torch.tensor([len(rows)], dtype=torch.int32)
        return self.add_norm(rows, None, 1.0, gain, eps, count), count
