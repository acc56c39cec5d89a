from torch import Tensor

from redline.kernels.batch import Batch, SparseCache
from redline.kernels.interface import Kernels
from redline.layers.linear import Linear
from redline.layers.loader import Loader
from redline.spec.shape import ModelShape


class Indexer:
    """Picks among the index keys that its attention layer has cached.

    The published scores also have a constant factor, which changes no pick.
    """

    def __init__(self, loader: Loader, name: str, query_rank: int, shape: ModelShape) -> None:
        loader.require("indexer")
        indexer = shape.indexer
        assert indexer is not None
        rows = {f"{name}.wq_b": indexer.heads * indexer.dim}
        self._queries = Linear(loader, rows, query_rank, "attention")
        # Its attention layer multiplies these, along with what else reads the same input.
        self.weight_rows = {f"{name}.weights_proj": indexer.heads}
        self._most = indexer.picks

    def __call__(
        self,
        kernels: Kernels,
        latent: Tensor,
        weights: Tensor,
        rotations: Tensor,
        cache: SparseCache,
        batch: Batch,
    ) -> Tensor:
        queries = self._queries(kernels, latent, batch.count)
        return kernels.index_topk(queries, weights, self._most, rotations, cache, batch)
