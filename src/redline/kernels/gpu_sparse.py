"""`SparseKernels` on a GPU."""

import dataclasses
from functools import partial

from torch import Tensor

from redline.kernels.batch import Batch
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.gpu import GpuKernels
from redline.kernels.ops.compressor.gpu import compress
from redline.kernels.ops.gemm.packing import Tiled
from redline.kernels.ops.hyper_connections.gpu import mix_streams
from redline.kernels.ops.indexer.gpu import pick
from redline.kernels.ops.mla import gpu as latent
from redline.kernels.ops.routing.gpu import Groups
from redline.kernels.sparse import Router


class GpuSparseKernels(GpuKernels):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        attention = latent.SparseAttention(runtime)
        self.latent_attend, self.window_attend = attention.latent, attention.window
        self.locate = partial(latent.locate, runtime)
        self.store_latents = partial(latent.store_latents, runtime)
        self.keep = partial(latent.keep, runtime)
        self.compress = partial(compress, runtime)
        self.pick = partial(pick, runtime)
        self.mix_streams = partial(mix_streams, runtime)
        self.grouped_matmul = self.products.grouped

    def limit_gate(self, weights: Tiled, limit: float) -> Tiled:
        return dataclasses.replace(weights, limit=limit)

    def stop_sending_ahead(self) -> None:
        self.products.followers.learns = False

    def route_scored(
        self,
        logits: Tensor,
        router: Router,
        batch: Batch,
        baseline: int = 0,
        held: range | None = None,
    ) -> Groups:
        return self.router.route_scored(logits, router, batch, baseline, held)

    def spread(self, x: Tensor, streams: int, base: Tensor | None, count: Tensor) -> Tensor:
        if base is None:
            return x.repeat(1, streams)
        return base.view(len(x), streams, -1).add_(x[:, None]).flatten(1)

    def norm_streams(
        self, streams: Tensor, gain: Tensor, eps: float, count: Tensor
    ) -> tuple[Tensor, Tensor]:
        count = count * (streams.shape[1] // len(gain))
        count.clone()  # our kernels read a count early; a plain launch waits until it is written
        return self.add_norm(streams.view(-1, len(gain)), None, 1.0, gain, eps, count), count
