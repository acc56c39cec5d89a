"""Qwen3.8-Flash-Next on the GPU's kernels: on a card, and more briefly on the emulator."""

import json
import statistics

import pytest

import redline
from redline.engine.launch import prepare
from redline.kernels.ops.attention import work
from redline.spec.cost.memory import state_pages
from tests.engine.test_exactness import CROWD, assert_same_bits, generate, request
from tests.engine.test_gpu_speculation import COMMON, FEW, HOT, OFF, PROBES, gpu  # noqa: F401
from tests.engine.test_hybrid import cases_of
from tests.engine.test_sparse import QWEN4
from tests.worker.gpu.test_worker import BF16_LOGPROB_ERROR

pytestmark = pytest.mark.usefixtures("full_depth")


@pytest.mark.slow
def test_logprobs_are_transformers(gpu, tiny_model):  # noqa: F811
    """The median, because bf16 picks another block or expert than fp32 at a few positions."""
    folder, errors = tiny_model(QWEN4), []
    with redline.Engine(folder, **gpu) as engine:
        for case in cases_of(folder)[1 : None if gpu["device"] == "cuda" else 2]:
            scored = case["prompt_ids"] + case["output_ids"], {"max_new_tokens": 1}
            [reply] = generate(engine, [scored], score_prompts=True)
            found = reply["input_token_logprobs"][-len(case["logprobs"]) :]
            errors += [abs(a[0] - b) for a, b in zip(found, case["logprobs"], strict=True)]
    assert statistics.median(errors) < BF16_LOGPROB_ERROR, errors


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
    folder = tiny_model(QWEN4)
    settings = COMMON | {"kv_cache_dtype": cache, "max_total_tokens": 2**19}
    settings["json_model_override_args"] = json.dumps({"indexer_budget": 256})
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
