"""Reasoning budgets on models of random weights."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import redline
from tests.engine.test_hybrid import HYBRID

HI = [{"role": "user", "content": "Hi"}]
EOS, MARK = 258, "</think>"


@pytest.mark.usefixtures("full_depth")
@pytest.mark.parametrize("algorithm", ["NGRAM", pytest.param("NEXTN", marks=pytest.mark.slow)])
def test_speculation_changes_no_bit_around_the_mark(tiny_model, tmp_path, algorithm):
    (template := tmp_path / "chat.jinja").write_text("{{ messages[0].content }}<think>")
    folder = tiny_model(HYBRID if algorithm == "NEXTN" else "llama")
    # Few tokens are likely, so that drafts are accepted, also across the end of the budget.
    plain = {"max_tokens": 60, "seed": 3, "ignore_eos": True, "logprobs": True}
    plain |= {"return_token_ids": True, "logit_bias": {"70": 100, "71": 100}}
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 3}
    bodies = [plain | {"thinking_token_budget": budget} for budget in range(12)]
    bodies.append(bodies[9] | {"frequency_penalty": 0.5, "logit_bias": {}, "min_tokens": 30})
    bodies.append(bodies[9] | {"json_schema": schema, "max_tokens": 200, "min_tokens": 25})
    settings = {"device": "cpu", "chat_template": template, "context_length": 512}
    with redline.Engine(
        folder, disable_overlap_schedule=True, speculative_algorithm="NONE", **settings
    ) as engine:
        alone = [engine.chat(HI, **body)["choices"][0] for body in bodies]
    with (
        redline.Engine(folder, speculative_algorithm=algorithm, **settings) as engine,
        ThreadPoolExecutor(len(bodies)) as pool,
    ):
        drafted = [*pool.map(lambda body: engine.chat(HI, **body)["choices"][0], bodies)]
        acceptance = engine._core.stats.acceptance
    assert drafted == alone and acceptance.steps and (acceptance.rate or algorithm == "NEXTN")
    assert [len(each["message"]["reasoning_content"] or "") for each in alone[:12]] == [*range(12)]
    assert {*json.loads(alone[-1]["message"]["content"])} <= {True, False}


def test_penalties_and_the_minimum_count_the_reasoning_in_the_answer(tiny_model, device):
    likely = [*range(32, 38)]
    params = {"temperature": 0, "frequency_penalty": 2, "presence_penalty": 1}
    params |= {"logit_bias": dict.fromkeys(likely, 100), "max_new_tokens": 40}
    eager = {"logit_bias": {EOS: 100}, "min_new_tokens": 30}
    with redline.Engine(tiny_model("llama"), device=device, context_length=512) as engine:
        limited, short = engine.generate(
            ["x" * 50 + "<think>"] * 2,
            [params, eager],
            return_logprob=True,
            token_ids_logprob=likely,
            max_thinking_tokens=12,
        )
    assert limited["text"][12:].startswith(MARK) and short["output_ids"].index(EOS) == 30
    ids = limited["output_ids"]
    for at, row in enumerate(limited["meta_info"]["output_token_ids_logprobs"]):
        counts = Counter(ids[:at])
        scores = {token: own - 2 * counts[token] - (token in counts) for own, token, _ in row}
        assert 12 <= at < 12 + len(MARK) or ids[at] == max(scores, key=scores.get)
