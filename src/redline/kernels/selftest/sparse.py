"""Checks of the kernels that GLM and DeepSeek-V4 need, at their published widths."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from redline.kernels.batch import Arena, BlockOutput, SparseCache
from redline.kernels.gpu import GpuKernels
from redline.kernels.layer_weights import (
    Compression,
    HyperConnectionWeights,
    LatentNorms,
    ScoredRouter,
)
from redline.kernels.ops.compressor import reference as compressor
from redline.kernels.ops.gemm import reference as gemm
from redline.kernels.ops.hyper_connections import reference as hyper_connections
from redline.kernels.ops.indexer import reference as indexer
from redline.kernels.ops.mla import reference as mla
from redline.kernels.ops.routing import reference as routing
from redline.kernels.selftest.inputs import Inputs, Span, settle
from redline.kernels.selftest.results import (
    BF16_ERROR,
    E4M3_ERROR,
    FP32_ERROR,
    Result,
    Sizes,
    SparseCase,
    across_batches,
    same_bits,
    worst_error,
)
from redline.spec.attention.compressed import CompressedSpec
from redline.spec.attention.mla import MlaSpec
from redline.spec.attention.sparse import IndexerSpec
from redline.spec.layers.blocks import HyperConnectionSpec, NormSpec
from redline.spec.layers.cache import Pool, cache_layout
from redline.spec.layers.rope import RopeSpec
from redline.spec.step import PAGE_TOKENS

_RANK, _VALUES, _ROPE, _KEY, _QUERY, _EPS = 320, 512, 64, 128, 256, 1e-6
_SCALE, _DRAFTS = 0.1, 3
_HYPER_CONNECTION_ERROR = 5e-5  # the GEMM for their logits keeps 16 bits of each operand
# The first token that is run is at a multiple of this, so that no compressed block is cut.
_ALIGNMENT = 128


class _Output(NamedTuple):
    latent: Tensor
    rows: Tensor | None
    picks: Tensor | None
    mixed: Tensor


def _description(case: SparseCase) -> MlaSpec | CompressedSpec:
    glm = case.ratio == 1
    fields: dict[str, Any] = {
        "hidden": 1,
        "heads": case.heads,
        "norm": NormSpec(_EPS),
        "query_rank": _RANK,
        "scale": _SCALE,
        "rope": RopeSpec(_ROPE * (case.pool == 1), 1),
        "indexed": case.ratio in (1, 4),
        "indexer": IndexerSpec(32 if glm else 64, _KEY, case.picks, case.pool),
    }
    if glm:
        return MlaSpec(**fields, head_dim=_QUERY, latent_rank=_VALUES, value_dim=1)
    fields |= {"window": case.window, "ratio": case.ratio}
    return CompressedSpec(**fields, head_dim=_VALUES, output_groups=1, output_rank=1)


class _Layer:
    """Runs a context's last tokens. The earlier entries are random, and shared by all rows."""

    def __init__(
        self, kernels: GpuKernels, inputs: Inputs, case: SparseCase, is_prompt: bool
    ) -> None:
        self._is_prompt = is_prompt
        self._kernels, self._inputs, self.case, spec = kernels, inputs, case, _description(case)
        self.start = max(case.context - case.tokens, 0) // _ALIGNMENT * _ALIGNMENT
        self.end = self.start + case.tokens
        layout = cache_layout([spec.cache(case.cache_dtype, _DRAFTS)] * 2)
        self._tables = inputs.tables(3, self.end + _ALIGNMENT)
        self._tables.pages[1:, : self.start // PAGE_TOKENS] = self._tables.pages[
            0, : self.start // PAGE_TOKENS
        ]
        pages, state = len(self._tables.history), layout.state_pages
        data = inputs.below(1, pages + 3 * state, layout.page_bytes, dtype=torch.uint8)
        data[:pages] = 255  # NaN
        state_tables = pages + inputs.ints(range(3 * state)).flip(0).view(3, state)
        self.cut = self.start + case.tokens // 2  # row 0's rings are copied to row 2's there
        arena = Arena(data, state_tables, inputs.ints([[0, self.cut, 2]]), inputs.ints([1]))
        self.cache, layer = SparseCache(arena, layout.layers[1]), layout.layers[1]
        for filled in filter(None, (layer.entries, layer.keys)):
            old = inputs.normal(self.start // filled.ratio, filled.format.width)
            data[self._byte_indices(filled, len(old))] = mla.to_bytes(old, filled.format)

        dims, has_keys = spec.rope.dims, case.ratio == case.pool == 1
        self.rotations = inputs.rope(self.end, dims, normed=False).rotations
        self.width, self.sinks = (
            _VALUES + dims * (case.ratio == 1),
            inputs.normal(case.heads).float(),
        )
        self.norms = LatentNorms(inputs.around_one(_RANK), inputs.around_one(_VALUES), _EPS)
        if has_keys:
            key_norm = {
                "key_gain": inputs.around_one(_KEY),
                "key_bias": inputs.around_one(_KEY) - 1,
            }
            self.norms = self.norms._replace(**key_norm)  # type: ignore[arg-type]
        widths = {
            "down": _RANK + self.width + _KEY * has_keys,
            "index": spec.indexer.heads * _KEY,
            "queries": case.heads * spec.head_dim,
            "absorbed": case.heads * _VALUES,
        }
        self.x = {name: inputs.normal(case.tokens, width) for name, width in widths.items()}
        self.x["weights"] = inputs.normal(case.tokens, spec.indexer.heads).float()
        self.compressors = []
        for tail, pool in layer.compressed:
            offsets = inputs.normal(pool.ratio, tail.format.width // 2).float()
            bias = inputs.around_one(pool.format.width) - 1 if case.pool > 1 else None
            weights = Compression(offsets, inputs.around_one(pool.format.width), _EPS, bias)
            self.compressors.append(
                (inputs.normal(case.tokens, tail.format.width).float(), weights)
            )

    def run(self, span: Span, others: int = 0) -> _Output:
        """Runs the span after so many prompt tokens of request 2, whose results are dropped."""
        kernels, cache, rotations = self._kernels, self.cache, self.rotations
        spans = [(2, self.start, others)] * bool(others) + [span]
        prompts = others + span[2] * self._is_prompt
        batch = dataclasses.replace(
            self._inputs.batch(self._tables, [], spans),
            decoding=not prompts and span[2] <= 1 + _DRAFTS,
            prompt_count=self._inputs.ints([prompts]) if prompts else None,
        )
        own = batch.positions - self.start
        x = {name: values[own] for name, values in self.x.items()}
        pooled = [(values[own], weights) for values, weights in self.compressors]
        slot_tokens, picks = kernels.locate_tokens(batch), None
        settle(batch.count)
        query, rows, rings = kernels.store_latents(
            x["down"], self.norms, rotations, cache, batch, pooled, slot_tokens
        )
        settle(batch.count)
        if cache.layer.keys:
            picks = kernels.index_topk(
                x["index"], x["weights"], self.case.picks, rotations, cache, batch
            )
        if cache.layer.window is None or rows is None:
            assert picks is not None
            given = x["absorbed"], x["queries"], picks, _SCALE, rotations
            mixed = kernels.mla_attend(*given, cache, batch, self.case.pool)
        else:
            constants = self.sinks, self.case.window, _EPS, _SCALE, rotations
            mixed = kernels.compressed_attend(
                x["queries"], rows, picks, *constants, cache, slot_tokens, batch
            )
        kernels.store_rings(rings, cache.arena, slot_tokens, batch)
        rows, picks = (None if each is None else each[others:] for each in (rows, picks))
        return _Output(query[others:], rows, picks, mixed[others:])

    def cached(self, pool: Pool) -> Tensor:
        """Decodes the entries that request 0 has in the pool."""
        data = self.cache.arena.data[self._byte_indices(pool, self.end // pool.ratio)]
        return mla.from_bytes(data, pool.format)

    def resume(self) -> Tensor:
        """Runs the tokens after the snapshot as request 2, on request 0's pages."""
        self._tables.pages[2] = self._tables.pages[0]
        return self.run((2, self.cut, self.end - self.cut)).mixed

    def _byte_indices(self, pool: Pool, count: int) -> tuple[Tensor, Tensor]:
        size, device = pool.format.nbytes, self._inputs.device
        starts = torch.arange(count, device=device) * pool.ratio
        pages = self._tables.pages[0, starts // PAGE_TOKENS + pool.shift]
        offsets = pool.offset + starts % PAGE_TOKENS // pool.ratio * size
        return pages[:, None], offsets[:, None] + torch.arange(size, device=device)


def check_sparse_attention(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    # Only Hopper has a kernel of its own for prompt tokens.
    kinds = (False, True) if kernels.runtime.card.has_wgmma else (False,)
    for case, is_prompt in itertools.product(sizes.sparse, kinds):
        layer = _Layer(kernels, inputs, case, is_prompt)
        start, end, x = layer.start, layer.end, layer.x
        cuts = start, start + 3, end - 6, end - 5, end - 1, end
        pieces = [layer.run((1, a, b - a), 3 * (a < end - 6)) for a, b in itertools.pairwise(cuts)]
        whole, resumed = layer.run((0, start, case.tokens)), layer.resume()
        same = same_bits(torch.cat([piece.mixed for piece in pieces]), whole.mixed)
        same &= same_bits(resumed, whole.mixed[layer.cut - start :])

        name = f"{case.heads} heads, ratio {case.ratio}, {case.cache_dtype}, {case.context} tokens"
        name += f", pools of {case.pool}" * (case.pool > 1) + ", as a prompt" * is_prompt
        parts, angles = layer.cache.layer, layer.rotations[start:]
        query, *made = mla.latents(x["down"], layer.norms, layer.width, angles)
        made += [compressor.compress(*each, angles) for each in layer.compressors]
        pools = [layer.cached(pool) for pool in (parts.entries, parts.keys) if pool]
        ratios = [pool.ratio for pool in (parts.entries, parts.keys) if pool]
        stored = [pool[start // ratio :] for pool, ratio in zip(pools, ratios, strict=True)]
        if parts.window and whole.rows is not None:
            stored.insert(0, mla.from_bytes(whole.rows, parts.window.format))
        first = int(case.ratio == 4 and start > 0)  # that entry also pools tokens that never ran
        pairs = zip([whole.latent, *stored], [query, *made], strict=True)
        error = max(worst_error(ours[first:], theirs[first:]) for ours, theirs in pairs)
        limit = BF16_ERROR if case.cache_dtype == "bf16" else E4M3_ERROR
        yield Result(f"sparse rows, {name}", error, limit, True)

        entries = pools[0] if pools else stored[0][:0]
        ratio = max(ratios, default=1)  # tokens per pick
        visible = (torch.arange(start, end, device=inputs.device) + 1) // ratio
        numbers = torch.arange(len(entries) // case.pool, device=inputs.device)
        picks = numbers.where(numbers < visible[:, None], -1)
        if whole.picks is not None:
            scores = indexer.scores(x["index"], x["weights"], angles, pools[1], ratio)
            error = pick_error(whole.picks, scores, picks >= 0)
            picks = whole.picks.clamp(-1, len(numbers) - 1)
            alone = torch.cat([piece.picks for piece in pieces if piece.picks is not None])
            yield Result(f"indexer, {name}", error, 2 * BF16_ERROR, same_bits(alone, picks))
        if parts.window:
            given = x["queries"], stored[0], picks, layer.sinks, case.window, _EPS, _SCALE
            expected, first = (
                mla.compressed_attend(*given, angles, entries),
                bool(start) * case.window,
            )
        else:
            given_latent = x["absorbed"], x["queries"], picks, _SCALE
            expected, first = mla.mla_attend(*given_latent, angles, entries, case.pool), 0
        error = worst_error(whole.mixed[first:], expected[first:])
        yield Result(f"sparse attention, {name}", error, 2 * BF16_ERROR, same)


def pick_error(picks: Tensor, scores: Tensor, visible: Tensor) -> float:
    """How far the best unpicked entry is above the worst picked one, in standard deviations."""
    if not torch.equal(picks, picks.clamp(-1, scores.shape[1] - 1)):
        return torch.inf  # as an index, such a pick would end the process
    picked = mla.picked(picks, scores.shape[1])
    in_order = torch.equal(
        picks, picks.where(picks >= 0, 2**30).sort().values.where(picks >= 0, -1)
    )
    complete = torch.equal((picked & visible).sum(1), visible.sum(1).clamp(max=picks.shape[1]))
    best_left = scores.where(visible & ~picked, -torch.inf).amax(1)
    gap = (best_left - scores.where(picked, torch.inf).amin(1)).clamp(min=0).max() / scores.std()
    return float(gap) if in_order and complete else torch.inf


def check_hyper_connections(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    tokens, hidden = sizes.batches[-1], 2 * sizes.hidden
    old = inputs.normal(tokens, 4 * hidden).float()
    values, parts = inputs.normal(tokens, 3, hidden), inputs.around_one(tokens, 2)

    def connection(logits: int) -> HyperConnectionWeights:
        projection = inputs.normal(logits, 4 * hidden, dtype=torch.float32) * (4 * hidden) ** -0.5
        small = inputs.normal(logits).float(), inputs.around_one(3), inputs.around_one(hidden)
        return HyperConnectionWeights(
            HyperConnectionSpec(count=4, rounds=20, eps=1e-6), projection, *small, _EPS
        )

    first, output = connection(24), (values[:, :2] * parts[..., None]).sum(1) + values[:, 2]
    written = hyper_connections.write(old, output, hyper_connections.read(old, first)[1])

    def run(
        second: HyperConnectionWeights, count: Tensor, old: Tensor, *rest: Tensor
    ) -> list[Tensor]:
        values, parts = rest
        branch = BlockOutput(values[:, :2].flatten(0, 1), parts, values[:, 2].contiguous())
        _, coefficients = kernels.hc_mix(old, None, first, count)
        settle(count)
        return [old, kernels.hc_mix(old, (branch, coefficients), second, count)[0]]

    last = connection(4)
    for name, second, part, expected, limit in (
        ("written", first, 0, written, _HYPER_CONNECTION_ERROR),
        ("read", first, 1, hyper_connections.read(written, first)[0], BF16_ERROR),
        ("read last", last, 1, hyper_connections.read(written, last)[0], BF16_ERROR),
    ):
        yield across_batches(
            f"hyper-connection, {name}",
            lambda *given: run(second, *given)[part],  # noqa: B023
            [old, values, parts],
            expected,
            sizes,
            limit,
        )


def check_moe_variants(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    tokens = sizes.batches[-1]
    x, stacks = inputs.normal(tokens, 3, 256), [inputs.matrix("bf16", 64, 192, 3)]
    for stack in *stacks, inputs.matrix("fp8", 128, 256, 3):
        packed, matrices = kernels.pack([stack]), stack.dequantize()

        def batched(count: Tensor, x: Tensor) -> Tensor:
            return kernels.batched_gemm(x.flatten(1), packed, count)  # noqa: B023

        expected = torch.einsum("tgk,gnk->tgn", x[..., : stack.shape[2]].float(), matrices)
        yield across_batches(f"batched {stack.format}", batched, [x], expected, sizes)

    x, parts = inputs.normal(tokens, 128), [inputs.matrix("bf16", 64, 128) for _ in range(2)]
    limited = kernels.pack(parts, gated=True, limit=0.5)
    gate, up = gemm.gemm(x, parts).chunk(2, 1)
    expected = torch.nn.functional.silu(gate.clamp(max=0.5)) * up.clamp(-0.5, 0.5)
    yield across_batches(
        "clamped SwiGLU", lambda count, x: kernels.gemm(x, limited, count), [x], expected, sizes
    )

    logits, ids = inputs.normal(tokens, sizes.experts).float(), inputs.below(50, tokens)
    table = inputs.normal(50, sizes.experts).argsort()[:, : sizes.choices].int()
    tables, bias = inputs.tables(1, 2 * tokens), inputs.normal(sizes.experts).float()
    for name, router in (
        ("sigmoid", ScoredRouter(sizes.choices, "sigmoid", True, 2.5, bias)),
        ("softplus", ScoredRouter(sizes.choices, "sqrtsoftplus", False, 1.5, bias)),
        ("hashed", ScoredRouter(sizes.choices, "sqrtsoftplus", True, 1.5, None, table)),
    ):

        def route(count: Tensor, logits: Tensor, ids: Tensor) -> Tensor:
            batch = inputs.batch(tables, [], [(0, 0, len(logits))])
            tables.history.view(-1)[batch.slots] = ids
            chosen = kernels.route_scored(logits, router, batch)  # noqa: B023
            return torch.cat([chosen.ids / sizes.experts, chosen.weights], 1)

        chosen, weights = routing.route_scored(logits, router, ids)
        expected = torch.cat([chosen / sizes.experts, weights], 1)
        yield across_batches(f"{name} routing", route, [logits, ids], expected, sizes, FP32_ERROR)
