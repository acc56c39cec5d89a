"""Qwen3.5 and speculation on the GPU's kernels: on a card, and more briefly on the emulator.

No drafter is scripted. The probes are held to a few tokens, so that they repeat themselves and
random weights guess right about half the time.
"""

import statistics

import pytest

import redline
from redline.engine.launch import prepare
from redline.spec.cost.memory import state_pages
from redline.spec.settings import resolve
from redline.worker.gpu import speculation as gpu_speculation
from tests.engine.test_exactness import (
    CROWD,
    GREEDY,
    SEEDED,
    assert_same_bits,
    generate,
    request,
)
from tests.engine.test_hybrid import DENSE_HYBRID, HYBRID, cases_of
from tests.kernels.gpu_kernels import open_kernels
from tests.worker.gpu.nan_cache import NanCacheWorker
from tests.worker.gpu.test_worker import BF16_LOGPROB_ERROR

FEW = {"logit_bias": {"7": 100, "70": 100, "170": 100}}
HOT = {"temperature": 6.0}
PROBES = [
    request(60, 280, SEEDED | FEW, 1),
    request(70, 280, GREEDY | FEW, 2),
    request(65, 280, HOT, 3),
    request(1, 8, GREEDY, 6),
    request(128, 6, HOT | FEW, 4),
    request(555, 12, SEEDED | FEW, 5),
]
COMMON = {"device": "cuda", "context_length": 640, "max_total_tokens": 65536}
OFF = {"disable_radix_cache": True, "disable_overlap_schedule": True, "disable_cuda_graph": True}
OFF["speculative_algorithm"] = "NONE"
CASES = [
    (HYBRID, "NONE", {}),
    (HYBRID, "NGRAM", {}),
    (HYBRID, "NEXTN", {}),
    (
        HYBRID,
        "NEXTN",
        {"load_format": "dummy", "quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"},
    ),
    (DENSE_HYBRID, "NONE", {}),
    (DENSE_HYBRID, "NEXTN", {}),
    ("granitemoe", "NGRAM", {}),
]
pytestmark = pytest.mark.usefixtures("full_depth")


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    """Settings that serve on the GPU's kernels."""
    if request.param == "cuda":
        return COMMON

    kernels = open_kernels(request.param, request.config)
    monkeypatch.setattr("redline.worker.start._open_device", lambda _: (kernels, NanCacheWorker))
    settle = resolve.settle_speculation  # it rounds the head's cache only for a real card
    monkeypatch.setattr(
        resolve, "settle_speculation", lambda *given: settle(*given).with_rounded_draft_cache()
    )
    small = {"chunked_prefill_size": 64, "max_running_requests": 2, "max_total_tokens": 8192}
    return COMMON | small | {"device": "cpu"}


@pytest.mark.parametrize(
    "family",
    [HYBRID, *(pytest.param(each, marks=pytest.mark.slow) for each in (DENSE_HYBRID, "qwen4_exp"))],
)
def test_logprobs_and_the_heads_drafts_are_transformers(gpu, tiny_model, monkeypatch, family):
    drafts, draft = [], gpu_speculation.GpuSpeculation.draft

    def record(self, step):
        draft_slots = draft(self, step)
        if draft_slots.max(initial=1) > 1:
            drafts.append(int(self._samples.tokens[0]))
        return draft_slots

    monkeypatch.setattr(gpu_speculation.GpuSpeculation, "draft", record)
    folder, real = tiny_model(family), gpu["device"] == "cuda"
    settings = {"speculative_algorithm": "NEXTN", "speculative_num_steps": 1}
    errors, agreed = [], []
    with redline.Engine(folder, disable_overlap_schedule=True, **settings, **gpu) as engine:
        for case in cases_of(folder)[: None if real else 2]:
            drafts.clear()
            greedy = GREEDY | {"max_new_tokens": 12 if real else 8, "ignore_eos": True}
            [reply] = generate(engine, [(case["prompt_ids"], greedy)], score_prompts=False)
            entries = reply["output_token_logprobs"]
            for i, (logprob, token, _) in enumerate(entries):
                if token != case["output_ids"][i]:
                    break  # a close call, which bf16 decided the other way
                errors.append(abs(logprob - case["logprobs"][i]))
                if i < len(drafts) and not reply["spec_accept_rate"]:
                    agreed.append(drafts[i] == case["mtp_ids"][i])
    # transformers in bf16 is as far off, and at a few positions also routes to another expert.
    assert statistics.median(errors) < BF16_LOGPROB_ERROR
    assert len(agreed) >= (15 if real else 3) and sum(agreed) >= 0.7 * len(agreed)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["NEXTN", "NGRAM"])
def test_drafts_across_a_page_change_no_bit(gpu, tiny_model, algorithm):
    prompt, sampling = request(3, 9, HOT | {"logit_bias": {"7": 100, "70": 100}}, 1)
    requests = [(prompt, sampling), ([7, 70, 7] * 20, sampling | {"sampling_seed": 5})]

    def replies(**settings):
        with redline.Engine(tiny_model(HYBRID), **settings, **gpu) as engine:
            return generate(engine, requests, score_prompts=False)

    drafted = replies(speculative_algorithm=algorithm, speculative_num_steps=3)
    assert_same_bits(drafted, replies(speculative_algorithm="NONE"), ["output"])
    assert 0 < sum(reply["spec_accept_rate"] for reply in drafted) < 2


def test_one_request_copies_while_the_head_drafts_for_another(gpu, tiny_model):
    """The first request can only go on repeating itself, and the second never does.

    Its sampling noise, which the head shares, decides its tokens.
    """
    only_seven = GREEDY | {"logit_bias": {"7": 100}}
    requests = [([7] * 12, request(1, 11, only_seven, 1)[1]), request(3, 5, {"temperature": 99}, 2)]

    settings = gpu | {"speculative_algorithm": "NEXTN", "speculative_num_steps": 4}
    with redline.Engine(tiny_model(HYBRID), **settings) as engine:
        replies = generate(engine, requests, score_prompts=False)
    assert [reply["spec_accept_length"] for reply in replies] == [5, 4]
    with redline.Engine(tiny_model(HYBRID), speculative_algorithm="NONE", **gpu) as engine:
        assert_same_bits(replies, generate(engine, requests, score_prompts=False), ["output"])


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "algorithm", "model"), CASES)
def test_crowds_hits_aborts_preemption_and_drafts_change_no_bit(
    tiny_model, family, algorithm, model
):
    folder = tiny_model(family)
    with redline.Engine(folder, max_running_requests=1, **OFF, **model, **COMMON) as engine:
        alone = generate(engine, PROBES, score_prompts=True)
    settings = COMMON | model | {"speculative_algorithm": algorithm, "speculative_num_steps": 4}
    settings["max_total_tokens"] = 2**18  # the crowd's recurrent states must evict no prefix
    with redline.Engine(
        folder, max_running_requests=80, chunked_prefill_size=256, **settings
    ) as engine:
        abandoned = engine.generate(
            input_ids=PROBES[0][0], sampling_params=PROBES[0][1], stream=True
        )
        next(abandoned), next(abandoned)
        abandoned.close()
        replies = generate(engine, [*CROWD[:32], *PROBES, *CROWD[32:]], score_prompts=True)[32:-32]
        assert_same_bits(replies, alone)
        warm = generate(engine, PROBES[-2:], score_prompts=False)
        assert [reply["cached_tokens"] for reply in warm] == [64, 512]
        assert_same_bits(warm, alone[-2:], ["output"])
    if algorithm != "NONE":
        rates = [reply["spec_accept_rate"] for reply in replies[:3]]
        assert 0 < rates[0] < 1 and rates[1] > 0, rates
        assert algorithm == "NGRAM" or 0.2 < rates[2] < 1, rates

    launch = prepare({"model_path": str(folder), **settings})
    tight = 64 * (10 + 3 * state_pages(launch.shape, launch.settings.kv_cache_dtype))
    settings |= {"max_total_tokens": tight, "chunked_prefill_size": 64}
    with redline.Engine(folder, **settings) as engine:
        replies = generate(engine, PROBES, score_prompts=True)
    assert_same_bits(replies, alone)
    assert sum(reply["num_retractions"] for reply in replies) > 0


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", ["NEXTN", "NGRAM"])
def test_drafts_change_no_bit_where_attention_splits_anew(tiny_model, algorithm):
    """From position 4,096 a split is longer, so there are fewer of them."""
    requests = [request(length, 60, HOT | FEW, length) for length in (4060, 4070, 100)]
    settings = COMMON | {"context_length": 4224, "max_running_requests": 4}
    settings["json_model_override_args"] = '{"max_position_embeddings": 4224}'

    def replies(**more):
        with redline.Engine(tiny_model(HYBRID), **more, **settings) as engine:
            return generate(engine, requests, score_prompts=False)

    assert_same_bits(
        replies(speculative_algorithm=algorithm), replies(speculative_algorithm="NONE"), ["output"]
    )
