"""Layouts as settings: what is derived, what is refused, and that the plan agrees."""

import pytest
from msgspec.structs import replace

from benchmarks.harness.shapes import GLM, random_shape
from redline.cli.flags import parse_settings
from redline.lab.plan.fitting import fit_layout
from redline.lab.plan.machine import Machine, named_card
from redline.lab.plan.model import Model
from redline.spec.cost.memory import GIB
from redline.spec.errors import SettingError
from redline.spec.hardware import Gpu, Hardware
from redline.spec.parallel import ParallelConfig, Part, layout_of, ranks_of
from redline.spec.settings.parallel import gpus_here, ranks_here
from redline.spec.settings.resolve import resolve
from redline.spec.sharding import layouts_of, stage_layers

SHAPE, SPARSE = random_shape("fp8"), random_shape("nvfp4", GLM)
EIGHT = Hardware(512 * GIB, (Gpu("card", (12, 0), 90 * GIB),) * 8)
NODES = "--nnodes 2 --dist-init-addr 10.0.0.1:20000"


def settle(line, shape=SHAPE, hardware=EIGHT):
    return resolve(parse_settings(line.split(), "redline serve"), shape, hardware)[0]


@pytest.mark.parametrize(
    ("line", "name", "value", "source"),
    [
        ("--tp 2", "collective_backend", None, "default"),
        ("--tp 2 --disable-custom-all-reduce", "collective_backend", "nccl", "derived"),
        ("--pp 2", "collective_backend", "nccl", "derived"),
        ("--tp 2 --gpu-id-step 0 --collective-backend host", "collective_backend", "host", "user"),
        (
            "--tp 2 --gpu-id-step 0 --collective-backend host",
            "disable_cuda_graph",
            False,
            "default",
        ),
        ("--tp 2", "disable_two_batch_overlap", False, "default"),
        ("--tp 2 --gpu-id-step 0", "disable_two_batch_overlap", True, "derived"),
        ("--tp 2 --attn-dp-size 2", "disable_two_batch_overlap", True, "derived"),
        (f"--tp 4 --ep 4 {NODES}", "collective_backend", "nccl", "derived"),
        (f"--tp 2 --pp 2 {NODES}", "collective_backend", None, "default"),
        (
            "--tp 2 --gpu-id-step 0 --collective-backend nccl",
            "collective_backend",
            "gloo",
            "ignored",
        ),
        ("--tp 2 --gpu-id-step 0", "disable_cuda_graph", True, "derived"),
        ("--dp 2 --collective-backend nccl", "collective_backend", None, "ignored"),
        ("--tp 2 --enable-mscclpp", "enable_mscclpp", True, "user"),
        ("--tp 2", "enable_flashinfer_allreduce_fusion", True, "derived"),
        ("--enable-mscclpp", "enable_mscclpp", False, "ignored"),
        ("--tp 2 --enable-dp-attention", "enable_dp_attention", False, "ignored"),
        ("--tp 2 --attn-dp-size 2", "dp_size", 2, "derived"),
        (
            "--tp 2 --attn-dp-size 2 --max-running-requests 48",
            "max_running_requests",
            24,
            "derived",
        ),
        ("--tp 2 --attn-dp-size 2", "chunked_prefill_size", 4096, "derived"),
        ("--dp 2 --max-running-requests 48", "max_running_requests", 48, "user"),
        ("--dist-init-addr tcp://[::1]:5", "dist_init_addr", None, "ignored"),
        (
            "--disaggregation-mode decode --disable-radix-cache",
            "disable_radix_cache",
            False,
            "ignored",
        ),
    ],
)
def test_a_setting_says_what_became_of_it(line, name, value, source):
    entry = settle(line).explain()[name]
    assert (entry["value"], entry["source"]) == (value, source)
    assert entry["reason"] or source in ("user", "default")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "--tp 4",
            "768 columns .* On 4 devices, these can: --dp-size 4; .*--tp-size 4 --ep-size 4",
        ),
        ("--tp 3", "32 attention heads do not go into 3 .* --pp-size 3"),
        ("--tp 2 --ep 4", "--ep-size 4 must divide --tp-size 2"),
        ("--pp 64 --device cpu", "would have no attention layer"),
        ("--tp 2 --base-gpu-id 7", "need GPUs 7 to 8, but the last visible one is number 7"),
        ("--tp 2 --nnodes 2", "needs --dist-init-addr"),
        (NODES, "--nnodes 2 must divide the 1 ranks"),
        (f"--tp 2 {NODES} --node-rank 2", "--node-rank must be below"),
        ("--dist-init-addr nowhere", "a host and a port"),
        ("--dist-init-addr a:70000", "a host and a port"),
        ("--tp 4 --dp 4 --attn-dp-size 2", "differ"),
        ("--tp 256 --pp 2 --device cpu", "the limit is 256"),
    ],
)
def test_what_cannot_run_is_refused_with_what_can(line, message):
    with pytest.raises(SettingError, match=message):
        settle(line)


def test_the_probes_choice_and_reason_become_the_settings():
    lines = "--tp 2", "--tp 2 --collective-backend symmetric"
    found = [settle(line).probed("collective_backend", "nccl", "why").explain() for line in lines]
    entries = [tuple(each["collective_backend"].values()) for each in found]
    assert entries == [("nccl", None, "derived", "why"), ("nccl", "symmetric", "limited", "why")]


def test_a_node_takes_its_own_ranks_on_its_own_gpus():
    settings = settle(f"--tp 2 --pp 2 {NODES} --node-rank 1 --base-gpu-id 1 --gpu-id-step 2")
    assert (list(ranks_here(settings)), gpus_here(settings)) == ([2, 3], [1, 3])


def test_the_card_with_the_least_room_sets_the_cache():
    uneven = Hardware(0, (EIGHT.gpus[0], Gpu("card", (12, 0), 40 * GIB)))
    small = Hardware(0, uneven.gpus[1:] * 2)
    tokens = [settle("--tp 2", hardware=each).max_total_tokens for each in (uneven, small, EIGHT)]
    assert tokens[0] == tokens[1] < tokens[2]


def test_every_layouts_plan_has_the_servers_settings():
    card = named_card("b200")
    for layout in layouts_of(SPARSE, 16, on_gpu=True):
        asked = {"load_format": "dummy", "quantization": "nvfp4", "speculative_algorithm": "NEXTN"}
        fit = fit_layout(Model(SPARSE, False), asked, Machine(card), layout)
        if fit.fits:
            settings, _ = resolve(asked | layout.settings, SPARSE, Hardware(0, (card.gpu,) * 16))
            assert settings == fit.resolved and layout_of(settings) == layout
    assert fit.fits


@pytest.mark.parametrize(
    "layout", [ParallelConfig(8, 2, 2, 4), ParallelConfig(8, 3, 4, 2, True)], ids=str
)
def test_the_ranks_shares_cover_everything_once(layout):
    ranks = [rank for rank in ranks_of(layout) if not rank.stage and not rank.replica]
    cells = [(e, c) for p in ranks for e in p.experts.of(16) for c in p.expert_slice.of(64)]
    assert sorted(cells) == [(e, c) for e in range(16) for c in range(64)]
    heads = [(rank.dp_rank, head) for rank in ranks for head in rank.attention.of(32)]
    assert len(set(heads)) == len(heads) == 32 * layout.attention_groups
    assert len({rank.label for rank in ranks_of(layout)}) == layout.gpus


def test_a_copied_key_head_is_the_one_that_its_ranks_queries_use():
    for rank in range(8):
        (key,) = Part(rank, 8).of(2)
        assert {query // 16 for query in Part(rank, 8).of(32)} == {key}


def test_a_layer_that_borrows_picks_stays_with_their_owner():
    owner = SPARSE.layers[-1]
    borrower = replace(owner, attention=replace(owner.attention, indexed=False))
    sharing = replace(SPARSE, layers=tuple(borrower if i % 4 else owner for i in range(78)))
    stages = stage_layers(sharing, 5)
    assert [layer for stage in stages for layer in stage] == list(range(78))
    assert all(stage.start % 4 == 0 and len(stage) in range(12, 20) for stage in stages)
