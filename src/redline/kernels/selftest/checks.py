"""The checks. Each yields its kernel's error and whether a token's bits depend on its batch."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from redline.kernels.attention import reference as attention
from redline.kernels.batch import Branch, Reads, SharedExpert
from redline.kernels.delta import reference as delta
from redline.kernels.embedding import reference as embedding
from redline.kernels.gpu import GpuKernels
from redline.kernels.matmul import reference as matmul
from redline.kernels.matmul.packing import PIECE_BYTES
from redline.kernels.norm import reference as norm
from redline.kernels.norm.gpu import sum_branch
from redline.kernels.rope import reference as rope
from redline.kernels.routing import reference as routing
from redline.kernels.routing.gpu import Shared
from redline.kernels.sampling import reference as sampling
from redline.kernels.sampling.rows import Samples, encode_row
from redline.kernels.selftest.inputs import Inputs, Span
from redline.spec.sampling import Sampling
from redline.spec.shape import DeltaShape, WeightFormat
from redline.spec.step import FEEDBACK, PAGE_TOKENS, SAMPLE

# Of a row's norm. Rounding to bf16 costs about 0.002 each time, and to e4m3 about 0.03.
_BF16_ERROR, _E4M3_ERROR, _FP32_ERROR = 0.01, 0.05, 1e-5
_CHUNKED_ERROR = 0.02  # the chunked delta rule rounds half a dozen times
_CACHE_TYPES = torch.bfloat16, torch.float8_e4m3fn


class Sizes(NamedTuple):
    batches: tuple[int, ...]  # the last is compared with the reference, the others with the last
    hidden: int
    width: int
    experts: int
    choices: int
    heads: tuple[tuple[int, int, int], ...]  # query heads, key heads, head size
    context: int
    vocab: int
    delta_heads: tuple[tuple[int, int], ...]  # key heads, value heads


SHORT = Sizes((1, 7, 40, 300), 576, 256, 16, 4, ((8, 2, 128), (16, 1, 256)), 700, 5003, ((1, 4),))
FULL = Sizes(
    (1, 3, 13, 2, 8, 32, 64, 100, 256, 700, 2100),
    *(2048, 768, 128, 8, ((32, 4, 128), (9, 3, 64), (32, 2, 256)), 9000, 151_936),
    ((16, 64), (2, 4)),
)


class Result(NamedTuple):
    name: str
    error: float  # of the worst row, relative to its norm
    limit: float
    same_bits: bool

    @property
    def passed(self) -> bool:
        return self.error <= self.limit and self.same_bits


def worst_error(actual: Tensor, expected: Tensor) -> float:
    actual, expected = actual.double().flatten(1), expected.double().flatten(1)
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(1e-30)).max())


def same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


def _across_batches(
    name: str,
    run: Callable[..., Tensor],
    columns: Sequence[Tensor],
    expected: Tensor,
    sizes: Sizes,
    limit: float = _BF16_ERROR,
) -> Result:
    """`run` takes a count and per-token tensors. Smaller batches are the last tokens, padded."""

    def last(tokens: int, padding: int) -> Tensor:
        parts = [torch.cat([each[-tokens:], each[:padding]]) for each in columns]
        return run(torch.tensor([tokens], dtype=torch.int32, device=expected.device), *parts)[
            :tokens
        ]

    whole = last(len(expected), 0)
    same = [same_bits(last(size, size // 8), whole[-size:]) for size in sizes.batches[:-1]]
    return Result(name, worst_error(whole, expected), limit, all(same))


def check_dense(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    x = inputs.normal(sizes.batches[-1], sizes.hidden)
    for form, kind in itertools.product(PIECE_BYTES, ("plain", "gated", "fp32")):
        gated = kind == "gated"
        heights = sizes.width, sizes.width if gated else 35
        parts = [inputs.matrix(form, height, sizes.hidden) for height in heights]
        weights = kernels.pack(parts, gated=gated)

        def run(count: Tensor, x: Tensor) -> Tensor:
            return kernels.matmul(x, weights, count, fp32=kind == "fp32")  # noqa: B023

        expected = matmul.matmul(x, parts, gated=gated)
        yield _across_batches(f"dense {form} {kind}", run, [x], expected, sizes)


def check_long_router(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    """Its sums are left in slices, for the routing to add."""
    x, k = inputs.normal(sizes.batches[-1], 3072), sizes.choices
    for form in list(PIECE_BYTES)[:2]:
        matrix = inputs.matrix(form, sizes.experts, x.shape[1])
        weights = kernels.pack([matrix])

        def run(count: Tensor, x: Tensor) -> Tensor:
            logits = kernels.score(x, weights, count)  # noqa: B023
            return kernels.route(logits, k, True, count).weights

        _, expected = routing.route(matmul.matmul(x, [matrix]), k, True)
        yield _across_batches(f"long router {form}", run, [x], expected, sizes)


def check_experts(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    tokens, hidden, width, k = sizes.batches[-1], sizes.hidden, sizes.width, sizes.choices
    x = inputs.normal(tokens, hidden)
    popularity = inputs.normal(sizes.experts, dtype=torch.float32)
    logits = inputs.normal(tokens, sizes.experts, dtype=torch.float32) + popularity
    ids, _ = routing.route(logits, k, True)
    for form in PIECE_BYTES:
        gate, up = (inputs.matrix(form, width, hidden, sizes.experts) for _ in range(2))
        down = inputs.matrix(form, hidden, width, sizes.experts)
        packed = kernels.pack([gate, up], gated=True), kernels.pack([down])

        def run(count: Tensor, x: Tensor, logits: Tensor) -> Tensor:
            chosen = kernels.route(logits, k, True, count)
            return kernels.experts(x, *packed, chosen).values.view(len(x), -1)  # noqa: B023

        expected = matmul.experts(x, gate, up, down, ids).view(tokens, -1)
        yield _across_batches(f"experts {form}", run, [x, logits], expected, sizes)


def check_routing(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    logits = inputs.normal(sizes.batches[-1], sizes.experts).mul(8).round().float() / 4  # with ties
    for renormalize in False, True:

        def run(count: Tensor, logits: Tensor) -> Tensor:
            chosen = kernels.route(logits, sizes.choices, renormalize, count)  # noqa: B023
            return torch.cat([chosen.ids / sizes.experts, chosen.weights], 1)

        ids, weights = routing.route(logits, sizes.choices, renormalize)
        expected = torch.cat([ids / sizes.experts, weights], 1)
        name = "routing, renormalized" if renormalize else "routing"
        yield _across_batches(name, run, [logits], expected, sizes, _FP32_ERROR)


def check_special_routing(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    """Whole layers with a shared expert, and with opportunistic activation."""
    hidden, width, experts, k = sizes.hidden, sizes.width, sizes.experts, sizes.choices
    gate, up = (inputs.matrix("nvfp4", width, hidden, experts + 1) for _ in range(2))
    down = inputs.matrix("nvfp4", hidden, width, experts + 1)
    packed = kernels.pack([gate, up], gated=True), kernels.pack([down])
    x = inputs.normal(sizes.batches[2], hidden)
    logits = inputs.normal(len(x), experts + 1, dtype=torch.float32)

    def run(count: Tensor, x: Tensor, logits: Tensor, baseline: int, shared: Shared) -> Tensor:
        columns = logits if shared == Shared.GATED else logits[:, :experts]
        chosen = kernels.router.route(columns, k, True, count, baseline, shared)
        return sum_branch(kernels.runtime, kernels.experts(x, *packed, chosen), count)

    def layer(ids: Tensor, weights: Tensor) -> Tensor:
        values = matmul.experts(x[: len(ids)], gate, up, down, ids.clamp(min=0))
        return (values.unflatten(0, ids.shape) * weights[..., None]).sum(1)

    ids, weights = routing.route(logits[:, :experts], k, True)
    ids = torch.cat([ids, torch.full_like(ids[:, :1], experts)], 1)
    for shared, weight in (
        (Shared.PLAIN, logits[:, -1:] ** 0),
        (Shared.GATED, logits[:, -1:].sigmoid()),
    ):
        yield _across_batches(
            f"{shared.name.lower()} shared expert",
            partial(run, baseline=0, shared=shared),
            [x, logits],
            layer(ids, torch.cat([weights, weight], 1)),
            sizes._replace(batches=sizes.batches[:3]),
        )
    for tokens in 1, 3, len(x):  # here a token's result depends on the batch by design
        actual = run(inputs.ints([tokens]), x[:tokens], logits[:tokens], 1, Shared.NONE)
        expected = layer(*routing.route(logits[:tokens, :experts], k, True, baseline=1))
        yield Result(
            f"opportunistic experts, {tokens}", worst_error(actual, expected), _BF16_ERROR, True
        )


def check_shared_expert(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    """In another format than the routed ones, and running beside them. Wider, for a long router."""
    hidden, width, experts, k = (
        sizes.hidden * 3 // 2 // 64 * 64,
        sizes.width,
        sizes.experts,
        sizes.choices,
    )
    matrices, packed = [], []
    counts: dict[WeightFormat, int] = {"nvfp4": experts, "bf16": 1}
    for form, count in counts.items():
        gate, up = (inputs.matrix(form, width, hidden, count) for _ in range(2))
        down = inputs.matrix(form, hidden, width, count)
        matrices.append((gate, up, down))
        packed += [kernels.pack([gate, up], gated=True), kernels.pack([down])]
    router = kernels.pack([inputs.matrix("bf16", rows, hidden) for rows in (experts, 1)])
    residual, gain = inputs.normal(sizes.batches[-1], hidden).float(), inputs.around_one(hidden)

    def front(count: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        x = kernels.add_norm(residual, None, 1.0, gain, 1e-6, count)
        return x, kernels.score(x, router, count)

    def run(count: Tensor, residual: Tensor) -> Tensor:
        x, logits = front(count, residual)
        chosen = kernels.route(logits[:, :experts], k, True, count)
        shared = SharedExpert(packed[2], packed[3], logits[:, experts:])
        branch = kernels.shared_experts(x, packed[0], packed[1], chosen, shared, count)
        return sum_branch(kernels.runtime, branch, count)

    x, logits = front(inputs.ints([len(residual)]), residual)
    logits = logits.cumsum(2)[..., -1]
    ids, weights = routing.route(logits[:, :experts], k, True)
    values = matmul.experts(x, *matrices[0], ids)
    shared = matmul.experts(x, *matrices[1], torch.zeros_like(ids[:, :1]))
    branch = Branch(values, weights, shared, logits[:, experts:])
    expected, _ = norm.add_norm(torch.zeros_like(residual), branch, 1.0, gain, 1e-6)
    yield _across_batches("shared expert of its own", run, [residual], expected, sizes)


def check_norm(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    tokens, hidden = sizes.batches[-1], sizes.hidden
    residual, weight = inputs.normal(tokens, hidden, dtype=torch.float32), inputs.around_one(hidden)
    for parts in 0, 1, sizes.choices:
        columns = residual, inputs.normal(tokens, parts, hidden), inputs.around_one(tokens, parts)

        def branch(values: Tensor, shares: Tensor) -> Branch | None:
            parts = shares.shape[1]
            return Branch(values.flatten(0, 1), shares if parts > 1 else None) if parts else None

        def run(count: Tensor, residual: Tensor, values: Tensor, shares: Tensor) -> Tensor:
            y = kernels.add_norm(residual, branch(values, shares), 0.7, weight, 1e-6, count)
            return torch.cat([residual, y.float()], 1)

        expected = torch.cat(norm.add_norm(residual, branch(*columns[1:]), 0.7, weight, 1e-6), 1)
        yield _across_batches(f"norm of {parts} rows", run, columns, expected, sizes)


def check_embedding(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    table, tables = inputs.normal(100, sizes.hidden), inputs.tables(2, 128)
    tables.last_tokens.fill_(7)
    batch = inputs.batch(tables, [(1, 70, 1)], [(0, 0, 80)], 1)
    batch.token_ids.copy_(inputs.below(100, 81))[0] = FEEDBACK
    actual, history = kernels.embed(table, 12.0, batch), tables.history.clone()
    error = worst_error(actual, embedding.embed(table, 12.0, batch))
    yield Result("embedding", error, 0.0, same_bits(history, tables.history))
    tokens = inputs.below(100, 9)
    rows = kernels.gather(table, Reads(inputs.ints([9]), tokens, tokens, tokens, tokens))
    yield Result("gather", worst_error(rows, table[tokens]), 0.0, True)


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
        turn, scale = inputs.rope(end, dim, normed=dim > 64, gated=gated), dim**-0.5
        batch = inputs.batch(tables, generated, prompts, group, width=12)
        qkv = plain = inputs.normal(len(batch.rows), (heads + 2 * kv_heads) * dim)
        gates = inputs.normal(len(qkv), heads, dim)
        if gated:
            paired = torch.stack([plain[:, : heads * dim].view_as(gates), gates], 2)
            qkv = torch.cat([paired.flatten(1), plain[:, heads * dim :]], 1)
        theirs = cache._replace(keys=cache.keys.clone(), values=cache.values.clone())
        whole = kernels.self_attend(qkv, turn, cache, scale, batch)
        queries = rope.rope_and_store(plain, turn.norms, turn.eps, turn.rotations, theirs, batch)
        expected = attention.attend(queries, cache, scale, batch)
        expected *= gates.float().sigmoid().flatten(1) if gated else 1
        stored = torch.stack([pool.view(torch.uint8) for pool in cache[:2]])

        same = []
        for first, *spans in pieces:
            piece = inputs.batch(tables, spans[0], spans[1], group, width=32)
            pages, offsets = piece.slots // PAGE_TOKENS, piece.slots % PAGE_TOKENS
            for pool in cache[:2]:  # NaN, so each piece must cache its own tokens again
                pool.view(torch.uint8)[pages, :, offsets] = 255
            place = slice(first, first + len(piece.rows))
            alone = kernels.self_attend(qkv[place], turn, cache, scale, piece)
            same.append(same_bits(alone, whole[place]))

        name = f"{heads}/{kv_heads} x {dim} {'bf16' if dtype == torch.bfloat16 else 'fp8'}"
        name += ", gated" if gated else ""
        pools = zip(cache[:2], theirs[:2], strict=True)
        yield Result(
            f"rope and cache {name}",
            max(worst_error(a.flatten(0, 2), b.flatten(0, 2)) for a, b in pools),
            _BF16_ERROR if dtype == torch.bfloat16 else _E4M3_ERROR,
            all(map(same_bits, cache[:2], stored[:2])),
        )
        for kind, place, kept in (
            ("decode", slice(first_prompt), same[:3]),
            ("prefill", slice(first_prompt, None), same[3:]),
        ):
            error = worst_error(whole[place], expected[place])
            yield Result(f"{kind} attention {name}", error, _BF16_ERROR, all(kept))


def check_delta_net(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    """One request, whole and then in pieces. Its prompt ends two tokens into a chunk."""
    prompt, drafts = min(sizes.context, 1100) // 128 * 64 + 2, 9
    verified = (3, 0), (0, 3), (9, 0), (1, 2), (0, 0), (2, 1)  # right drafts, and then wrong ones
    total = prompt + sum(1 + right for right, _ in verified)
    for key_heads, value_heads in sizes.delta_heads:
        heads = {"key_heads": key_heads, "value_heads": value_heads}
        shape = DeltaShape(layers=(0, 1), **heads, key_dim=128, value_dim=128, conv_width=4)
        weights, states = inputs.delta_weights(shape), inputs.states(shape, 3, drafts)
        widths = [shape.channels + shape.values, 2 * value_heads]
        x = inputs.normal(total, sum(widths) + -sum(widths) % 8)

        def run(tokens: Tensor, generated: list[Span], prompts: list[Span], **more: Any) -> Tensor:
            lists = inputs.state_lists(states, drafts, generated, prompts, **more)  # noqa: B023
            both = tokens[:, : sum(widths)].split(widths, 1)  # noqa: B023
            return kernels.delta_net(both[0], both[1], weights, 1, lists)  # noqa: B023

        # As after a preemption, beside another request, and with a snapshot into table 2.
        rolled = torch.cat([x[prompt:], x[:prompt], x[:1]])
        spans = [(0, prompt, total - prompt)], [(0, 0, prompt), (1, 0, 1)]
        whole = run(rolled, *spans, snapshots=[(0, 64, 2)])[:total].roll(prompt, 0)
        cuts = 0, 64, prompt - 2, prompt
        pieces = [run(x[a:b], [], [(1, a, b - a)]) for a, b in itertools.pairwise(cuts)]
        resumed = run(x[64:prompt], [], [(2, 64, prompt - 64)])
        start, replayed = prompt, 0
        for right, wrong in verified:
            tokens = torch.cat([x[start : start + 1 + right], x[:wrong]])
            out = run(tokens, [(1, start, len(tokens))], [], replayed=replayed)
            pieces.append(out[: 1 + right])
            start, replayed = start + 1 + right, right

        expected = delta.delta_net(x[:, : widths[0]], x[:, widths[0] : sum(widths)], weights)
        stepped, kept = torch.cat(pieces), same_bits(resumed, whole[64:prompt])
        for kind, place in ("prefill", slice(prompt)), ("decode", slice(prompt, None)):
            error, same = (
                worst_error(whole[place], expected[place]),
                same_bits(stepped[place], whole[place]),
            )
            name = f"{kind} delta net {value_heads}/{key_heads}"
            yield Result(name, error, _CHUNKED_ERROR, same and kept)


def check_sampling(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    reads, prompt, rng = sizes.batches[-2] // 8 + 6, 60, random.Random(0)
    logits = inputs.normal(reads, -(-sizes.vocab // 4) * 4, dtype=torch.float32).mul(8)
    logits = logits[:, : sizes.vocab]
    likely = logits.topk(10).indices.tolist()
    pasts = [rng.choices(tokens, k=8) for tokens in likely]
    requests = [_random_sampling(rng, tokens) for tokens in likely]
    tables = inputs.tables(reads, 128)
    past = inputs.batch(tables, [(row, prompt, 8) for row in range(reads)], [], 1)
    tables.history.view(-1)[past.slots] = inputs.ints(pasts).flatten()
    rows = inputs.ints(np.stack([encode_row(request, prompt) for request in requests]))

    def run(first: int) -> Samples:
        chosen = inputs.ints(range(first, reads))
        positions, targets = (torch.full_like(chosen, value) for value in (prompt + 7, SAMPLE))
        out = Samples(*(tensor.zero_() for tensor in Samples.empty(len(chosen), inputs.device)))
        batch = Reads(inputs.ints([len(chosen)]), chosen, chosen, positions, targets)
        kernels.sample(logits[first:], 2.0, rows, batch, tables, out)
        return out

    whole, alone = run(0), run(reads - 1)
    same = all(same_bits(a, b[-1:]) for a, b in zip(alone, whole, strict=True))
    tokens = [
        sampling.draw(row / 2, request, before, prompt + 8)
        for row, request, before in zip(logits, requests, pasts, strict=True)
    ]
    wrong = whole.tokens.tolist() != tokens or tables.last_tokens.tolist() != tokens
    yield Result(
        "sampling, tokens", float(wrong or whole.top_ids[:, :10].tolist() != likely), 0, same
    )
    ids = [
        [token, *top, *r.probe_ids] for token, top, r in zip(tokens, likely, requests, strict=True)
    ]
    expected = (logits.double() / 2).log_softmax(1).gather(1, inputs.ints(ids).long())
    actual = whole.logprobs[:, None], whole.top_logprobs[:, :10], whole.probe_logprobs[:, :2]
    yield Result(
        "sampling, logprobs", worst_error(torch.cat(actual, 1), expected), _FP32_ERROR, same
    )


def _random_sampling(rng: random.Random, likely: list[int]) -> Sampling:
    plain = rng.random() < 0.4
    return Sampling(
        temperature=rng.choice([0, 0.5, 1, 3]),
        top_k=rng.choice([0, 0, 3, 50]),
        top_p=rng.choice([1, 0.9, 0.3]),
        min_p=rng.choice([0, 0, 0.05]),
        repetition_penalty=1 if plain else rng.choice([1, 1.5]),
        frequency_penalty=0 if plain else 0.5,
        presence_penalty=0 if plain else -0.25,
        logit_bias=() if plain else ((likely[0], -100), (likely[5], 2)),
        min_new_tokens=8 if plain else 9,
        stop_ids=tuple(likely[1:3]),
        seed=rng.getrandbits(64),
        top_logprobs=10,
        probe_ids=(0, likely[3]),
    )


CHECKS = (
    check_dense,
    check_long_router,
    check_experts,
    check_routing,
    check_special_routing,
    check_shared_expert,
    check_norm,
    check_embedding,
    check_attention,
    check_delta_net,
    check_sampling,
)
