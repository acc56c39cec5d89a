"""The `Kernels` of a GPU."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from redline.kernels.batch import BlockOutput, ExpertLayer
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.formats import Matrix
from redline.kernels.ops.attention.gpu import PagedAttention
from redline.kernels.ops.delta.gpu import DeltaRule
from redline.kernels.ops.embedding import gpu as embedding
from redline.kernels.ops.gemm.gpu import Products
from redline.kernels.ops.gemm.packing import Tiled, pack
from redline.kernels.ops.gemm.table import load_tiles
from redline.kernels.ops.moe_single_token.gpu import Solo
from redline.kernels.ops.norm.gpu import add_norm, sum_branch
from redline.kernels.ops.routing.gpu import Groups, Router
from redline.kernels.ops.sampling.gpu import sample

# A sum is one chain of dependent instructions, which takes 19 ns for every 16 columns. A router has
# so few weights that the chain is all its time, so from this length it is cut into fixed slices.
_LONG_ROUTER, _ROUTER_SLICES = 3072, 4
# So is a block's last product, whose weights have largely arrived while the mixer ran. Each slice
# costs a prompt one more row to write and read, so it gets only as many as its bytes call for.
_LONG_BRANCH, _BRANCH_SLICES = 8192, {"bf16": 2, "fp8": 4}


class GpuKernels:
    pads = True

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.device = runtime.device
        self.products = Products(runtime, load_tiles(runtime.card))
        self.router = Router(runtime)
        self.solo = Solo(runtime, self.products.followers)

        self.embed = partial(embedding.embed, runtime)
        self.gather = partial(embedding.gather, runtime)
        self.add_norm = partial(add_norm, runtime)
        self.sum_branch = partial(sum_branch, runtime)
        self.matmul_aside = self.products.aside
        self.experts = self.products.experts
        self.shared_experts = self.products.shared_experts
        self.self_attend = PagedAttention(runtime)
        self.store_keys = self.self_attend.store
        self.delta_net = DeltaRule(runtime, self.products.followers)
        self.sample = partial(sample, runtime)

    def pack(self, parts: Sequence[Matrix], *, gated: bool = False) -> Tiled:
        return pack(parts, gated, self.device)

    def matmul(self, x: Tensor, weights: Tiled, count: Tensor, *, fp32: bool = False) -> Tensor:
        return self.products.dense(x, weights, count, fp32)

    def matmul_branch(self, x: Tensor, weights: Tiled, count: Tensor) -> BlockOutput:
        long = weights.k >= _LONG_BRANCH and weights.k % 256 == 0
        slices = _BRANCH_SLICES.get(weights.format, 1) if long else 1
        return BlockOutput(self.products.dense(x, weights, count, False, slices), slices=slices)

    def score(self, x: Tensor, weights: Tiled, count: Tensor) -> Tensor:
        slices = _router_slices(weights)
        logits = self.products.dense(x, weights, count, True, slices)
        return logits.unflatten(0, (-1, slices)).transpose(1, 2)

    def route(
        self,
        logits: Tensor,
        k: int,
        renormalize: bool,
        count: Tensor,
        baseline: int = 0,
        held: range | None = None,
    ) -> Groups:
        return self.router.route(logits, k, renormalize, count, baseline, held=held)

    def expert_layer(self, x: Tensor, layer: ExpertLayer, count: Tensor) -> BlockOutput | None:
        return self.solo(x, layer, _router_slices(layer.router), count)


def _router_slices(weights: Tiled) -> int:
    return _ROUTER_SLICES if weights.k >= _LONG_ROUTER and weights.k % 256 == 0 else 1
