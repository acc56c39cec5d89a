"""The sparse families on the GPU's kernels: on a card, and more briefly on the emulator."""

import statistics

import pytest

import redline
from redline.engine.launch import prepare
from redline.spec.cost.memory import state_pages
from tests.engine.test_exactness import CROWD, assert_same_bits, generate, request
from tests.engine.test_gpu_speculation import COMMON, FEW, HOT, OFF, PROBES, gpu  # noqa: F401
from tests.engine.test_hybrid import cases_of
from tests.engine.test_sparse import DEEPSEEK, GLM, GLM_FLASH, each_family
from tests.worker.gpu.test_worker import BF16_LOGPROB_ERROR

pytestmark = pytest.mark.usefixtures("full_depth")


def assert_logprobs_are_transformers(folder, settings, cases):
    """Checks the median, since bf16 picks another entry or expert than fp32 at a few positions."""
    errors = []
    with redline.Engine(folder, **settings) as engine:
        for case in cases[: None if settings["device"] == "cuda" else 1]:
            scored = case["prompt_ids"] + case["output_ids"], {"max_new_tokens": 1}
            [reply] = generate(engine, [scored], score_prompts=True)
            found = reply["input_token_logprobs"][-len(case["logprobs"]) :]
            errors += [abs(a[0] - b) for a, b in zip(found, case["logprobs"], strict=True)]
    assert statistics.median(errors) < BF16_LOGPROB_ERROR, errors


@pytest.mark.slow
@each_family
def test_logprobs_are_transformers(gpu, tiny_model, family):  # noqa: F811
    assert_logprobs_are_transformers(tiny_model(family), gpu, cases_of(tiny_model(family)))


@pytest.mark.slow
@each_family
def test_the_heads_drafts_change_no_bit(gpu, tiny_model, family):  # noqa: F811
    requests = [request(length, 7, HOT | FEW, length) for length in (3, 30)]

    def replies(**settings):
        with redline.Engine(tiny_model(family), kv_cache_dtype="fp8_e4m3", **settings, **gpu) as e:
            return generate(e, requests, score_prompts=False)

    drafted = replies(speculative_algorithm="NEXTN")
    assert_same_bits(drafted, replies(speculative_algorithm="NONE"), ["output"])
    assert any(reply["spec_accept_rate"] for reply in drafted)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "cache", "algorithm"),
    [
        (GLM, "bf16", "NGRAM"),
        (GLM, "fp8_e4m3", "NEXTN"),
        (GLM_FLASH, "bf16", "NGRAM"),
        (GLM_FLASH, "fp8_e4m3", "NEXTN"),
        (DEEPSEEK, "fp8_e4m3", "NGRAM"),
        (DEEPSEEK, "bf16", "NEXTN"),
    ],
)
def test_graphs_crowds_hits_preemption_and_drafts_change_no_bit(
    tiny_model, family, cache, algorithm
):
    assert_serving_changes_no_bit(tiny_model(family), cache, algorithm)


def assert_serving_changes_no_bit(folder, cache, algorithm, **settings):
    """Compares plain answers with those under graphs, a crowd, a hit, preemption and drafts."""
    settings |= COMMON | {"kv_cache_dtype": cache, "max_total_tokens": 2**19}
    with redline.Engine(folder, max_running_requests=1, **OFF, **settings) as engine:
        alone = generate(engine, PROBES, score_prompts=True)
    settings |= {"speculative_algorithm": algorithm, "chunked_prefill_size": 256}
    with redline.Engine(folder, max_running_requests=80, **settings) as engine:
        replies = generate(engine, [*CROWD[:32], *PROBES, *CROWD[32:]], score_prompts=True)[32:-32]
        assert_same_bits(replies, alone)
        warm = generate(engine, PROBES[-1:], score_prompts=False)
        assert warm[0]["cached_tokens"] == 512
        assert_same_bits(warm, alone[-1:], ["output"])
    assert 0 < replies[0]["spec_accept_rate"] < 1

    launch = prepare({"model_path": str(folder), **settings})
    tight = 64 * (10 + 3 * state_pages(launch.shape, cache))
    with redline.Engine(folder, **settings | {"max_total_tokens": tight}) as engine:
        replies = generate(engine, PROBES, score_prompts=True)
    assert_same_bits(replies, alone)
    assert sum(reply["num_retractions"] for reply in replies) > 0
