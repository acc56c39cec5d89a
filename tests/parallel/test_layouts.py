"""Every layout, in real processes on gloo, against transformers and against itself."""

import pytest

import redline
from redline.engine.launch import prepare
from redline.spec.parallel import ParallelConfig
from redline.spec.settings.capacity import state_pages
from tests.engine.test_exactness import CROWD, GREEDY, SEEDED, assert_same_bits, generate, request
from tests.engine.test_gpu_speculation import FEW
from tests.engine.test_hybrid import COMMON, cases_of

pytestmark = pytest.mark.usefixtures("zygote", "full_depth")

QWEN, HYBRID, GLM, DEEPSEEK = "qwen3_moe", "qwen3_5_moe", "glm_moe_dsa", "deepseek_v4"
GLM_FLASH, QWEN_FLASH = "glm5_next", "qwen4_exp"
FAMILIES = QWEN, HYBRID, GLM, DEEPSEEK, GLM_FLASH, QWEN_FLASH
LAYOUTS = [
    ParallelConfig(tp=2),
    ParallelConfig(tp=2, ep=2),
    ParallelConfig(pp=2),
    ParallelConfig(dp=2),
    ParallelConfig(tp=2, dp=2, dp_attention=True),
    ParallelConfig(tp=4),
    ParallelConfig(tp=4, ep=4),
    ParallelConfig(tp=4, ep=2),
    ParallelConfig(tp=2, pp=2),
    ParallelConfig(tp=2, dp=2),
    ParallelConfig(tp=4, dp=4, ep=4, dp_attention=True),
    ParallelConfig(tp=4, dp=2, dp_attention=True),
    ParallelConfig(tp=2, pp=2, dp=2, ep=2, dp_attention=True),
]
QUICK = {QWEN: (5,), HYBRID: (12,), DEEPSEEK: (8,)}  # the other cases are slow
CASES = [
    pytest.param(
        family,
        layout,
        id=f"{family}, {layout}",
        marks=[pytest.mark.slow] * (n not in QUICK.get(family, ())),
    )
    for family in FAMILIES
    for n, layout in enumerate(LAYOUTS)
]
# Held to a few tokens, so that random weights draft right about half the time.
PROBES = [
    request(60, 24, SEEDED | FEW, 1),
    request(70, 24, GREEDY | FEW, 2),
    request(1, 8, SEEDED, 3),
    request(150, 6, GREEDY, 4),
    request(9, 12, {"regex": "[ab]{30}", "temperature": 1}, 5),
]


def speculation(family):
    return {"speculative_algorithm": "NGRAM" if family == QWEN else "NEXTN"}


def one_by_one(engine, requests, **options):
    return [generate(engine, [each], **options)[0] for each in requests]


@pytest.mark.parametrize(("family", "layout"), CASES)
def test_logprobs_are_transformers_and_a_crowd_changes_no_bit(divisible, family, layout):
    folder = divisible(family, layout.attention_ranks)
    cases = cases_of(folder)
    settings = COMMON | layout.settings | {"dtype": "float32", "chunked_prefill_size": 128}
    asked = [(c["prompt_ids"], GREEDY | {"max_new_tokens": 12, "ignore_eos": True}) for c in cases]
    with redline.Engine(
        folder, disable_radix_cache=True, speculative_algorithm="NONE", **settings
    ) as engine:
        for case, reply in zip(cases, generate(engine, asked, score_prompts=False), strict=True):
            logprobs, tokens, _ = zip(*reply["output_token_logprobs"], strict=True)
            assert list(tokens) == case["output_ids"]
            assert logprobs == pytest.approx(case["logprobs"], abs=1e-3)
        alone = one_by_one(engine, PROBES, score_prompts=True)
    with redline.Engine(folder, **settings, **speculation(family)) as engine:
        crowded = generate(engine, [*CROWD[:3], *PROBES, *CROWD[3:6]], score_prompts=True)[3:-3]
        assert_same_bits(crowded, alone)
        warm = one_by_one(engine, PROBES[3:4], score_prompts=False)
    assert warm[0]["cached_tokens"] == 128
    assert_same_bits(warm, alone[3:4], ["output"])
    assert any(0 < reply["spec_accept_rate"] < 1 for reply in crowded[:2])


@pytest.mark.parametrize(
    "family",
    [HYBRID, *(pytest.param(each, marks=pytest.mark.slow) for each in (GLM, GLM_FLASH, DEEPSEEK))],
)
def test_a_pipeline_gives_one_devices_bits_even_when_it_preempts(divisible, family):
    folder, layout = divisible(family), ParallelConfig(pp=4 if family == DEEPSEEK else 2)
    growing = [request(60 + 5 * seed, 140, SEEDED | FEW, seed) for seed in range(3)]
    with redline.Engine(folder, **COMMON) as engine:
        expected = generate(engine, growing, score_prompts=True)
    settings = COMMON | layout.settings | speculation(family) | {"context_length": 256}
    shape = prepare({"model": folder, **settings}).shape
    settings["max_total_tokens"] = 64 * (9 + 3 * state_pages(shape, layout, "bf16"))
    with redline.Engine(folder, **settings) as engine:
        replies = generate(engine, growing, score_prompts=True)
    assert sum(reply["num_retractions"] for reply in replies)
    assert_same_bits(replies, expected)
