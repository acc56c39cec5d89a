"""The list of all checks, and those of the norm, the embedding and sampling.

A check yields `Result`s: its kernel's error, and whether a token's bits depend on its batch.
"""

import random
from collections.abc import Callable, Iterator

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from redline.kernels.batch import BlockOutput, LogitsIndices
from redline.kernels.gpu import GpuKernels
from redline.kernels.ops.embedding import reference as embedding
from redline.kernels.ops.norm import reference as norm
from redline.kernels.ops.sampling import reference as sampling
from redline.kernels.sampling_rows import Samples, encode_row
from redline.kernels.selftest import (
    attention,
    fp8_prompts,
    gemms,
    images,
    qwen4,
    ranks,
    sparse,
    speculation,
)
from redline.kernels.selftest.inputs import Inputs
from redline.kernels.selftest.results import (
    FP32_ERROR,
    Result,
    Sizes,
    across_batches,
    same_bits,
    worst_error,
)
from redline.spec.sampling import Sampling, mask_words
from redline.spec.shape import ModelShape
from redline.spec.step import FEEDBACK, SAMPLE

Check = Callable[[GpuKernels, Inputs, Sizes], Iterator[Result]]


def check_norm(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    tokens, hidden = sizes.batches[-1], sizes.hidden
    residual, weight = inputs.normal(tokens, hidden, dtype=torch.float32), inputs.around_one(hidden)
    for parts in 0, 1, sizes.choices:
        columns = residual, inputs.normal(tokens, parts, hidden), inputs.around_one(tokens, parts)

        def branch(values: Tensor, factors: Tensor) -> BlockOutput | None:
            parts = factors.shape[1]
            return (
                BlockOutput(values.flatten(0, 1), factors if parts > 1 else None) if parts else None
            )

        def run(count: Tensor, residual: Tensor, values: Tensor, factors: Tensor) -> Tensor:
            y = kernels.add_norm(residual, branch(values, factors), 0.7, weight, 1e-6, count)
            return torch.cat([residual, y.float()], 1)

        expected = torch.cat(norm.add_norm(residual, branch(*columns[1:]), 0.7, weight, 1e-6), 1)
        yield across_batches(f"norm of {parts} rows", run, columns, expected, sizes)


def check_embedding(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    table, tables = inputs.normal(100, sizes.hidden), inputs.tables(2, 128)
    tables.last_tokens.fill_(7)
    batch = inputs.batch(tables, [(1, 70, 1)], [(0, 0, 80)], 1)
    batch.token_ids.copy_(inputs.below(100, 81))[0] = FEEDBACK
    actual, history = kernels.embed(table, 12.0, batch), tables.history.clone()
    error = worst_error(actual, embedding.embed(table, 12.0, batch))
    yield Result("embedding", error, 0.0, same_bits(history, tables.history))
    tokens = inputs.below(100, 9)
    rows = kernels.gather(table, LogitsIndices(inputs.ints([9]), tokens, tokens, tokens, tokens))
    yield Result("gather", worst_error(rows, table[tokens]), 0.0, True)


def check_sampling(kernels: GpuKernels, inputs: Inputs, sizes: Sizes) -> Iterator[Result]:
    reads, prompt, rng = sizes.batches[-2] // 8 + 6, 60, random.Random(0)
    logits = inputs.normal(reads, -(-sizes.vocab // 4) * 4, dtype=torch.float32).mul(8)
    logits = logits[:, : sizes.vocab]
    likely = logits.topk(10).indices.tolist()
    pasts = [rng.choices(tokens, k=8) for tokens in likely]
    requests = [_random_sampling(rng, tokens) for tokens in likely]
    requests[1::2] = [replace(request, grammar="any") for request in requests[1::2]]
    words = np.random.default_rng(0).integers(-(2**31), 2**31, (3, reads, mask_words(sizes.vocab)))
    # Each mask allows an eighth of the tokens.
    masks = inputs.ints(np.bitwise_and.reduce(words).astype(np.int32))
    tables = inputs.tables(reads, 128)
    past = inputs.batch(tables, [(row, prompt, 8) for row in range(reads)], [], 1)
    tables.history.view(-1)[past.slots] = inputs.ints(pasts).flatten()
    rows = inputs.ints(np.stack([encode_row(request, prompt) for request in requests]))

    def run(first: int) -> Samples:
        chosen = inputs.ints(range(first, reads))
        positions, targets = (torch.full_like(chosen, value) for value in (prompt + 7, SAMPLE))
        out = Samples(*(tensor.zero_() for tensor in Samples.empty(len(chosen), inputs.device)))
        batch = LogitsIndices(inputs.ints([len(chosen)]), chosen, chosen, positions, targets)
        kernels.sample(logits[first:], 2.0, rows, batch, tables, out, masks[first:])
        return out

    whole, alone = run(0), run(reads - 1)
    same = all(same_bits(a, b[-1:]) for a, b in zip(alone, whole, strict=True))
    tokens = [
        sampling.sample(row / 2, request, before, prompt + 8, mask)
        for row, request, before, mask in zip(logits, requests, pasts, masks, strict=True)
    ]
    wrong = whole.tokens.tolist() != tokens or tables.last_tokens.tolist() != tokens
    yield Result(
        "sampling, tokens", float(wrong or whole.top_ids[:, :10].tolist() != likely), 0, same
    )
    bits = [
        int(mask[at // 32]) >> at % 32 & 1
        for mask, at in zip(masks, whole.tokens.tolist(), strict=True)
    ]
    yield Result("sampling, masks", float(not all(bits[1::2])), 0, same)
    ids = [
        [token, *top, *r.probe_ids] for token, top, r in zip(tokens, likely, requests, strict=True)
    ]
    expected = (logits.double() / 2).log_softmax(1).gather(1, inputs.ints(ids).long())
    actual = whole.logprobs[:, None], whole.top_logprobs[:, :10], whole.probe_logprobs[:, :2]
    yield Result(
        "sampling, logprobs", worst_error(torch.cat(actual, 1), expected), FP32_ERROR, same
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


CHECKS: tuple[Check, ...] = (
    gemms.check_dense,
    gemms.check_split_k_router,
    gemms.check_split_k_output,
    gemms.check_experts,
    gemms.check_other_formats,
    fp8_prompts.check_fp8_prompts,
    gemms.check_routing,
    gemms.check_oea,
    gemms.check_shared_expert,
    check_norm,
    ranks.check_sums,
    ranks.check_held_experts,
    ranks.check_candidates,
    check_embedding,
    attention.check_attention,
    images.check_images,
    attention.check_delta_net,
    attention.check_kda,
    check_sampling,
    speculation.check_drafts,
    sparse.check_sparse_attention,
    sparse.check_hyper_connections,
    sparse.check_moe_variants,
    qwen4.check_gated_residual,
    qwen4.check_block_index,
    qwen4.check_picked_attention,
    qwen4.check_ngrams,
)


def checks_for(shape: ModelShape) -> list[Check]:
    """Leaves out the checks that are only for other families, formats or inputs."""
    of_qwen4 = [check for check in CHECKS if check.__module__ == qwen4.__name__]
    is_needed = dict.fromkeys(of_qwen4, shape.family.startswith("qwen4")) | {
        attention.check_kda: shape.family == "glm5_next",
        fp8_prompts.check_fp8_prompts: shape.fp8_prompts,
        images.check_images: shape.uses_vision,
        gemms.check_other_formats: bool(shape.declared_formats & set(gemms.OTHER_FORMATS)),
    }
    return [check for check in CHECKS if is_needed.get(check, True)]
