from torch import Tensor

from redline.checkpoint.wanted import TensorSpec
from redline.kernels.batch import Batch, Branch, KvPages, Rope
from redline.kernels.interface import Kernels
from redline.layers.linear import Linear
from redline.layers.loader import Loader
from redline.spec.shape import ModelShape


class Attention:
    """Grouped-query attention with rope. `head_norms` RMS-norms each query and key head first."""

    def __init__(
        self, loader: Loader, name: str, shape: ModelShape, *, head_norms: bool = False
    ) -> None:
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        rows = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        self._qkv = Linear(loader, rows, shape.hidden, "attention")
        self._out = Linear(loader, {f"{name}.o_proj": shape.hidden}, queries, "attention")

        def norm(kind: str) -> Tensor:
            return loader.tensor(TensorSpec(f"{name}.{kind}.weight", (shape.head_dim,), "norm"))

        self._norms = (norm("q_norm"), norm("k_norm")) if head_norms else None
        self._eps = shape.norm_eps
        self._scale = shape.attention_scale
        self.cache_scales = loader.cache_scales(name)

    def __call__(
        self, kernels: Kernels, x: Tensor, rotations: Tensor, cache: KvPages, batch: Batch
    ) -> Branch:
        qkv = self._qkv(kernels, x, batch.count)
        rope = Rope(rotations, self._norms, self._eps)
        mixed = kernels.self_attend(qkv, rope, cache, self._scale, batch)
        return Branch(self._out(kernels, mixed, batch.count))
