"""Launches moe_single_token.cu, for the layers and cards that it suits."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from redline.kernels.batch import Batch, BlockOutput
from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Card, Runtime, Struct
from redline.kernels.layer_weights import MoeWeights
from redline.kernels.ops.gemm.l2_prefetch import PrefetchOrder
from redline.kernels.ops.gemm.packing import PIECE_BYTES, Tiled
from redline.kernels.ops.gemm.tiles import HOPPER_PACE, PrefetchPart, cycles_per_kib
from redline.kernels.ops.routing.gpu import Rule
from redline.spec.weight_formats import FORMATS

_STEPS = 256, 320, 128  # columns per stage: the first that divides every width
_FP8_STEP, _MAX_STEPS = 256, 32  # each of a warp's 32 lanes holds the FP8 scales of one step
_MAX_WARPS, _MAX_EXPERTS = 20, 512
_DOWN_WARPS = 13  # with more tiles of the second GEMM in a block, each warp takes several
_BARRIER_BYTES, _CANDIDATE_BYTES = 8, 8
_STATE_BYTES = 96  # BlockState without its arrays
_EXCHANGE_WORDS = 2**15
_STAGES, _SHARED_STAGES = 4, 4  # more routed stages are slower
_SHARED_RING_BYTES = 2**16  # so that most of a shared expert arrives before the token does
_PREFETCH_MIB = 16


class _Fit(NamedTuple):
    """How a layer fits an SM: warps for the routed experts, and the shared memory that it takes."""

    warps: int
    downs: int  # a warp's tiles of the second GEMM
    step: int
    span: int  # steps of the first GEMM in a stage
    stages: int
    shared_stages: int
    routed_bytes: int
    shared_bytes: int


class SingleTokenMoe:
    """Launches the kernel where it applies, and otherwise returns None.

    It owns the buffer through which blocks exchange results, and each block's count of launches.
    Blocks wait for each other, so the kernel is disabled unless this process has all SMs.
    """

    def __init__(self, runtime: Runtime, prefetch_order: PrefetchOrder) -> None:
        self._runtime, self._prefetch_order = runtime, prefetch_order
        self._exchange = torch.zeros(_EXCHANGE_WORDS, dtype=torch.int64, device=runtime.device)
        self._launches = self._exchange.new_zeros(runtime.card.sm_count, dtype=torch.int32)
        self.enabled = runtime.has_all_sms

    def __call__(
        self, x: Tensor, layer: MoeWeights, slices: int, count: Tensor, batch: Batch | None
    ) -> BlockOutput | None:
        card, (up, down), hidden = self._runtime.card, layer.routed, x.shape[1]
        if not self.enabled or len(x) != 1 or (fit := _fit(layer, slices, card)) is None:
            return None
        values = x.new_empty(layer.k, hidden)
        branch = BlockOutput(values, x.new_empty(1, layer.k, dtype=torch.float32))
        shared_up, shared_down = layer.shared or layer.routed
        if layer.shared:
            logit = None if layer.scored else x.new_empty(1, 1, dtype=torch.float32)
            branch = branch._replace(shared=torch.empty_like(x), shared_logits=logit)
        formats = list(PIECE_BYTES)
        rule = Rule.of(layer.scored) if layer.scored else Rule(layer.renormalize)
        if rule.table is not None:
            assert batch is not None
            rule = rule._replace(tokens_at=(batch.tables.history, batch.slots))
        build = kernel(
            "ops/moe_single_token/moe_single_token.cu",
            (fit.warps + 3) * 32,
            BLOCKS=card.sm_count,
            WARPS=fit.warps,
            DOWNS=fit.downs,
            HIDDEN=hidden,
            EXPERTS=up.experts,
            TOP_K=layer.k,
            SCORING=rule.scoring,
            HASHED=rule.table is not None,
            LIMITED=up.limit is not None,
            SLICES=slices,
            WIDTH=down.k,
            FORMAT=formats.index(up.format),
            SHARED_WIDTH=shared_down.k if layer.shared else 0,
            SHARED_FORMAT=formats.index(shared_up.format),
            STEP=fit.step,
            SPAN=fit.span,
        )
        self._prefetch_order.record_next(shared_up if layer.shared else layer.router)
        prefetch = self._prefetch_order.record_launch(down)
        self._runtime.launch(
            build,
            card.sm_count,
            *(x, count, layer.router.pieces, _pair(up, down), _pair(shared_up, shared_down)),
            *(self._exchange, self._launches, *branch[:4], rule.to_struct()),
            *(fit.stages, fit.shared_stages, fit.routed_bytes),
            prefetch.to_struct(_PREFETCH_MIB, PrefetchPart.ENDS),
            cycles_per_kib(HOPPER_PACE, card.sm_count),
            # With half an SM's memory or less, two blocks could land on one SM.
            shared=max(fit.shared_bytes, card.shared_bytes // 2 + 1024),
        )
        return branch


def _pair(up: Tiled, down: Tiled) -> Struct:
    return up.pieces, up.scales, down.pieces, down.scales, float(up.limit or math.inf)


def _fit(layer: MoeWeights, slices: int, card: Card) -> _Fit | None:
    router, (up, down), expert_blocks = layer.router, layer.routed, card.sm_count // layer.k
    pairs = [layer.routed, *([layer.shared] if layer.shared else [])]
    lengths = [router.k // slices, *(each.k for pair in pairs for each in pair)]
    logits, inner = slices * router.tiles * 16, sum(second.k for _, second in pairs)
    forms = [FORMATS[first.format] for first, _ in pairs]
    groups = [form.block_columns for form in forms if form.is_integer]
    step = next(
        (s for s in _STEPS if not any(k % s for k in lengths) and not any(s % g for g in groups)), 0
    )
    if (
        not (expert_blocks and step)
        or router.format != "bf16"
        or up.experts > _MAX_EXPERTS
        or max(lengths) > _MAX_STEPS * _FP8_STEP
        or (step != _FP8_STEP and any(first.format == "fp8" for first, _ in pairs))
        or any(first.format != second.format for first, second in pairs)
        or len({first.limit is None for first, _ in pairs}) > 1
        or logits + layer.k * inner // 2 > _EXCHANGE_WORDS
    ):
        return None
    firsts, seconds = (-(-each.tiles // expert_blocks) for each in (up, down))
    strip = lengths[0] // 32 * PIECE_BYTES["bf16"]
    shared_stage = step // 32 * PIECE_BYTES[pairs[-1][0].format] + 2 * _BARRIER_BYTES
    state = 2 * (router.k + inner) + _CANDIDATE_BYTES * router.tiles * 16 + _STATE_BYTES
    more = max(1, _STEPS[0] // step)  # smaller stages must be more, to keep as many bytes in flight
    fewest = -(-seconds // max(firsts, _DOWN_WARPS))
    deepest = max(more * _SHARED_STAGES, _SHARED_RING_BYTES // shared_stage)
    depths = (deepest, more * _SHARED_STAGES, _SHARED_STAGES, 2) if layer.shared else (0,)
    rings = more * _STAGES, more * (_STAGES - 1)
    for downs, stages, shared_stages in itertools.product((fewest, 2 * fewest), rings, depths):
        warps = max(firsts, -(-seconds // downs))
        span = max(n for n in range(1, warps // firsts + 1) if up.k // step % n == 0)
        routed = max(stages * warps * step // 32 * PIECE_BYTES[up.format], strip)
        total = state + shared_stages * shared_stage + routed + 2 * stages * _BARRIER_BYTES
        if warps <= _MAX_WARPS and total <= card.shared_bytes:
            return _Fit(warps, downs, step, span, stages, shared_stages, routed, total)
    return None
