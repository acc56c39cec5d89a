"""Seeded random inputs for checking and timing kernels."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from redline.kernels.batch import (
    AttentionWork,
    Batch,
    KvPages,
    StateLists,
    Tables,
)
from redline.kernels.formats import MXFP4_GROUP, NVFP4_GROUP, Matrix
from redline.kernels.layer_weights import DeltaWeights, Rope
from redline.kernels.ops.attention import work
from redline.kernels.ops.delta import work as delta_work
from redline.spec.attention.gated_delta_net import DeltaShape
from redline.spec.step import PAGE_TOKENS, unroll
from redline.spec.weight_formats import FORMATS, WeightFormat

Span = tuple[int, int, int]  # row, start, length
_DELTA_LAYERS = 2  # in a request's state
_CHUNK_FLOATS = 4096


def settle(count: Tensor) -> None:
    """Settles earlier writes, as a model's GEMM would. A plain launch waits for all before it."""
    count.clone()


class Inputs:
    """Makes tensors, weights and batches on one device. The same calls give the same values."""

    def __init__(self, device: torch.device, seed: int = 0) -> None:
        self.device = device
        self._generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device, generator=self._generator)

    def around_one(self, *shape: int) -> Tensor:
        return torch.rand(shape, device=self.device, generator=self._generator) + 0.5

    def below(self, limit: int, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.randint(
            limit, shape, dtype=dtype, device=self.device, generator=self._generator
        )

    def ints(self, values: ArrayLike) -> Tensor:
        return torch.from_numpy(np.array(values, np.int32)).to(self.device)

    def matrix(self, weight_format: WeightFormat, rows: int, k: int, experts: int = 1) -> Matrix:
        """Weights that give outputs of about unit size, with a different scale in every block."""
        size, spec = k**-0.5, FORMATS[weight_format]
        blocks = experts, *spec.scale_shape(rows, k)
        if spec.is_integer:
            codes = self.below(256, experts, rows, k // 2, dtype=torch.uint8)
            signs = 2 * self.below(2, *blocks) - 1
            scales = (self.around_one(*blocks) * signs * size / 7).bfloat16().float()
            zero_points = self.below(16, *blocks, dtype=torch.uint8)
            return Matrix(weight_format, codes, scales, zero_points=zero_points)
        if weight_format == "nvfp4":
            codes = self.below(256, experts, rows, k // 2, dtype=torch.uint8)
            scales = (self.around_one(experts, rows, k // NVFP4_GROUP) * 100).to(
                torch.float8_e4m3fn
            )
            return Matrix("nvfp4", codes, scales, self.around_one(experts) * size / 300)
        if weight_format == "mxfp4":
            codes = self.below(256, experts, rows, k // 2, dtype=torch.uint8)
            exponents = self.below(3, experts, rows, k // MXFP4_GROUP, dtype=torch.uint8)
            return Matrix("mxfp4", codes, exponents + round(124 + math.log2(size)))
        values = self.normal(experts, rows, k)
        if spec.is_quantized:
            scales = self.around_one(*blocks) * size / 64
            return Matrix(weight_format, values.mul_(64).to(torch.float8_e4m3fn), scales)
        return Matrix("bf16", values.mul_(size))

    def tables(self, rows: int, context: int) -> Tables:
        """Each row's pages are scattered through the pool."""
        per_row = -(-context // PAGE_TOKENS)
        pages = self.around_one(rows * per_row).argsort().int().view(rows, per_row)
        return Tables(pages, pages.new_zeros(rows * per_row, PAGE_TOKENS), pages.new_zeros(rows))

    def cache(self, tables: Tables, kv_heads: int, head_dim: int, dtype: torch.dtype) -> KvPages:
        shape = len(tables.history), kv_heads, PAGE_TOKENS, head_dim
        return KvPages(self.normal(*shape).to(dtype), self.normal(*shape).to(dtype), 0.75, 1.5)

    def rope(self, context: int, head_dim: int, normed: bool, gated: bool = False) -> Rope:
        """With gates, only a quarter of a head is rotated, as in Qwen3.5."""
        angles = self.around_one(context, head_dim // (8 if gated else 2)) * 7
        norms = (self.around_one(head_dim), self.around_one(head_dim)) if normed else None
        return Rope(torch.cat([angles.cos(), angles.sin()], 1), norms, 1e-6, gated)

    def delta_weights(self, shape: DeltaShape) -> DeltaWeights:
        """Weights with which some heads forget within a token, and others remember a thousand."""
        conv = self.normal(shape.channels, 1, shape.conv_width, dtype=torch.float32)
        log_rates = torch.linspace(-7, 2, shape.value_heads, device=self.device)
        biases, gain = self.around_one(shape.value_heads) - 1, self.around_one(shape.value_dim)
        return DeltaWeights(shape, conv, log_rates, biases, gain, 1e-6)

    def states(self, shape: DeltaShape, count: int, drafts: int) -> tuple[Tensor, Tensor]:
        """An arena of NaN with three chunks in a page, and tables scattered through it."""
        pages = -(-_DELTA_LAYERS * shape.state_floats(drafts) // (3 * _CHUNK_FLOATS))
        arena = torch.full((3, count * pages, _CHUNK_FLOATS), torch.nan, device=self.device)
        return arena, self.tables(count, pages * PAGE_TOKENS).pages

    def state_lists(
        self,
        states: tuple[Tensor, Tensor],
        drafts: int,
        generated: Sequence[Span],
        prompts: Sequence[Span],
        *,
        replayed: Sequence[int] | None = None,
        snapshots: Sequence[tuple[int, int, int]] = (),
    ) -> StateLists:
        """The lists for the spans of `batch`. With `replayed`, generated spans hold drafts."""
        rows, starts, lengths = np.array([*generated, *prompts], np.int32).T
        firsts, count = np.cumsum(lengths, dtype=np.int32) - lengths, len(generated)
        settled = lengths if replayed is None else np.ones_like(lengths)
        runs = delta_work.run_items(firsts, rows, lengths, settled)
        runs[:, 4] = replayed or 0
        spans = firsts[count:], rows[count:], starts[count:], lengths[count:]
        chunks, owners = delta_work.chunk_items(*spans, snapshots)
        return StateLists(
            *(states[0], drafts, states[1], self.ints(runs), self.ints([count])),
            *(self.ints(chunks) if prompts else None, self.ints([len(chunks)])),
            *(self.ints(owners) if prompts else None, self.ints([len(owners)])),
            _DELTA_LAYERS,
        )

    def batch(
        self,
        tables: Tables,
        generated: Sequence[Span],
        prompts: Sequence[Span],
        group: int = 1,
        width: int = 1,
        kv_heads: int = 1,
        together: int | None = None,
    ) -> Batch:
        """A batch of these spans. `ops/attention/work.py` explains the other arguments."""
        spans = np.array([*generated, *prompts], np.int32)
        owners, offsets = unroll(spans[:, 2])
        rows, positions = spans[owners, 0], spans[owners, 1] + offsets
        first_prompt = sum(length for _, _, length in generated)
        settled = spans[owners[:first_prompt], 1]
        tokens = np.arange(first_prompt, dtype=np.int32)
        decoding = not prompts and len(rows) == len(generated)
        together = together or (1 if decoding else 4)
        sizes = width, work.max_splits(kv_heads), together, tables.pages.cpu().numpy()
        decode = work.decode_items(tokens, rows[tokens], positions[tokens], settled, *sizes)
        prompt_rows, starts, lengths = spans[len(generated) :].T
        firsts = first_prompt + np.cumsum(lengths, dtype=np.int32) - lengths
        prefill = work.prefill_items(firsts, prompt_rows, starts, lengths, group)
        lists = AttentionWork(
            self.ints(np.resize(decode, (work.max_decode_items(len(rows)), decode.shape[1]))),
            self.ints([len(decode)]),
            self.ints(prefill) if prompts else None,
            self.ints([len(prefill)]),
            chained=together > 1 or not decoding,
        )
        row_ids, at = self.ints(rows), self.ints(positions)
        slots = tables.pages[row_ids, at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS
        count = self.ints([len(rows)])
        return Batch(count, torch.zeros_like(at), row_ids, at, slots, tables, lists, decoding)
