import random

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from transformers.generation import logits_process

from redline.kernels.ops.sampling import reference
from redline.kernels.sampling_rows import encode_row
from redline.spec.sampling import MAX_PROBES, MAX_TOP_LOGPROBS, Sampling
from redline.spec.step import NOT_FINITE, SAMPLE
from tests.kernels import cases

PROMPT = 60  # tokens, so that generated ones soon cross into another page
TRUNCATIONS = [
    {},
    {"top_k": 7},
    {"top_p": 0.8},
    {"min_p": 0.1},
    {"top_k": 12, "top_p": 0.9, "min_p": 0.02},
]


def sample(kernels, logits, samplings, generated=None, targets=None, divisor=1.0, masks=None):
    """One read per row, after that row's generated tokens. Every prompt token is 0."""
    generated = generated or [[] for _ in samplings]
    tables = cases.tables(kernels, len(samplings), 128)
    tables.last_tokens.fill_(-7)
    spans = [(row, PROMPT, len(tokens)) for row, tokens in enumerate(generated)]
    past = cases.batch(kernels, tables, spans, [token for row in generated for token in row])
    tables.history.view(-1)[past.slots] = past.token_ids
    rows = cases.ints(kernels, np.stack([encode_row(sampling, PROMPT) for sampling in samplings]))
    positions = [PROMPT + len(tokens) - 1 for tokens in generated]
    reads = cases.reads(kernels, range(len(rows)), positions, targets or [SAMPLE] * len(rows))
    out = cases.samples(kernels, len(rows))
    kernels.sample(logits.to(kernels.device), divisor, rows, reads, tables, out, masks)
    return out._make(tensor.cpu() for tensor in out), tables.last_tokens.tolist()


def draw_many(kernels, logits, sampling, count):
    """The tokens sampled at `count` consecutive positions of one request."""
    reads = cases.reads(kernels, [0] * count, range(count), [SAMPLE] * count)
    rows, out = cases.ints(kernels, encode_row(sampling, 1)[None]), cases.samples(kernels, count)
    logits = logits.repeat(count, 1).to(kernels.device)
    kernels.sample(logits, 1.0, rows, reads, cases.tables(kernels, 1, count), out)
    return out.tokens.cpu()


def random_requests(seed, count, vocab, tied):
    rng = random.Random(seed)
    logits = cases.normal(seed, count, vocab) * 4
    logits = logits.round() if tied else logits
    samplings, generated = [], []
    for row in logits:
        likely = [0, *(token for token in row.topk(12).indices.tolist() if token)]
        generated.append(rng.choices(likely, k=rng.choice([0, 1, 3, 20])))
        sampling = Sampling(
            temperature=rng.choice([0, 0.3, 1, 1, 2.5]),
            top_k=rng.choice([0, 0, 1, 3, 50, vocab + 5]),
            top_p=rng.choice([1, 1, 0.95, 0.55, 0.01]),
            min_p=rng.choice([0, 0, 0.05, 1]),
            repetition_penalty=rng.choice([1, 1, 0.5, 2]),
            frequency_penalty=rng.choice([0, 0, 0.5, -0.25]),
            presence_penalty=rng.choice([0, 0, 1.5, -1]),
            logit_bias=tuple((token, rng.choice([-100, 2])) for token in rng.sample(likely, 2)),
            min_new_tokens=rng.choice([0, 1, 3, 4]),
            stop_ids=tuple(rng.sample(likely, 5)),
            seed=rng.getrandbits(64),
            top_logprobs=3,
        )
        samplings.append(sampling)
    return logits, samplings, generated


@pytest.mark.parametrize(("count", "vocab"), [(400, 37), (300, 1000), (24, 49155)])
@pytest.mark.parametrize("tied", [False, True])
def test_samples_match_the_reference(kernels, count, vocab, tied):
    logits, samplings, generated = random_requests(vocab, count, vocab, tied)
    out, last_tokens = sample(kernels, logits, samplings, generated, divisor=2.0)
    expected = [
        reference.sample(row / 2, sampling, tokens, PROMPT + len(tokens))
        for row, sampling, tokens in zip(logits, samplings, generated, strict=True)
    ]
    assert out.tokens.tolist() == last_tokens == expected
    raw = (logits.double() / 2).log_softmax(1)[range(count), expected].float()
    torch.testing.assert_close(out.logprobs, raw)


@pytest.mark.parametrize(("count", "vocab"), [(60, 37), (12, 5003)])
def test_a_masked_draw_is_that_of_logits_with_the_rest_removed(kernels, count, vocab):
    check_masked_draws(kernels, count, vocab)


def check_masked_draws(kernels, count, vocab):
    logits, samplings, generated = random_requests(1, count, vocab, tied=False)
    unadjusted = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
    samplings[::2] = [replace(each, logit_bias=(), **unadjusted) for each in samplings[::2]]
    rng = np.random.default_rng(vocab)
    allowed = rng.random((count, -(-vocab // 32) * 32)) < rng.choice(
        [0, 0.02, 0.5, 0.9], (count, 1)
    )
    allowed[:, vocab - 1] = True
    masks = cases.ints(kernels, np.packbits(allowed, 1, bitorder="little").view(np.int32))
    samplings = [
        replace(each, grammar="any", min_new_tokens=0) if row % 3 else each
        for row, each in enumerate(samplings)
    ]
    out, _ = sample(kernels, logits, samplings, generated, masks=masks)
    allowed[::3] = True  # a row without a grammar ignores its mask
    removed = logits.masked_fill(torch.from_numpy(~allowed[:, :vocab]), -torch.inf)
    expected = [
        reference.sample(row, sampling, tokens, PROMPT + len(tokens))
        for row, sampling, tokens in zip(removed, samplings, generated, strict=True)
    ]
    assert out.tokens.tolist() == expected
    exact = logits.double().log_softmax(1)[range(count), expected]
    torch.testing.assert_close(out.logprobs.double(), exact, rtol=0, atol=1e-5)


def test_a_read_gets_the_same_bits_in_any_batch(kernels):
    logits, samplings, generated = random_requests(0, 65, 3001, tied=False)
    whole, _ = sample(kernels, logits, samplings, generated)
    for row in range(0, 65, 4):
        alone, _ = sample(kernels, logits[[row]], [samplings[row]], [generated[row]])
        for actual, expected in zip(alone, whole, strict=True):
            cases.assert_same_bits(actual, expected[[row]])


@pytest.mark.parametrize("vocab", [20, 49155])
@pytest.mark.parametrize("tied", [False, True])
def test_scores_are_the_models_own(kernels, vocab, tied):
    logits = cases.normal(0, 1, vocab) * 12
    logits = logits.round() if tied else logits
    probes = tuple(random.Random(0).choices(range(vocab), k=MAX_PROBES))
    sampling = Sampling(
        temperature=0.5, logit_bias=((3, 50.0),), top_logprobs=MAX_TOP_LOGPROBS, probe_ids=probes
    )
    out, last_tokens = sample(kernels, logits, [sampling], targets=[3], divisor=4.0)
    logprobs = reference.logprobs(logits[0] / 4)
    top = logits[0].argsort(descending=True, stable=True)[:64].int()
    assert (out.tokens.tolist(), last_tokens) == ([3], [-7])
    assert out.top_ids[0, : len(top)].tolist() == top.tolist()
    torch.testing.assert_close(out.logprobs[0], logprobs[3])
    torch.testing.assert_close(out.top_logprobs[0, : len(top)], logprobs[top])
    torch.testing.assert_close(out.probe_logprobs[0], logprobs[list(probes)])


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_logit_that_is_not_finite_fails_only_its_read(kernels, value):
    logits = cases.normal(0, 2, 1001)
    logits[0, -1] = value
    out, last_tokens = sample(kernels, logits, [Sampling(), Sampling(temperature=0)])
    best = int(logits[1].argmax())
    assert (out.tokens.tolist(), last_tokens) == ([NOT_FINITE, best], [0, best])


@pytest.mark.parametrize("extreme", [{"temperature": 1e-38}, {"top_p": 1e-30}, {"min_p": 1.0}])
def test_extreme_parameters_leave_the_best_token(kernels, extreme):
    logits = cases.normal(0, 300) * 10
    assert set(draw_many(kernels, logits, Sampling(**extreme), 50).tolist()) == {
        int(logits.argmax())
    }


@pytest.mark.parametrize("cut", [{"top_k": 3}, {"top_p": 0.375}])
def test_ties_at_the_cut_go_to_the_lower_ids(kernels, cut):
    assert set(draw_many(kernels, torch.ones(8), Sampling(**cut), 200).tolist()) == {0, 1, 2}


def transformers_probabilities(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    """Each processor judges the same distribution, where transformers would chain them."""
    scaled = logits_process.TemperatureLogitsWarper(temperature)(None, logits[None].double())
    sm_count = (
        logits_process.TopKLogitsWarper(top_k or len(logits)),
        logits_process.TopPLogitsWarper(top_p),
        logits_process.MinPLogitsWarper(min_p),
    )
    return torch.cat([processor(None, scaled) for processor in sm_count]).amin(0).softmax(0)


@pytest.mark.parametrize("truncation", TRUNCATIONS, ids=str)
def test_the_reference_allows_what_transformers_allows(truncation):
    for seed in range(20):
        logits = cases.normal(seed, 500) * 3
        allowed = reference.allowed(logits.double() / 0.7, Sampling(**truncation))
        assert torch.equal(allowed, transformers_probabilities(logits, 0.7, **truncation) > 0)


def test_the_reference_penalizes_repetition_as_transformers_does():
    logits, generated = cases.normal(0, 50).double(), [3, 4, 4, 9, 20, 31]
    processor = logits_process.RepetitionPenaltyLogitsProcessor(1.5)
    expected = processor(torch.tensor([generated]), logits[None])[0]
    actual = reference.adjust(logits, Sampling(repetition_penalty=1.5), generated)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("truncation", TRUNCATIONS, ids=str)
def test_samples_follow_the_truncated_softmax(kernels, truncation):
    logits, draws = cases.normal(0, 40), 20_000
    tokens = draw_many(kernels, logits, Sampling(temperature=0.8, seed=5, **truncation), draws)
    observed = torch.bincount(tokens, minlength=40)
    expected = transformers_probabilities(logits, 0.8, **truncation) * draws
    allowed = expected > 0
    assert torch.equal(observed > 0, allowed)
    chi_square = ((observed - expected)[allowed] ** 2 / expected[allowed]).sum()
    p_value = torch.special.gammaincc((allowed.sum() - 1) / 2, chi_square / 2)
    assert p_value > 1e-3
