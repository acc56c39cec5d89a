"""Checks of GQA and the gated delta net."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from redline.kernels.batch import StateLists
from redline.kernels.gpu import GpuKernels
from redline.kernels.layer_weights import DeltaWeights
from redline.kernels.ops.attention import reference as attention
from redline.kernels.ops.delta import reference as delta
from redline.kernels.ops.rope import reference as rope
from redline.kernels.selftest.inputs import Inputs, Span
from redline.kernels.selftest.results import (
    BF16_ERROR,
    E4M3_ERROR,
    Result,
    Sizes,
    same_bits,
    worst_error,
)
from redline.spec.attention.gated_delta_net import DeltaShape
from redline.spec.step import PAGE_TOKENS

_CHUNKED_ERROR = 0.02  # the chunked delta rule rounds half a dozen times
_CACHE_TYPES = torch.bfloat16, torch.float8_e4m3fn


def with_gates(qkv: Tensor, gates: Tensor) -> Tensor:
    """Puts each query head's gate after it. `gates` is [tokens, heads, head size]."""
    queries, rest = qkv.tensor_split([gates[0].numel()], 1)
    return torch.cat([torch.stack([queries.view_as(gates), gates], 2).flatten(1), rest], 1)


def check_attention(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    tables, end, replayed = inputs.tables(5, sizes.context), sizes.context, sizes.batches[-2] // 2
    start = (end - 140) // 64 * 64
    generated = [(0, 0, 1), (1, 255, 2), (2, end - replayed, replayed)]
    prompts = [(4, 128, 5), (4, 0, 70), (3, start, end - start)]
    first_prompt = 3 + replayed
    # The same tokens alone, and the long prompt in chunks: (first token, generated, prompts).
    pieces: list[tuple[int, list[Span], list[Span]]] = [
        (0, [(0, 0, 1)], []),
        (2, [(1, 256, 1)], []),
        (first_prompt - 1, [(2, end - 1, 1)], []),
        (first_prompt, [], prompts[:1]),
        *((first_prompt + 75 + i, [], [(3, start + i, 64)]) for i in (0, 64)),
        (first_prompt + 75 + 128, [], [(3, start + 128, end - start - 128)]),
    ]
    for (heads, kv_heads, dim), dtype in itertools.product(sizes.heads, _CACHE_TYPES):
        cache, group = inputs.cache(tables, kv_heads, dim, dtype), heads // kv_heads
        gated = group > 8
        rotary, scale = inputs.rope(end, dim, normed=dim > 64, gated=gated), dim**-0.5
        batch = inputs.batch(tables, generated, prompts, group, width=12)
        qkv = plain = inputs.normal(len(batch.rows), (heads + 2 * kv_heads) * dim)
        gates = inputs.normal(len(qkv), heads, dim)
        if gated:
            qkv = with_gates(plain, gates)
        theirs = cache._replace(keys=cache.keys.clone(), values=cache.values.clone())
        whole = kernels.gqa_attend(qkv, rotary, cache, scale, batch)
        queries = rope.rope_and_store(
            plain, rotary.norms, rotary.eps, rotary.rotations, theirs, batch
        )
        expected = attention.attend(queries, cache, scale, batch)
        expected *= gates.float().sigmoid().flatten(1) if gated else 1
        stored = torch.stack([pool.view(torch.uint8) for pool in cache[:2]])

        same = []
        for first, *spans in pieces:
            piece = inputs.batch(tables, spans[0], spans[1], group, width=32)
            pages, offsets = piece.slots // PAGE_TOKENS, piece.slots % PAGE_TOKENS
            for pool in cache[:2]:  # write NaN, so that each piece must cache its own tokens again
                pool.view(torch.uint8)[pages, :, offsets] = 255
            token_range = slice(first, first + len(piece.rows))
            alone = kernels.gqa_attend(qkv[token_range], rotary, cache, scale, piece)
            same.append(same_bits(alone, whole[token_range]))

        name = f"{heads}/{kv_heads} x {dim} {'bf16' if dtype == torch.bfloat16 else 'fp8'}"
        name += ", gated" if gated else ""
        pools = zip(cache[:2], theirs[:2], strict=True)
        yield Result(
            f"rope and cache {name}",
            max(worst_error(a.flatten(0, 2), b.flatten(0, 2)) for a, b in pools),
            BF16_ERROR if dtype == torch.bfloat16 else E4M3_ERROR,
            all(map(same_bits, cache[:2], stored[:2])),
        )
        for kind, token_range, kept in (
            ("decode", slice(first_prompt), same[:3]),
            ("prefill", slice(first_prompt, None), same[3:]),
        ):
            error = worst_error(whole[token_range], expected[token_range])
            yield Result(f"{kind} attention {name}", error, BF16_ERROR, all(kept))


def check_delta_net(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    shapes = [DeltaShape(*heads, 128, 128, 4) for heads in sizes.delta_heads]
    return _check_delta_rule(kernels, inputs, sizes, shapes)


def check_kda(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    shapes = [DeltaShape(n, n, 128, 128, 4, channel_decay=True) for n in sizes.kda_heads]
    return _check_delta_rule(kernels, inputs, sizes, shapes)


def _check_delta_rule(
    kernels: GpuKernels, inputs: Inputs, sizes: Sizes, shapes: list[DeltaShape]
) -> Iterator[Result]:
    """Runs one request whole and then in pieces. Its prompt ends two tokens into a chunk."""
    prompt, drafts = min(sizes.context, 1100) // 128 * 64 + 2, 9
    # Each step's numbers of right and wrong drafts. The short steps at the end fill the slots of
    # pending inputs without writing the matrices.
    verified = (3, 0), (0, 3), (9, 0), (1, 2), (0, 0), (2, 1), *[(0, 0)] * 9
    bystanders = sizes.batches[-2] // 5 + 2  # other requests, in every second step
    total = prompt + sum(1 + right for right, _ in verified)
    for shape in shapes:
        weights, states = inputs.delta_weights(shape), inputs.states(shape, 3 + bystanders, drafts)
        if shape.channel_decay:  # some of a head's channels forget at once, and others hardly
            biases = 5 * inputs.normal(shape.decays).float() - 3
            gates = inputs.around_one(shape.value_heads).log(), biases
            weights = DeltaWeights(shape, weights.conv, *gates, weights.gain, weights.eps, True, 5)
        widths = [shape.channels + shape.values, shape.decays + shape.value_heads]
        x = inputs.normal(total, sum(widths) + -sum(widths) % 8)

        def run(tokens: Tensor, generated: list[Span], prompts: list[Span], **more: Any) -> Tensor:
            lists = inputs.state_lists(states, drafts, generated, prompts, **more)  # noqa: B023
            return _delta_net(kernels, tokens, weights, lists)  # noqa: B023

        # The request is replayed as after a preemption, beside another. Table 2 gets a snapshot.
        rolled = torch.cat([x[prompt:], x[:prompt], x[:1]])
        spans = [(0, prompt, total - prompt)], [(0, 0, prompt), (1, 0, 1)]
        whole = run(rolled, *spans, snapshots=[(0, 64, 2)])[:total].roll(prompt, 0)
        cuts = 0, 64, prompt - 2, prompt
        pieces = [run(x[a:b], [], [(1, a, b - a)]) for a, b in itertools.pairwise(cuts)]
        resumed = run(x[64:prompt], [], [(2, 64, prompt - 64)])
        start, replayed = prompt, 0
        run(x[:1].repeat(bystanders, 1), [], [(3 + row, 0, 1) for row in range(bystanders)])
        for step, (right, wrong) in enumerate(verified):
            others = [(3 + row, 1, 1) for row in range(step % 2 * bystanders)]
            tokens = torch.cat([x[start : start + 1 + right], x[:wrong]])
            generated, counts = [*others, (1, start, len(tokens))], [0] * len(others) + [replayed]
            out = run(
                torch.cat([x[:1].repeat(len(others), 1), tokens]), generated, [], replayed=counts
            )
            pieces.append(out[len(others) :][: 1 + right])
            start, replayed = start + 1 + right, right

        expected = delta.delta_net(x[:, : widths[0]], x[:, widths[0] : sum(widths)], weights)
        stepped, kept = torch.cat(pieces), same_bits(resumed, whole[64:prompt])
        for kind, token_range in ("prefill", slice(prompt)), ("decode", slice(prompt, None)):
            error, same = (
                worst_error(whole[token_range], expected[token_range]),
                same_bits(stepped[token_range], whole[token_range]),
            )
            rule = "KDA" if shape.channel_decay else "delta net"
            name = f"{kind} {rule} {shape.value_heads}/{shape.key_heads}"
            yield Result(name, error, _CHUNKED_ERROR, same and kept)


def _delta_net(kernels: GpuKernels, x: Tensor, weights: DeltaWeights, lists: StateLists) -> Tensor:
    """`x` has the reference's inputs and gates side by side, and maybe padding."""
    shape = weights.shape
    ends = itertools.accumulate([shape.channels, shape.values, shape.decays, shape.value_heads])
    convolved, z, decays, writes, _ = x.tensor_split(list(ends), 1)
    if not shape.channel_decay:
        inputs, gates = x.tensor_split([shape.channels + shape.values], 1)
        return kernels.delta_net(inputs, gates, weights, 1, lists)
    return kernels.delta_net(convolved, writes, weights, 1, lists, torch.cat([decays, z], 1))
