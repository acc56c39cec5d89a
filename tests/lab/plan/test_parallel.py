import random
from statistics import fmean

import pytest

from redline.spec.cost import memory
from redline.spec.cost.cards import LINKS, find_ceilings
from redline.spec.cost.floor import step_costs
from redline.spec.cost.parallel_floor import step_floor
from redline.spec.model_config import read_shape
from redline.spec.parallel import ParallelConfig, RankInfo
from redline.spec.sharding import layouts_of, stage_shares

H200, LINK = find_ceilings("h200"), LINKS["pcie"]


def floor(shape, layout, concurrency):
    return step_floor(
        shape, layout, H200, LINK, concurrency=concurrency, context=9, fp8_cache=False
    )


@pytest.mark.parametrize("name", ["glm", "qwen", "deepseek", "small"])
def test_every_layout_holds_each_layer_once_and_all_of_the_weights(configs, name):
    shape = read_shape(configs[name])
    whole = memory.declared_weight_bytes(shape)
    for layout in (layout for gpus in (2, 3, 8) for layout in layouts_of(shape, gpus)):
        shares = stage_shares(shape, layout)
        layers = [layer.shard(RankInfo()) for share in shares for layer in share.layers]
        assert tuple(layers) == shape.layers
        held = layout.tp * sum(map(memory.declared_weight_bytes, shares))
        assert whole <= held < 3 * whole  # some are on every rank


def test_key_heads_are_split_then_copied_and_latents_always_copied(configs):
    def per_token(name, tp):
        (share,) = stage_shares(read_shape(configs[name]), ParallelConfig(tp))
        return memory.cache_bytes_per_token(share, "bf16")

    assert [per_token("qwen", tp) for tp in (1, 2, 8)] == [24576, 12288, 12288]
    assert [per_token("glm", tp) for tp in (1, 8)] == [109824, 109824]


def test_one_gpus_floor_is_the_benchmarks(configs):
    shape = read_shape(configs["qwen"])
    plain = sum(cost.seconds(H200) for cost in step_costs(shape, 16, 1, 9).values())
    assert sum(floor(shape, ParallelConfig(), 16).seconds.values()) == pytest.approx(plain)


def test_two_ranks_exchange_each_token_twice_a_layer(configs):
    """Ten tokens run in the graph for sixteen. Each rank samples eight, and sends their results."""
    links = floor(read_shape(configs["qwen"]), ParallelConfig(2), 10).seconds["links"]
    sent = 16 * (48 * 2 * 3072 * 2 + 3072 // 2 * 4) + 8 * (248320 // 2 + 196) * 4
    assert links == pytest.approx((48 * 2 + 3) * 10e-6 + sent / 54e9)


def test_expert_parallelism_waits_for_the_busiest_rank_as_a_simulation_does(configs):
    shape, draw = read_shape(configs["qwen"]), random.Random(0)
    steps = [{e for _ in range(4) for e in draw.sample(range(256), 8)} for _ in range(500)]
    excess = fmean(
        max(sum(e // 32 == rank for e in step) for rank in range(8)) - len(step) / 8
        for step in steps
    )
    whole, sliced = (floor(shape, ParallelConfig(8, ep=ep), 4).seconds["bytes"] for ep in (8, 1))
    expert_seconds = 48 * 3 * 3072 * 1024 * 9 / 16 / H200.bytes_per_s
    assert whole - sliced == pytest.approx(excess * expert_seconds, rel=0.1)
