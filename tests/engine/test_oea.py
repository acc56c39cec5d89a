"""Opportunistic Expert Activation, through a whole engine."""

import pytest

import redline
from redline.spec.model_config import read_shape

PROMPT = list(range(3, 73))


def generate(engine, prompt=PROMPT, new_tokens=8):
    parameters = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    reply = engine.generate(
        input_ids=prompt, sampling_params=parameters, return_logprob=True, logprob_start_len=-1
    )
    return reply["output_ids"], reply["meta_info"]


@pytest.fixture
def start(tiny_model, device):
    folder = tiny_model("granitemoe")
    assert read_shape(folder).moe.top_k > 1
    common = {"device": device, "max_total_tokens": 1024, "context_length": 256}
    return lambda **settings: redline.Engine(folder, **common, **settings)


def test_only_generated_tokens_are_routed_opportunistically(start):
    logprobs, exact = [], []
    for baseline in 0, 1:
        with start(oea_baseline=baseline) as engine:
            logprobs.append(generate(engine)[1]["output_token_logprobs"])
            exact.append(engine.get_server_info()["exact"])
    ordinary, opportunistic = logprobs
    assert ordinary[0] == opportunistic[0]  # from the prompt's step
    assert ordinary[1] != opportunistic[1]
    assert exact == [True, False]


def test_the_prefix_cache_keeps_no_generated_page(start):
    with start(oea_baseline=1) as engine:
        output, _ = generate(engine, new_tokens=70)
        _, meta = generate(engine, [*PROMPT, *output, 5])
    assert meta["cached_tokens"] == 64
