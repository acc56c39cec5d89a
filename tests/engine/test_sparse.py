"""GLM-5, GLM-5.3-Flash, DeepSeek-V4 and Qwen4, through the whole engine on the CPU."""

import numpy as np
import pytest

import redline
from redline.engine.launch import prepare
from redline.models.decoder import Decoder
from redline.spec.cost.memory import state_pages
from tests.engine.test_exactness import CROWD, GREEDY, PROBES, assert_same_bits, generate, request
from tests.engine.test_hybrid import COMMON, answer, cases_of, script_drafts

GLM, GLM_FLASH, DEEPSEEK, QWEN4 = "glm_moe_dsa", "glm5_next", "deepseek_v4", "qwen4_exp"
OFF = {"disable_radix_cache": True, "disable_overlap_schedule": True, "max_running_requests": 1}
each_family = pytest.mark.parametrize(
    "family", [GLM, pytest.param(GLM_FLASH, marks=pytest.mark.slow), DEEPSEEK]
)


@pytest.fixture
def first_drafts(monkeypatch, full_depth):
    """With one request and one draft a step: its best token and that one's logprob, by position."""
    seen, draft = {}, Decoder.draft

    def record(self, hidden, batch, caches):
        out = draft(self, hidden, batch, caches)
        logprob, token = self.logits(out, batch.count, drafted=True).log_softmax(1).max(1)
        seen[int(batch.positions) + 1] = int(token), float(logprob)
        return out

    monkeypatch.setattr(Decoder, "draft", record)
    return seen


@pytest.mark.parametrize("family", [GLM, GLM_FLASH, DEEPSEEK, QWEN4])
def test_tokens_logprobs_and_the_mtp_heads_are_transformers(tiny_model, first_drafts, family):
    """Prompts outgrow the indexer's top-k, and one decodes across the end of a block of 128."""
    folder = tiny_model(family)
    settings = {"speculative_algorithm": "NEXTN", "speculative_num_steps": 1}
    with redline.Engine(
        folder, dtype="float32", chunked_prefill_size=64, **settings, **OFF, **COMMON
    ) as engine:
        for case in cases_of(folder):
            first_drafts.clear()
            logprobs, tokens = answer(engine, case)
            assert tokens == case["output_ids"]
            assert logprobs == pytest.approx(case["logprobs"], abs=1e-3)
            assert len(first_drafts) >= 8
            for position, (token, logprob) in first_drafts.items():
                at = position - len(case["prompt_ids"])
                assert token == case["mtp_ids"][at]
                assert logprob == pytest.approx(case["mtp_logprobs"][at], abs=1e-3)


@pytest.mark.parametrize(
    ("family", "cache", "algorithm"),
    [
        pytest.param(GLM, "bf16", "NGRAM", marks=pytest.mark.slow),
        (GLM, "fp8_e4m3", "NEXTN"),
        pytest.param(DEEPSEEK, "fp8_e4m3", "NGRAM", marks=pytest.mark.slow),
        (DEEPSEEK, "bf16", "NEXTN"),
        pytest.param(GLM_FLASH, "bf16", "NGRAM", marks=pytest.mark.slow),
        pytest.param(GLM_FLASH, "fp8_e4m3", "NEXTN", marks=pytest.mark.slow),
        pytest.param(QWEN4, "bf16", "NGRAM", marks=pytest.mark.slow),
        pytest.param(QWEN4, "fp8_e4m3", "NEXTN", marks=pytest.mark.slow),
    ],
)
def test_crowds_chunks_hits_preemption_and_drafts_change_no_bit(
    tiny_model, monkeypatch, full_depth, family, cache, algorithm
):
    folder, settings = (
        tiny_model(family),
        COMMON | {"kv_cache_dtype": cache, "max_total_tokens": 2**18},
    )
    with redline.Engine(
        folder, chunked_prefill_size=640, speculative_algorithm="NONE", **OFF, **settings
    ) as engine:
        alone = generate(engine, PROBES, score_prompts=True)
    script_drafts(monkeypatch, alone)
    steps = 3 if family == QWEN4 else 2
    settings |= {"speculative_algorithm": algorithm, "speculative_num_steps": steps}
    with redline.Engine(folder, **settings) as engine:
        replies = generate(engine, [*CROWD[:8], *PROBES, *CROWD[8:16]], score_prompts=True)[8:-8]
        assert_same_bits(replies, alone)
        warm = generate(engine, PROBES[-2:], score_prompts=False)
        assert [reply["cached_tokens"] for reply in warm] == [64 * (family != DEEPSEEK), 512]
        assert_same_bits(warm, alone[-2:], ["output"])
    assert all(reply["spec_verify_ct"] > 20 for reply in replies[:3])
    assert algorithm == "NEXTN" or all(0.2 < r["spec_accept_rate"] < 0.8 for r in replies[:3])

    shape = prepare({"model_path": str(folder), **settings}).shape
    tight = 64 * (10 + 3 * state_pages(shape, cache))
    settings |= {"max_total_tokens": tight, "chunked_prefill_size": 64}
    with redline.Engine(folder, **settings) as engine:
        replies = generate(engine, PROBES, score_prompts=True)
    assert sum(reply["num_retractions"] for reply in replies) > 0
    assert_same_bits(replies, alone)


def test_prompts_that_part_inside_a_block_of_128_share_none_of_it(tiny_model):
    stem, forks = request(300, 1, GREEDY, 0)[0], [127, 128, 129, 192, 200, 255, 256, 257, 300]
    tails = (request(20, 3, GREEDY, fork) for fork in forks)
    requests = [(stem[:fork] + tail, rest) for fork, (tail, rest) in zip(forks, tails, strict=True)]
    with redline.Engine(tiny_model(DEEPSEEK), **OFF, **COMMON) as engine:
        cold = generate(engine, requests, score_prompts=False)
    with redline.Engine(tiny_model(DEEPSEEK), chunked_prefill_size=192, **COMMON) as engine:
        assert_same_bits(generate(engine, requests, score_prompts=False), cold, ["output"])
        warm = generate(engine, requests, score_prompts=False)
    assert [reply["cached_tokens"] for reply in warm] == [128] * 5 + [256] * 4
    assert_same_bits(warm, cold, ["output"])


def test_a_snapshot_holds_the_mtp_heads_window_too(tiny_model, first_drafts):
    settings, drafts = {"speculative_algorithm": "NEXTN", "speculative_num_steps": 1}, []
    with redline.Engine(tiny_model(DEEPSEEK), **settings, **COMMON) as engine:
        for seed in 0, 1, 0:
            first_drafts.clear()
            [reply] = generate(engine, [request(140, 6, GREEDY, seed)], score_prompts=False)
            drafts.append(dict(first_drafts))
    assert reply["cached_tokens"] == 128 and drafts[0] == drafts[2] != drafts[1]


@each_family
@pytest.mark.parametrize(("cache", "bound"), [("bf16", 0.15), ("fp8_e4m3", 0.5)])
def test_a_narrow_cache_stays_close(tiny_model, family, cache, bound):
    case = cases_of(tiny_model(family))[0]
    with redline.Engine(tiny_model(family), kv_cache_dtype=cache, **COMMON) as engine:
        scored = case["prompt_ids"] + case["output_ids"], {"max_new_tokens": 1}
        [reply] = generate(engine, [scored], score_prompts=True)
    logprobs = [entry[0] for entry in reply["input_token_logprobs"][-12:]]
    assert 1e-4 < np.abs(np.subtract(logprobs, case["logprobs"])).mean() < bound
