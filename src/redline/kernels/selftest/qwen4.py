"""Checks of the kernels that Qwen4 needs: its residual, its sparse attention and its n-grams."""

import dataclasses
import itertools
import mmap
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from redline.kernels.batch import (
    Arena,
    AttentionWork,
    Batch,
    BlockOutput,
    PickedBlocks,
    SparseCache,
    Tables,
)
from redline.kernels.gpu import GpuKernels
from redline.kernels.host_table import HostTable
from redline.kernels.ops.attention import reference as attention
from redline.kernels.ops.attention import work
from redline.kernels.ops.block_index import reference as block_index
from redline.kernels.ops.gated_residual import reference as gated_residual
from redline.kernels.ops.gemm import reference as gemm
from redline.kernels.ops.mla.reference import from_bytes
from redline.kernels.ops.ngram import reference as ngram
from redline.kernels.ops.rope import reference as rope
from redline.kernels.selftest.attention import with_gates
from redline.kernels.selftest.inputs import Inputs, Span, settle
from redline.kernels.selftest.results import (
    BF16_ERROR,
    E4M3_ERROR,
    FP32_ERROR,
    Result,
    Sizes,
    across_batches,
    same_bits,
    worst_error,
)
from redline.kernels.selftest.sparse import pick_error
from redline.spec.layers.cache import LayerCache, Pool, Ring, RowFormat, cache_layout
from redline.spec.layers.ngram import row_width
from redline.spec.step import PAGE_TOKENS

_STREAMS, _RANK, _BLOCK, _GROUP, _INDEX_HEADS, _EPS, _EOS = 4, 320, 4, 12, 4, 1e-6, 3


def check_gated_residual(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    tokens, hidden, n = sizes.batches[-1], sizes.hidden, _STREAMS
    old, gain = inputs.normal(tokens, n * hidden).float(), inputs.around_one(n * hidden)
    values, parts = inputs.normal(tokens, 3, hidden), inputs.around_one(tokens, 2)
    weights = inputs.around_one(tokens, n)
    down, up = (
        inputs.matrix("bf16", _RANK + n, n * hidden),
        inputs.matrix("bf16", n * hidden, _RANK),
    )
    down.values.mul_(2 * n)  # so that the gates are far from one half
    packed_down, packed_up = kernels.pack([down]), kernels.pack([up])

    def run(count: Tensor, streams: Tensor, values: Tensor, *factors: Tensor) -> list[Tensor]:
        branch = BlockOutput(values[:, :2].flatten(0, 1), factors[0], values[:, 2].contiguous())
        settle(count)
        normed = kernels.write_streams(streams, n, (branch, factors[1]), gain, _EPS, count)
        logits = kernels.router_logits(normed, packed_down, count)
        if fused := kernels.gate_streams(normed, logits, packed_up, n, count):
            x, new_weights = fused
        else:
            low, new_weights = kernels.activate_streams(logits, n, _RANK, count)
            x = kernels.read_streams(normed, kernels.gemm(low, packed_up, count), n, count)
        return [streams, torch.cat([x, new_weights], 1)]

    output = (values[:, :2] * parts[..., None]).sum(1) + values[:, 2]
    written = gated_residual.write(old, output, weights)
    normed = gated_residual.norm(written, n, gain, _EPS)
    low, new_weights = gated_residual.activate(gemm.gemm(normed, [down]), n, _RANK)
    read = torch.cat([gated_residual.read(normed, gemm.gemm(low, [up]), n), new_weights], 1)
    cases = ("written", written, FP32_ERROR), ("read", read, BF16_ERROR)
    for part, (name, expected, limit) in enumerate(cases):
        yield across_batches(
            f"gated residual, {name}",
            lambda *given: run(*given)[part],  # noqa: B023
            [old, values, parts, weights],
            expected,
            sizes,
            limit,
        )


def _budget(sizes: Sizes) -> int:
    return min(sizes.context // 2 // _BLOCK * _BLOCK, 2048)


def _cache(inputs: Inputs, tables: Tables, wanted: LayerCache) -> SparseCache:
    """An arena of NaN, with state pages for each row of the tables, and no snapshot due."""
    layout, pages, rows = cache_layout([wanted]), len(tables.history), len(tables.pages)
    size = pages + rows * layout.state_pages, layout.page_bytes
    data = torch.full(size, 255, dtype=torch.uint8, device=inputs.device)
    state_tables = inputs.ints(range(pages, len(data))).view(rows, -1)
    arena = Arena(data, state_tables, inputs.ints([[0, 0, 0]]), inputs.ints([0]))
    return SparseCache(arena, layout.layers[0])


def _in_pieces(inputs: Inputs, tables: Tables, end: int) -> Iterator[Batch]:
    """Row 0's tokens at once, and then row 1's in pieces."""
    yield inputs.batch(tables, [], [(0, 0, end)])
    for start, stop in itertools.pairwise((0, 3, end - 15, end - 6, end - 2, end - 1, end)):
        span = [(1, start, stop - start)]
        yield inputs.batch(tables, *((span, []) if stop - start == 1 else ([], span)))


def check_block_index(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    end, top_k = sizes.context, _budget(sizes) // _BLOCK
    for dim, item_bytes in (128, 2), (128, 1), (256, 2), (256, 1):
        tables, rotary = inputs.tables(2, end), inputs.rope(end, 256, normed=False, gated=True)
        rotary = rotary._replace(norms=(inputs.around_one(dim), inputs.around_one(dim)))
        pool = Pool(RowFormat(item_bytes, dim, dim, dim), ratio=_BLOCK)
        tail = Ring(RowFormat(4, dim), slots=_BLOCK)
        cache = _cache(inputs, tables, LayerCache(keys=pool, key_tail=tail))
        heads = inputs.normal(end, (_INDEX_HEADS + 1) * dim, dtype=torch.float32)
        results, ones = [], heads.new_ones(1, _INDEX_HEADS)
        for batch in _in_pieces(inputs, tables, end):
            x, slot_tokens = heads[batch.positions], kernels.locate_tokens(batch)
            settle(batch.count)
            queries = kernels.index_blocks(x, rotary, cache, cache, slot_tokens, batch)
            assert cache.layer.key_tail is not None
            rings = [(cache.layer.key_tail, x[:, -dim:])]
            kernels.store_rings(rings, cache.arena, slot_tokens, batch)
            given = queries, ones.expand(len(x), -1), top_k, ones[:, :0]
            results.append(kernels.index_topk(*given, cache, batch, fresh_keys=True))

        whole, *pieces = results
        queries, keys = block_index.index_blocks(heads, rotary, _BLOCK)
        pages = cache.arena.data[tables.pages[0], : PAGE_TOKENS // _BLOCK * pool.format.nbytes]
        cached = from_bytes(pages.reshape(-1, pool.format.nbytes)[: len(keys)], pool.format)
        name = f"{dim} in {'bf16' if item_bytes == 2 else 'fp8'}"
        limit = BF16_ERROR if item_bytes == 2 else E4M3_ERROR
        yield Result(f"block keys of {name}", worst_error(cached, keys), limit, True)

        scores = (queries.view(end, -1, dim) @ cached.T).relu().sum(1)
        blocks = torch.arange(end + 1, device=inputs.device) // _BLOCK
        visible = torch.arange(len(keys), device=inputs.device) < blocks[1:, None]
        error = pick_error(whole, scores, visible)
        same = same_bits(torch.cat(pieces), whole)
        yield Result(f"block indexer, keys of {name}", error, 4 * BF16_ERROR, same)


def _picked_batch(
    inputs: Inputs, tables: Tables, spans: tuple[list[Span], list[Span]], budget: int, width: int
) -> Batch:
    batch, (generated, prompts) = inputs.batch(tables, *spans), spans
    rows, starts, lengths = np.array(generated + prompts, np.int32).T
    columns = np.stack([np.cumsum(lengths, dtype=np.int32) - lengths, rows, starts, lengths])
    parts = columns[:, : len(generated)], columns[:, len(generated) :]
    decode, prefill = work.picked_lists(*parts, budget, _BLOCK, _GROUP, width)
    lists = AttentionWork(
        inputs.ints(np.resize(decode, (work.max_decode_items(len(batch.rows)), decode.shape[1]))),
        inputs.ints([len(decode)]),
        inputs.ints(prefill) if len(prefill) else None,
        inputs.ints([len(prefill)]),
        chained=not batch.decoding,
    )
    return dataclasses.replace(batch, work=lists)


def check_picked_attention(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    """The picks are random. The prompt starts with tokens that the prefill kernel takes."""
    (_, kv_heads, dim), end = sizes.heads[-1], sizes.context
    heads, tables = _GROUP * kv_heads, inputs.tables(4, end)
    small = end // 10 // _BLOCK * _BLOCK  # with this budget, the prompt ends in the decode kernel
    cases = (torch.bfloat16, _budget(sizes)), (torch.float8_e4m3fn, small)
    for dtype, budget in cases:
        cut = min(work.masked_tokens(budget), (end - 7) // PAGE_TOKENS * PAGE_TOKENS)
        generated, prompt = [(0, 0, 1), (1, budget - 2, 8), (2, end - 5, 5)], (3, cut - 5, 12)
        alone = [(1, budget + 3, 1), (2, end - 4, 1), (2, end - 1, 1)]
        pieces: list[tuple[list[Span], list[Span]]]
        pieces = [([span], []) for span in alone] + [([], [(3, cut, 7)])]
        firsts = 6, 10, 13, 19  # their places in the whole batch
        cache, rotary = (
            inputs.cache(tables, kv_heads, dim, dtype),
            inputs.rope(end, dim, True, True),
        )
        batch = _picked_batch(inputs, tables, (generated, [prompt]), budget, 3)
        plain = inputs.normal(len(batch.rows), (heads + 2 * kv_heads) * dim)
        gates = inputs.normal(len(plain), heads, dim)
        qkv = with_gates(plain, gates)
        numbers = torch.arange(end // _BLOCK, device=inputs.device)
        visible = numbers < (batch.positions[:, None] + 1) // _BLOCK
        best = (
            (inputs.around_one(*visible.shape) * visible).topk(budget // _BLOCK).indices.sort()[0]
        )
        blocks = best.where(visible.gather(1, best), -1).int()

        theirs = cache._replace(keys=cache.keys.clone(), values=cache.values.clone())
        picks, scale = PickedBlocks(blocks, _BLOCK), dim**-0.5
        whole = kernels.gqa_attend(qkv, rotary, cache, scale, batch, picks)
        queries = rope.rope_and_store(plain, rotary.norms, _EPS, rotary.rotations, theirs, batch)
        expected = attention.attend(queries, cache, scale, batch, picks)
        expected *= gates.float().sigmoid().flatten(1)
        same = True
        for first, spans in zip(firsts, pieces, strict=True):
            piece = _picked_batch(inputs, tables, spans, budget, 32)
            own = slice(first, first + len(piece.rows))
            given = qkv[own], rotary, cache, scale, piece, PickedBlocks(blocks[own], _BLOCK)
            same &= same_bits(kernels.gqa_attend(*given), whole[own])
        name = f"{heads}/{kv_heads} x {dim} {'bf16' if dtype == torch.bfloat16 else 'fp8'}"
        yield Result(f"picked attention {name}", worst_error(whole, expected), BF16_ERROR, same)


def _table(inputs: Inputs, dtype: torch.dtype, width: int) -> HostTable:
    """Four heads in two shards, which start at odd bytes of one mapping."""
    values = inputs.normal(2, 40 * width).cpu().to(dtype).view(torch.uint8).numpy()
    size = values.shape[1]
    memory = np.frombuffer(mmap.mmap(-1, 2 * size + 16), np.uint8)
    memory[size + 7 :][:size], memory[3:][:size] = values
    scale = 0.5 if dtype == torch.float8_e4m3fn else 1.0
    hashing = [3**32, 5**22, 7**18], [13, 17, 19, 23], [0, 13, 30, 49]
    return HostTable([memory], [(0, size + 7), (0, 3)], 40, width, dtype, scale, *hashing)


def check_ngrams(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    end, hidden, n = PAGE_TOKENS + 6, sizes.hidden, _STREAMS
    tables, ids = inputs.tables(2, end), inputs.below(12, end)
    batch = inputs.batch(tables, [], [(1, 0, end)])
    tables.history.view(-1)[batch.slots] = ids
    for dtype, width in (torch.bfloat16, 160), (torch.float8_e4m3fn, 160), (torch.float32, 256):
        table = kernels.place_table(_table(inputs, dtype, width))
        embedded = kernels.embed_ngrams(table, _EOS, batch).cpu()
        error = worst_error(embedded, ngram.embed(table.host, ids.tolist(), _EOS))
        yield Result(f"n-gram look-up, {dtype.itemsize}-byte values", error, 0.0, True)

    ring = Ring(RowFormat(4, row_width(hidden, n)), slots=10)
    cache = _cache(inputs, tables, LayerCache(ngram_tail=ring))
    queries, projected = inputs.normal(end, n * hidden), inputs.normal(end, (n + 1) * hidden)
    gain, taps = inputs.around_one(n * hidden), inputs.around_one(4, n * hidden) - 1
    results = []
    for batch in _in_pieces(inputs, tables, end):
        own = queries[batch.positions], projected[batch.positions]
        streams, slot_tokens = own[0].float(), kernels.locate_tokens(batch)
        settle(batch.count)
        rows = kernels.gate_ngrams(*own, gain, _EPS, batch.count)
        kernels.add_ngrams(streams, n, rows, taps, 3, cache, slot_tokens, batch)
        assert cache.layer.ngram_tail is not None
        kernels.store_rings([(cache.layer.ngram_tail, rows)], cache.arena, slot_tokens, batch)
        results.append(streams)
    error = worst_error(results[0], queries + ngram.added(queries, projected, gain, taps, 3, _EPS))
    # The square root of a match near zero magnifies its rounding.
    yield Result(
        "n-gram gates", error, 100 * FP32_ERROR, same_bits(torch.cat(results[1:]), results[0])
    )
