"""Describes a compressor to compress.cuh, and launches compress.cu."""

from torch import Tensor

from redline.kernels.batch import Arena
from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Runtime, Struct
from redline.kernels.gpu_rows import NO_RING, format_defines, pool_of, ring_of, rotations_of
from redline.kernels.layer_weights import Compression
from redline.spec.layers.cache import Pool, Ring

NO_COMPRESSOR: Struct = None, None, None, NO_RING, (None, 0, 0, 1, 0), 0.0
NO_DEFINES = {"RATIO": 1, "OVERLAP": 0, "LAYER_NORM": 0}


class Compressor:
    """One compressor with a step's inputs `x`. `struct` and `defines` are for compress.cuh."""

    def __init__(
        self, x: Tensor, weights: Compression, arena: Arena, tail: Ring, pool: Pool
    ) -> None:
        self.x, self.tail, self.pool = x, tail, pool
        where = ring_of(arena, tail, x), pool_of(arena, pool)
        self.struct = weights.offsets, weights.gain, weights.bias, *where, float(weights.eps)
        self.defines = {
            "RATIO": pool.ratio,
            "OVERLAP": weights.offsets.shape[1] > pool.format.width,
            "LAYER_NORM": weights.bias is not None,
        }

    def launch(self, runtime: Runtime, rotations: Tensor, tokens: Struct) -> None:
        defines = self.defines | format_defines("ROW", self.pool.format)
        build = kernel("ops/compressor/compress.cu", self.pool.format.width, **defines)
        tokens_in_all = len(self.x)
        blocks = max(min(tokens_in_all, 4 * runtime.card.sm_count), -(-tokens_in_all // 32)) | 1
        runtime.launch(build, blocks, self.struct, rotations_of(rotations), tokens)
