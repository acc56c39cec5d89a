"""Ranks that exchange only candidates, or each sample some reads, get whole logits' bits."""

import random
from functools import partial

import pytest
import torch

import redline
from redline.kernels.sampling_rows import needs_all_logits
from redline.kernels.selftest.ranks import compare_candidates
from redline.spec.sampling import Sampling
from tests.engine.test_exactness import SEEDED, assert_same_bits, generate, request
from tests.kernels.gpu_kernels import REAL, open_kernels
from tests.parallel.test_gpu_ranks import SMALL, emulate
from tests.parallel.test_layouts import QWEN


@pytest.mark.slow
@pytest.mark.parametrize("card", ["emulated", REAL[0]])
@pytest.mark.parametrize(("vocab", "ranks"), [(9001, 2), (70, 8), (20_483, 4)])
def test_candidates_give_the_references_tokens(pytestconfig, card, vocab, ranks):
    """The last share overlaps the one before it, and with 70 tokens the last three are unused."""
    kernels, draw = open_kernels(card, pytestconfig), random.Random(vocab)
    logits = torch.randn(12, vocab + -vocab % 4, generator=torch.Generator().manual_seed(0))
    logits[::3] = logits[::3].round()  # ties
    logits[1, vocab - 1] = 30
    requests = [Sampling(temperature=draw.choice([0, 0.3, 1, 9]), seed=n) for n in range(10)]
    requests += Sampling(temperature=0, top_p=0.5, min_p=0.1), Sampling(top_k=1, stop_ids=(3,))
    assert not any(map(needs_all_logits, requests))
    result = compare_candidates(kernels, logits.to(kernels.device)[:, :vocab], requests, ranks)
    assert result.passed, result


@pytest.mark.parametrize(
    "fields",
    [
        {"top_k": 2},
        {"top_p": 0.99},
        {"min_p": 0.01},
        {"top_logprobs": 1},
        {"probe_ids": (0,)},
        {"grammar": "any"},
        {"logit_bias": ((0, 1.0),)},
        {"min_new_tokens": 1, "stop_ids": (0,)},
        {"repetition_penalty": 0.9},
        {"frequency_penalty": -1.0},
        {"presence_penalty": 1.0},
    ],
    ids=str,
)
def test_whatever_cuts_changes_or_lists_the_logits_needs_them_all(fields):
    assert needs_all_logits(Sampling(**fields))


@pytest.mark.slow
def test_every_way_to_sample_gives_a_server_the_same_bits(divisible, zygote, pytestconfig):
    """Three reads leave the second rank one, and the last steps leave it none."""
    settings = SMALL | {"device": "cpu", "tp_size": 2, "speculative_algorithm": "NONE"}
    plain = [request(3 + n, 2 + n, {"temperature": n}, n) for n in range(3)]
    others = [*plain[:1], request(4, 3, SEEDED, 1), request(5, 4, {"regex": "[ab]{9}"}, 2)]
    cache, answers = pytestconfig.cache.mkdir("emulator"), []
    for zygote.prepare in (partial(emulate, cache, latency) for latency in (640_000, 0)):
        with redline.Engine(divisible(QWEN), **settings, max_running_requests=4) as engine:
            answers.append(generate(engine, others, score_prompts=True))
            prompts, parameters = map(list, zip(*plain, strict=True))
            few = engine.generate(
                input_ids=prompts, sampling_params=parameters, return_logprob=True
            )
            whole = generate(engine, plain, score_prompts=False)  # it asks for top logprobs
        for a, b in zip(few, whole, strict=True):
            assert a["meta_info"]["output_token_logprobs"] == b["output_token_logprobs"]
    assert_same_bits(*answers)
