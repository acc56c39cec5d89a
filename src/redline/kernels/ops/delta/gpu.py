"""Launches the delta-net kernels: two or three for prompt tokens, and one for generated tokens."""

import torch
from torch import Tensor

from redline.kernels.batch import StateLists
from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Runtime, Struct
from redline.kernels.layer_weights import DeltaWeights
from redline.kernels.ops.gemm.l2_prefetch import Prefetch, PrefetchOrder
from redline.kernels.ops.gemm.tiles import PrefetchPart
from redline.spec.attention.gated_delta_net import DeltaShape
from redline.spec.step import PAGE_TOKENS

# These sizes mirror the kernels. A model with other sizes is refused before it loads.
_DIM = 128
_ROW_BYTES, _HEAD_SLABS, _END_SLABS, _BARRIER_BYTES = 128, 4, 2, 16
_SLAB_BYTES = PAGE_TOKENS * _ROW_BYTES
_STAGE_BYTES = _HEAD_SLABS * _SLAB_BYTES + 1024 + _BARRIER_BYTES
_OUTPUT_BYTES = 2 * _SLAB_BYTES + _BARRIER_BYTES
_PREPARE_BYTES = 90 * 1024  # at least `struct Staged`; two blocks share one of Hopper's SMs
_MAX_STAGES = 5
_PREFETCH_MIB = 12


class DeltaRule:
    """Launches the gated delta net. It owns the zeros that pad a prompt's last chunk."""

    def __init__(self, runtime: Runtime, prefetch_order: PrefetchOrder) -> None:
        self._runtime, self._prefetch_order = runtime, prefetch_order
        self._zeros = torch.zeros(_SLAB_BYTES, dtype=torch.uint8, device=runtime.device)

    def __call__(
        self,
        inputs: Tensor,
        gates: Tensor,
        weights: DeltaWeights,
        layer: int,
        state: StateLists,
        wide_gates: Tensor | None = None,
    ) -> Tensor:
        runtime, shape = self._runtime, weights.shape
        heads = {"KEY_HEADS": shape.key_heads, "VALUE_HEADS": shape.value_heads}
        defines = {**heads, "CHUNK_FLOATS": state.arena.shape[2], "SIGMOID": weights.sigmoid_gate}
        defines["CHANNEL_DECAY"] = shape.channel_decay
        wide = wide_gates, float(weights.max_decay)
        assert wide_gates is None or wide_gates.is_contiguous()
        out = inputs.new_empty(len(inputs), shape.values)
        pitch, states = inputs.stride(0) // 4, _state_arguments(shape, layer, state)
        tensors = inputs, gates, weights.conv, weights.log_rates, weights.rate_biases
        front = *tensors, pitch, gates.stride(0)
        back = weights.gain, out, float(weights.eps)
        card, sm_count = runtime.card, runtime.card.sm_count

        if state.chunks is not None and state.prompts is not None:
            slabs = _HEAD_SLABS * (shape.key_heads + shape.value_heads)
            slabs += _END_SLABS * shape.value_heads * shape.channel_decay
            records = (
                self._zeros.new_empty(slabs, len(inputs), _ROW_BYTES),
                state.arena.new_empty(len(state.chunks), shape.value_heads, _DIM),
                len(inputs),
            )
            runtime.launch(
                kernel("ops/delta/prepare.cu", 256, **defines),
                min(len(state.chunks), max(1, 2 * sm_count // shape.key_heads)) * shape.key_heads,
                *(*front, states, state.chunks, state.chunk_count, records, wide),
                shared=_PREPARE_BYTES,
            )
            threads, outputs = (512, 2) if card.has_wgmma else (384, 1)
            stages = min(_MAX_STAGES, (card.shared_bytes - outputs * _OUTPUT_BYTES) // _STAGE_BYTES)
            runtime.launch(
                kernel("ops/delta/scan.cu", threads, WGMMA=card.has_wgmma, **defines),
                min(len(state.prompts) * shape.value_heads, sm_count),
                *(inputs, pitch, states, state.chunks, state.prompts, state.prompt_count),
                *(records, self._zeros, *back, stages, outputs, wide),
                shared=stages * _STAGE_BYTES + outputs * _OUTPUT_BYTES,
            )
            if card.has_wgmma:
                runtime.launch(
                    kernel("ops/delta/gate_outputs.cu", 256, **defines),
                    min(len(state.chunks) * shape.value_heads, 4 * sm_count),
                    *(inputs, pitch, state.chunks, state.chunk_count, *back, wide),
                )
        at_once = min(len(state.runs), max(1, 2 * sm_count // shape.value_heads))  # requests
        prefetches_state = len(state.runs) > at_once
        runtime.launch(
            kernel("ops/delta/recur.cu", 256, PREFETCH=prefetches_state, **defines),
            at_once * shape.value_heads,
            *(*front, *states, state.runs, state.run_count, *back),
            *(shape.input_slots(state.drafts), state.chunks is not None),
            self._prefetch().to_struct(_PREFETCH_MIB, PrefetchPart.LAST_STRIPS),
            wide,
            shared=prefetches_state * 4 * _DIM * _DIM,
        )
        return out

    def _prefetch(self) -> Prefetch:
        """The next GEMM's weights, unless they are small enough to wait in shared memory.

        recur.cu prefetches them in a step of one request, which would otherwise leave memory idle.
        """
        prefetch, card = self._prefetch_order.upcoming(), self._runtime.card
        weights = prefetch.weights()
        is_large = weights and weights.nbytes > card.sm_count * card.shared_bytes
        return prefetch if is_large else Prefetch()


def _state_arguments(shape: DeltaShape, layer: int, state: StateLists) -> Struct:
    """The fields of `struct States`. The bf16 tails fit in the space of the CPU's fp32 ones."""
    (page_chunks, pages, _), slots = state.arena.shape, shape.input_slots(state.drafts)
    input_floats = (3 + shape.channel_decay) * _DIM // 2
    matrices, tail = shape.values * _DIM, (3 + slots) * input_floats + slots // 2 * 4
    first_tail = state.layers * matrices + layer * shape.value_heads * tail
    sizes = pages, page_chunks, state.tables.shape[1], layer * matrices, first_tail, tail
    return state.arena, state.tables, *sizes
