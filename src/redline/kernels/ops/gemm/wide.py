"""Launches wide_gemm.cu, which takes the large dense bf16 GEMMs on Hopper. It needs no tuning."""

from torch import Tensor

from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Card, Runtime, TensorMap
from redline.kernels.ops.gemm.packing import PIECE_BYTES, Tiled
from redline.kernels.ops.gemm.tiles import GemmShape

_THREADS, _WIDTHS = 384, range(64, 257, 32)
_BARRIER_BYTES = 320  # the ring's barriers, and `Schedule`
# A smaller GEMM leaves SMs idle even at the narrowest width, and gemm.cu has smaller tiles.
_LEAST_TOKENS, _LEAST_OUTPUTS_PER_SM = 256, 128 * 60


def is_wide(gemm: GemmShape, card: Card) -> bool:
    return (
        card.has_wgmma
        and gemm.format == "bf16"
        and not gemm.experts
        and gemm.tokens >= _LEAST_TOKENS
        and gemm.tokens * gemm.rows >= _LEAST_OUTPUTS_PER_SM * card.sm_count
    )


def launch_wide(
    runtime: Runtime,
    gemm: GemmShape,
    x: Tensor,
    weights: Tiled,
    count: Tensor,
    y: Tensor,
    counter: Tensor,
    overlapped: bool,
) -> None:
    card, k_splits = runtime.card, weights.k // gemm.k
    slices, strips = k_splits * weights.experts, weights.pieces.flatten(0, 1).flatten(1)
    maps = (TensorMap.of(strips, width // 32, PIECE_BYTES["bf16"]) for width in _WIDTHS)
    ring_bytes = (card.shared_bytes - _BARRIER_BYTES) // 1024 * 1024
    runtime.launch(
        kernel("ops/gemm/wide_gemm.cu", _THREADS, **gemm.output.defines),
        card.sm_count // 2 * 2,
        (TensorMap.of(x, 64, 128, swizzled=True), *maps),
        *(y, count, counter, weights.tiles, gemm.k, slices, k_splits, x.shape[1] // slices),
        *(float(weights.limit or 0), overlapped, ring_bytes),
        shared=ring_bytes + _BARRIER_BYTES,
    )
