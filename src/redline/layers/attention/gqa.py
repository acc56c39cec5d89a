from torch import Tensor

from redline.kernels.batch import Batch, BlockOutput, KvPages
from redline.kernels.interface import Kernels
from redline.kernels.layer_weights import Rope
from redline.layers.linear import Linear, output_projection
from redline.layers.loader import Loader
from redline.layers.norm import load_gain
from redline.spec.shape import ModelShape


class Attention:
    """Grouped-query attention with rope. `head_norms` RMS-norms each query and key head first."""

    def __init__(
        self, loader: Loader, name: str, shape: ModelShape, *, head_norms: bool = False
    ) -> None:
        self._gated = shape.gated_attention  # each query head is followed by its gate
        loader.require("gqa")
        if self._gated:
            loader.require("sigmoid_gate")
        part, dim = loader.ranks.place.attention, shape.head_dim
        keys = shape.kv_heads, dim
        heads = {"q": (shape.heads, (1 + self._gated) * dim), "k": keys, "v": keys}
        rows = {f"{name}.{kind}_proj": count * width for kind, (count, width) in heads.items()}
        own = (part.of(*each) for each in heads.values())
        self._qkv = Linear(loader, rows, shape.hidden, "attention", *own)
        self._out = output_projection(loader, f"{name}.o_proj", shape.hidden, shape.heads, dim)

        def norm(kind: str) -> Tensor:
            return load_gain(loader, f"{name}.{kind}", shape.head_dim, shape)

        self._norms = (norm("q_norm"), norm("k_norm")) if head_norms else None
        self._eps = shape.norm_eps
        self._scale = shape.attention_scale
        self.cache_scales = loader.cache_scales(name)

    def __call__(
        self, kernels: Kernels, x: Tensor, rotations: Tensor, cache: KvPages, batch: Batch
    ) -> BlockOutput:
        qkv = self._qkv(kernels, x, batch.count)
        mixed = kernels.gqa_attend(qkv, self._rope(rotations), cache, self._scale, batch)
        return self._out.branch(kernels, mixed, batch.count)

    def store(
        self, kernels: Kernels, x: Tensor, rotations: Tensor, cache: KvPages, batch: Batch
    ) -> None:
        """Caches the tokens without attending."""
        kernels.store_kv(self._qkv(kernels, x, batch.count), self._rope(rotations), cache, batch)

    def _rope(self, rotations: Tensor) -> Rope:
        return Rope(rotations, self._norms, self._eps, self._gated)
