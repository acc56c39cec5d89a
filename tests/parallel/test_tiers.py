"""The host's and the disk's cache on several ranks, in real processes."""

import pytest

import redline
from redline.engine.launch import prepare
from redline.spec.parallel import ParallelConfig
from redline.spec.settings.tiers import tier_sizes
from tests.engine.test_exactness import GREEDY, generate, request
from tests.engine.test_tiers import (
    CACHED,
    FAMILIES,
    cached,
    check_every_tier,
    from_tier,
    one_by_one,
    tiered,
)

pytestmark = pytest.mark.usefixtures("full_depth")

LAYOUTS = [
    ParallelConfig(tp=2),
    ParallelConfig(pp=2),
    ParallelConfig(dp=2),
    ParallelConfig(tp=2, dp=2, dp_attention=True),
    ParallelConfig(tp=2, pp=2, ep=2),
    ParallelConfig(tp=4, dp=2, dp_attention=True),
]
QUICK = {("glm_moe_dsa", LAYOUTS[0])}
CASES = [
    pytest.param(
        family,
        layout,
        id=f"{family}, {layout}",
        marks=[pytest.mark.slow] * ((family, layout) not in QUICK),
    )
    for family in list(FAMILIES)[:4]
    for layout in LAYOUTS
]


@pytest.mark.parametrize(("family", "layout"), CASES)
def test_every_tier_gives_the_same_bits(zygote, divisible, tmp_path, family, layout):
    settings = layout.settings | {"speculative_algorithm": FAMILIES[family]}
    check_every_tier(divisible(family, layout.tp), tmp_path, grows=False, **settings)


def test_turns_that_come_together_go_to_the_ranks_that_hold_them(zygote, divisible):
    folder, firsts = divisible("qwen3_moe"), [request(410, 1, GREEDY, seed) for seed in range(10)]
    with redline.Engine(folder, **tiered(folder, None, dp_size=2)) as engine:
        one_by_one(engine, firsts)
        turns = [(prompt + prompt[:70], sampling) for prompt, sampling in firsts[::2]]
        replies = generate(engine, turns, score_prompts=False)
        assert cached(replies) == [CACHED] * 5 and from_tier(replies, "host")
        assert all(load.cache.host_used for load in engine._core.load.dp_ranks)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "size"), [("glm_moe_dsa", "tp_size"), ("qwen3_moe", "pp_size")])
def test_two_ranks_on_one_gpu_get_the_same_bits_from_every_tier(tiny_model, tmp_path, family, size):
    settings = {size: 2, "device": "cuda", "gpu_id_step": 0, "max_running_requests": 2}
    check_every_tier(
        tiny_model(family), tmp_path, grows=False, speculative_algorithm="NGRAM", **settings
    )


@pytest.mark.slow
def test_ranks_that_are_not_forked_share_their_host_memory_too(divisible, tmp_path):
    check_every_tier(divisible("glm_moe_dsa"), tmp_path, grows=False, tp_size=2)


@pytest.mark.parametrize(
    ("family", "sharers"), [("glm_moe_dsa", 2), ("deepseek_v4", 2), ("qwen3_5_moe", 1)]
)
def test_latents_are_kept_once_for_all_ranks(divisible, family, sharers):
    folder = divisible(family)
    launch = prepare({"model_path": folder, **tiered(folder, None, tp_size=2)})
    assert tier_sizes(launch.settings, launch.shape).sharers == sharers
