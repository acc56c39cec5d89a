from torch import Tensor

from redline.kernels.attention.gpu import cache_defines
from redline.kernels.batch import Batch, KvPages
from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Runtime

_THREADS = 128


def rope_and_store(
    runtime: Runtime,
    qkv: Tensor,
    norms: tuple[Tensor, Tensor] | None,
    eps: float,
    rotations: Tensor,
    cache: KvPages,
    batch: Batch,
) -> Tensor:
    _, kv_heads, _, head_dim = cache.keys.shape
    heads = qkv.shape[1] // head_dim - 2 * kv_heads
    queries = qkv.new_empty(len(qkv), heads * head_dim)
    runtime.launch(
        kernel("rope/rope.cu", _THREADS, NORM=norms is not None, **cache_defines(heads, cache)),
        -(-qkv.numel() // (16 * _THREADS)),
        qkv,
        *(norms or (None, None)),
        rotations,
        batch.count,
        batch.positions,
        batch.slots,
        queries,
        cache.keys,
        cache.values,
        float(eps),
        1 / cache.key_scale,
        1 / cache.value_scale,
    )
    return queries
