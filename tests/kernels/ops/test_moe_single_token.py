"""A single token's MoE layer in one launch, against the separate kernels."""

import dataclasses

import pytest
import torch

from redline.kernels.gpu import GpuKernels
from redline.kernels.layer_weights import MoeWeights, ScoredRouter, SharedExpert
from redline.kernels.selftest.inputs import Inputs
from redline.kernels.selftest.results import same_bits
from tests.kernels.gpu_kernels import REAL, open_kernels

EMULATED_SMS = 13  # six blocks for each of two experts, and one block without an expert
# One rank's hidden size, experts' width, experts and choices. In DeepSeek every SM has an expert.
GLM, GLM_FLASH, DEEPSEEK = (6144, 256, 256, 8), (4096, 512, 288, 8), (4096, 512, 256, 6)


@pytest.fixture(scope="module", params=["emulated", *REAL])
def gpu(request):
    runtime = open_kernels(request.param, request.config).runtime
    if runtime.device.type != "cuda":
        runtime.card = runtime.card._replace(sm_count=EMULATED_SMS)
    return GpuKernels(runtime)


def random_layer(gpu, inputs, hidden, width, experts, k, form, shared_form, renormalize=True):
    def pair(form, count):
        up = gpu.pack([inputs.matrix(form, width, hidden, count) for _ in range(2)], gated=True)
        return up, gpu.pack([inputs.matrix(form, hidden, width, count)])

    router = gpu.pack([inputs.matrix("bf16", experts + bool(shared_form), hidden)])
    shared = shared_form and pair(shared_form, 1)
    return MoeWeights(router, pair(form, experts), shared, k, renormalize)


def apart(gpu, x, layer, count):
    logits, experts = gpu.router_logits(x, layer.router, count), layer.routed[0].experts
    routing = gpu.route(logits[:, :experts], layer.k, layer.renormalize, count)
    if layer.shared is None:
        return gpu.experts(x, *layer.routed, routing)
    shared = SharedExpert(*layer.shared, logits[:, experts:])
    return gpu.shared_experts(x, *layer.routed, routing, shared, count)


@pytest.mark.parametrize(
    ("form", "shared_form", "renormalize"),
    [
        ("nvfp4", "bf16", True),
        pytest.param("nvfp4", "fp8", True, marks=pytest.mark.slow),
        ("fp8", None, False),
        pytest.param("mxfp4", "nvfp4", False, marks=pytest.mark.slow),
        pytest.param("int4_g128", "fp8_channel", True, marks=pytest.mark.slow),
        pytest.param("fp8_channel", "int4_g32", True, marks=pytest.mark.slow),
        pytest.param("int4_g64", None, False, marks=pytest.mark.slow),
    ],
)
def test_one_launch_gives_the_bits_of_many(gpu, form, shared_form, renormalize):
    real, inputs = gpu.device.type == "cuda", Inputs(gpu.device)
    sizes = (3072, 1024, 64, 4) if real else (512, 256, 5, 2)
    layer = random_layer(gpu, inputs, *sizes, form, shared_form, renormalize)
    x = inputs.normal(40 if real else 2, sizes[0])
    count, one = inputs.ints([len(x)]), inputs.ints([1])
    expected = gpu.sum_block_output(apart(gpu, x, layer, count), count)
    actual = [
        gpu.sum_block_output(gpu.moe_single_token(row, layer, one), one) for row in x.split(1)
    ]
    assert expected.float().abs().mean() > 0
    assert same_bits(torch.cat(actual), expected)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["nvfp4", "int4_g128"])
def test_a_width_of_an_odd_number_of_128s_gives_the_same_bits(gpu, form):
    inputs = Inputs(gpu.device)
    sizes = (2560, 640, 512, 10) if gpu.device.type == "cuda" else (640, 640, 5, 2)
    layer, one = random_layer(gpu, inputs, *sizes, form, "bf16"), inputs.ints([1])
    for x in inputs.normal(2, sizes[0]).split(1):
        outputs = gpu.moe_single_token(x, layer, one), apart(gpu, x, layer, one)
        actual, expected = (gpu.sum_block_output(each, one) for each in outputs)
        assert expected.float().abs().mean() > 0 and same_bits(actual, expected)
    assert gpu.moe_single_token(x, random_layer(gpu, inputs, *sizes, "fp8", None), one) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scoring", "limit", "forms", "sizes", "small_sizes"),
    [
        ("sigmoid", None, ("nvfp4", "nvfp4"), GLM, (2048, 256, 5, 2)),
        ("sigmoid", 0.5, ("nvfp4", "bf16"), GLM_FLASH, (512, 256, 33, 2)),
        ("sqrtsoftplus", 0.5, ("mxfp4", "fp8"), DEEPSEEK, (512, 256, 5, 2)),
        ("hash", 0.5, ("nvfp4", "fp8"), DEEPSEEK, (512, 256, 5, 2)),
        # With a single expert, an emulated block has so few tiles that a stage holds several steps.
        ("sigmoid", None, ("nvfp4", "nvfp4"), GLM, (2560, 256, 5, 1)),
        ("sqrtsoftplus", 0.5, ("fp8", "fp8"), DEEPSEEK, (2048, 256, 5, 1)),
    ],
)
def test_a_scored_router_gives_the_same_bits(gpu, scoring, limit, forms, sizes, small_sizes):
    inputs, sizes = Inputs(gpu.device), sizes if gpu.device.type == "cuda" else small_sizes
    hidden, _, experts, k = sizes
    layer = random_layer(gpu, inputs, *sizes, *forms)
    routed, shared = ((dataclasses.replace(up, limit=limit), down) for up, down in layer[1:3])
    router = gpu.pack([inputs.matrix("bf16", experts, hidden)])
    batch = inputs.batch(inputs.tables(1, 1), [(0, 0, 1)], [])
    scored = ScoredRouter(k, scoring, True, 2.5, inputs.normal(experts).float() / 8)
    if scoring == "hash":
        table = inputs.normal(9, experts).topk(k).indices.int()
        scored = ScoredRouter(k, "sqrtsoftplus", True, 2.5, None, table)
    layer = MoeWeights(router, routed, shared, k, True, scored)
    for token, x in enumerate(inputs.normal(2, hidden).split(1)):
        batch.tables.history.fill_(7 + token)
        routing = gpu.route_scored(gpu.router_logits(x, router, batch.count), scored, batch)
        many = gpu.shared_experts(x, *routed, routing, SharedExpert(*shared, None), batch.count)
        outputs = gpu.moe_single_token(x, layer, batch.count, batch), many
        actual, expected = (gpu.sum_block_output(each, batch.count) for each in outputs)
        assert expected.float().abs().mean() > 0 and same_bits(actual, expected)
