"""Qwen3.8-Flash-Next on the GPU's kernels: on a card, and more briefly on the emulator."""

import json

import pytest

import redline
from redline.kernels.ops.attention import work
from tests.engine.test_exactness import assert_same_bits, generate, request
from tests.engine.test_gpu_sparse import (
    assert_logprobs_are_transformers,
    assert_serving_changes_no_bit,
)
from tests.engine.test_gpu_speculation import FEW, HOT, gpu  # noqa: F401
from tests.engine.test_hybrid import cases_of
from tests.engine.test_sparse import QWEN4

pytestmark = pytest.mark.usefixtures("full_depth")


@pytest.mark.slow
def test_logprobs_are_transformers(gpu, tiny_model):  # noqa: F811
    assert_logprobs_are_transformers(tiny_model(QWEN4), gpu, cases_of(tiny_model(QWEN4))[1:])


@pytest.mark.slow
def test_drafts_a_neighbour_and_a_prefix_hit_change_no_bit(gpu, tiny_model, monkeypatch):  # noqa: F811
    """Past a budget of 128, a token has one split or two, so drafts change the number of splits."""
    requests = [request(length, 12, HOT | FEW, length) for length in (127, 3)]
    settings = gpu | {"kv_cache_dtype": "fp8_e4m3", "context_length": 192}
    settings["json_model_override_args"] = json.dumps({"indexer_budget": 128})
    with redline.Engine(
        tiny_model(QWEN4), speculative_algorithm="NONE", **settings | {"max_running_requests": 1}
    ) as engine:
        plain = generate(engine, requests, score_prompts=False)
    monkeypatch.setattr(work, "decode_width", lambda *sizes: 32)  # each split gets a block
    with redline.Engine(tiny_model(QWEN4), speculative_algorithm="NEXTN", **settings) as engine:
        drafted = generate(engine, requests, score_prompts=False)
        warm = generate(engine, requests[:1], score_prompts=False)
    assert_same_bits(drafted + warm, plain + plain[:1], ["output"])
    assert 0 < drafted[0]["spec_accept_rate"] < 1 and warm[0]["cached_tokens"] == 64


@pytest.mark.gpu
@pytest.mark.parametrize(("cache", "algorithm"), [("bf16", "NGRAM"), ("fp8_e4m3", "NEXTN")])
def test_graphs_crowds_hits_preemption_and_drafts_change_no_bit(tiny_model, cache, algorithm):
    budget = json.dumps({"indexer_budget": 256})
    assert_serving_changes_no_bit(
        tiny_model(QWEN4), cache, algorithm, json_model_override_args=budget
    )
