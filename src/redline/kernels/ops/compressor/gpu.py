"""Launches compress.cu."""

from torch import Tensor

from redline.kernels.batch import Arena, Batch
from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.gpu_rows import format_defines, pool_of, ring_of, rotations_of, tokens_of
from redline.kernels.layer_weights import Compression
from redline.spec.layers.cache import Pool, Ring


def compress(
    runtime: Runtime,
    x: Tensor,
    weights: Compression,
    rotations: Tensor,
    arena: Arena,
    tail: Ring,
    pool: Pool,
    slot_tokens: Tensor,
    batch: Batch,
) -> None:
    overlaps = weights.offsets.shape[1] > pool.format.width
    defines = {"RATIO": pool.ratio, "OVERLAP": overlaps, "LAYER_NORM": weights.bias is not None}
    defines |= format_defines("ROW", pool.format)
    runtime.launch(
        kernel("ops/compressor/compress.cu", pool.format.width, **defines),
        len(x),
        *(weights.offsets, weights.gain, rotations_of(rotations), tokens_of(batch, slot_tokens)),
        *(ring_of(arena, tail, x), pool_of(arena, pool), float(weights.eps), weights.bias),
    )
