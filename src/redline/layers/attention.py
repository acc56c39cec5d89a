from torch import Tensor

from redline.kernels.batch import Batch, Branch, KvPages, Rope
from redline.kernels.interface import Kernels
from redline.layers.linear import Linear
from redline.layers.loader import Loader
from redline.layers.norm import load_gain
from redline.spec.shape import ModelShape


class Attention:
    """Grouped-query attention with rope. `head_norms` RMS-norms each query and key head first."""

    def __init__(
        self, loader: Loader, name: str, shape: ModelShape, *, head_norms: bool = False
    ) -> None:
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        self._gated = shape.gated_attention  # each query head is followed by its gate
        widths = {"q": (1 + self._gated) * queries, "k": keys, "v": keys}
        rows = {f"{name}.{kind}_proj": width for kind, width in widths.items()}
        self._qkv = Linear(loader, rows, shape.hidden, "attention")
        self._out = Linear(loader, {f"{name}.o_proj": shape.hidden}, queries, "attention")

        def norm(kind: str) -> Tensor:
            return load_gain(loader, f"{name}.{kind}", shape.head_dim, shape)

        self._norms = (norm("q_norm"), norm("k_norm")) if head_norms else None
        self._eps = shape.norm_eps
        self._scale = shape.attention_scale
        self.cache_scales = loader.cache_scales(name)

    def __call__(
        self, kernels: Kernels, x: Tensor, rotations: Tensor, cache: KvPages, batch: Batch
    ) -> Branch:
        qkv = self._qkv(kernels, x, batch.count)
        mixed = kernels.self_attend(qkv, self._rope(rotations), cache, self._scale, batch)
        return Branch(self._out(kernels, mixed, batch.count))

    def store(
        self, kernels: Kernels, x: Tensor, rotations: Tensor, cache: KvPages, batch: Batch
    ) -> None:
        """Caches the tokens without attending."""
        kernels.store_keys(self._qkv(kernels, x, batch.count), self._rope(rotations), cache, batch)

    def _rope(self, rotations: Tensor) -> Rope:
        return Rope(rotations, self._norms, self._eps, self._gated)
