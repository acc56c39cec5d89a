"""A request's tokens and logprobs depend on nothing but the request.

Each model answers the same probes in three engines, and every bit is compared with the first:
one request at a time with no feature on; the defaults, in a crowd; and a cache too small.
On a GPU, the first must run without graphs, and the others with them.
"""

from contextlib import contextmanager

import numpy as np
import pytest

import redline
from redline.engine.core.step_log import StepLog
from redline.spec.step import SpanKind

FP8_WEIGHTS = {"load_format": "dummy", "quantization": "fp8"}
MODELS = {
    "llama": ("llama", {}),
    "granitemoe": ("granitemoe", {}),
    "qwen3_moe": ("qwen3_moe", {}),
    "fp8-weights": ("qwen3_moe", FP8_WEIGHTS | {"prompt_activations": "bf16"}),
    "fp8-prompts": ("qwen3_moe", FP8_WEIGHTS | {"prompt_activations": "fp8"}),
    "nvfp4-weights": ("granitemoe", {"load_format": "dummy", "quantization": "nvfp4"}),
    "fp8-cache": ("qwen3_moe", {"kv_cache_dtype": "fp8_e4m3"}),
}
GREEDY = {"temperature": 0}
PENALIZED = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2}
SEEDED = {"temperature": 0.9, "top_k": 50, "top_p": 0.95, "min_p": 0.01, **PENALIZED}


def request(length, new_tokens, sampling, seed):
    prompt = np.random.default_rng(seed).integers(0, 256, length).tolist()
    return prompt, {
        "max_new_tokens": new_tokens,
        "ignore_eos": True,
        "sampling_seed": seed,
        **sampling,
    }


# The first three start small and grow by three pages, which no admission can foresee.
GROWING = [request(60, 150, SEEDED, 1), request(70, 150, GREEDY, 2), request(65, 150, SEEDED, 3)]
LONG = [request(128, 6, GREEDY | PENALIZED, 4), request(555, 12, SEEDED, 5)]
PROBES = [*GROWING, request(1, 8, GREEDY, 6), *LONG]
CROWD = [request(1 + 7 * i % 40, 4 + i % 23, (GREEDY, SEEDED)[i % 2], 100 + i) for i in range(64)]


def generate(engine, requests, *, score_prompts):
    prompts, parameters = map(list, zip(*requests, strict=True))
    replies = engine.generate(
        input_ids=prompts,
        sampling_params=parameters,
        return_logprob=True,
        logprob_start_len=0 if score_prompts else -1,
        top_logprobs_num=3,
    )
    return [reply["meta_info"] for reply in replies]


def assert_same_bits(replies, expected, sides=("input", "output")):
    """Each entry holds a token id and an fp32 value, which Python's float keeps exactly."""
    for probe, (reply, wanted) in enumerate(zip(replies, expected, strict=True)):
        for key in (f"{side}_{kind}_logprobs" for side in sides for kind in ("token", "top")):
            for position, pair in enumerate(zip(reply[key], wanted[key], strict=True)):
                assert pair[0] == pair[1], f"probe {probe}, {key}[{position}]"


@pytest.fixture(scope="module")
def references():
    return {}


@pytest.fixture
def graphed(monkeypatch):
    """Whether each step ran as a graph. A replay may outgrow the graphs, and is left out."""
    steps, committed = [], StepLog.committed

    def record(log, plan, result, *arguments, **keywords):
        if SpanKind.REPLAY not in plan.step.kinds:
            steps.append(result.graphed)
        committed(log, plan, result, *arguments, **keywords)

    monkeypatch.setattr(StepLog, "committed", record)
    return steps


@pytest.fixture(
    params=[
        pytest.param(name, marks=[pytest.mark.slow] * (name == "fp8-prompts")) for name in MODELS
    ]
)
def start(request, tiny_model, device, graphed):
    family, model_settings = MODELS[request.param]

    @contextmanager
    def start(**settings):
        common = {"device": device, "max_total_tokens": 16384, "context_length": 640}
        graphed.clear()
        with redline.Engine(tiny_model(family), **(common | model_settings | settings)) as engine:
            yield engine
        assert set(graphed) == {device == "cuda" and not settings.get("disable_cuda_graph")}

    start.key = request.param, device
    return start


@pytest.fixture
def alone(start, references):
    if start.key not in references:
        with start(
            max_running_requests=1,
            chunked_prefill_size=640,
            disable_radix_cache=True,
            disable_overlap_schedule=True,
            disable_cuda_graph=True,
            speculative_algorithm="NONE",
        ) as engine:
            references[start.key] = generate(engine, PROBES, score_prompts=True)
    replies = references[start.key]
    for reply, (prompt, sampling) in zip(replies, PROBES, strict=True):
        assert len(reply["input_token_logprobs"]) == len(prompt)
        logprobs = [entry[0] for entry in reply["output_token_logprobs"]]
        assert (
            len(set(logprobs)) > len(logprobs) / 2 and len(logprobs) == sampling["max_new_tokens"]
        )
    return replies


def test_a_crowd_and_prefix_hits_change_no_bit(start, alone):
    with start(max_running_requests=80, chunked_prefill_size=256) as engine:
        replies = generate(engine, [*CROWD[:32], *PROBES, *CROWD[32:]], score_prompts=True)
        assert_same_bits(replies[32:-32], alone)

        warm = generate(engine, LONG, score_prompts=False)
        assert [reply["cached_tokens"] for reply in warm] == [64, 512]
        assert_same_bits(warm, alone[-2:], ["output"])

        # A copy reads pages that its original writes in the same step, or one still in flight.
        assert engine.flush_cache()
        copies = generate(engine, [LONG[0], LONG[0], LONG[1], LONG[1]], score_prompts=False)
        assert [reply["cached_tokens"] for reply in copies] == [0, 64, 0, 512]
        assert_same_bits(copies, [alone[-2]] * 2 + [alone[-1]] * 2, ["output"])

        # A next turn, whose prompt holds generated tokens, with the first turn cached and not.
        prompt, sampling = GROWING[1]
        [first] = generate(engine, [GROWING[1]], score_prompts=False)
        output = [entry[1] for entry in first["output_token_logprobs"]]
        turn = [([*prompt, *output, 5], sampling | {"max_new_tokens": 4})]
        warm = generate(engine, turn, score_prompts=False)
        assert engine.flush_cache()
        cold = generate(engine, turn, score_prompts=False)
        assert warm[0]["cached_tokens"] >= 64 and cold[0]["cached_tokens"] == 0
        assert_same_bits(warm, cold, ["output"])


def test_preemption_and_small_chunks_change_no_bit(start, alone):
    # With drafts, a request that repeats itself may end before the others have grown.
    small = {"chunked_prefill_size": 64, "max_total_tokens": 640, "speculative_algorithm": "NONE"}
    with start(max_running_requests=8, **small) as engine:
        replies = generate(engine, PROBES, score_prompts=True)
    assert sum(reply["num_retractions"] for reply in replies) > 0
    assert_same_bits(replies, alone)
