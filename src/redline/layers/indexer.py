from torch import Tensor

from redline.kernels.batch import Batch
from redline.kernels.sparse import SparseCache, SparseKernels
from redline.layers.linear import Linear
from redline.layers.loader import Loader
from redline.spec.shape import ModelShape


class Indexer:
    """Picks among the index keys that its attention layer has cached.

    The published scores also have a constant factor, which changes no pick.
    """

    def __init__(self, loader: Loader, name: str, query_rank: int, shape: ModelShape) -> None:
        indexer = shape.indexer
        assert indexer is not None
        rows = {f"{name}.wq_b": indexer.heads * indexer.dim}
        self._queries = Linear(loader, rows, query_rank, "attention")
        self._weights = Linear(
            loader, {f"{name}.weights_proj": indexer.heads}, shape.hidden, "plain"
        )
        self._most = indexer.picks

    def __call__(
        self,
        kernels: SparseKernels,
        x: Tensor,
        latent: Tensor,
        rotations: Tensor,
        cache: SparseCache,
        batch: Batch,
    ) -> Tensor:
        queries = self._queries(kernels, latent, batch.count)
        weights = self._weights(kernels, x, batch.count, fp32=True)
        return kernels.pick(queries, weights, self._most, rotations, cache, batch)
