"""What the compiler makes of the kernels that depend most on SM120's limits."""

import re

import pytest
import torch

from redline.kernels.batch import BlockOutput
from redline.kernels.gpu import GpuKernels
from redline.kernels.mailbox import Mailbox
from redline.kernels.ops.gemm.tiles import GemmShape, Output, default_tile
from redline.kernels.ops.norm.gpu import gather_ranks
from redline.kernels.selftest.attention import check_attention
from redline.kernels.selftest.inputs import Inputs
from redline.spec.model_config import shape_of
from tests.kernels.cards import ARCHITECTURES, RTX_PRO
from tests.kernels.gpu_kernels import open_kernels
from tests.kernels.test_gpu import TINY
from tests.kernels.test_gpu_builds import (
    CONFIG,
    HYBRID,
    META,
    Recorder,
    assert_sound,
    report,
    serve,
)

pytestmark = pytest.mark.slow


def spilled_bytes(kernel):
    text = report(kernel, RTX_PRO.capability)
    assert "Used 168 registers" in text  # with fewer at the start, setmaxnreg would wait for ever
    return int(re.search(r"(\d+) bytes spill stores", text)[1])


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("cache_dtype", ["bfloat16", "fp8_e4m3"])
def test_prefill_attention_has_two_stages_and_spills_nothing(head_dim, cache_dtype):
    runtime = Recorder(RTX_PRO)
    serve(GpuKernels(runtime), shape_of(CONFIG | {"head_dim": head_dim}), "bf16", cache_dtype)
    [kernel] = [each for each in runtime.shared if each.name == "prefill"]
    keys_and_values = 2 * dict(kernel.defines)["KEYS"] * head_dim * 2
    assert (runtime.shared[kernel] - 128 * head_dim * 2) // keys_and_values >= 2
    assert spilled_bytes(kernel) == 0


@pytest.mark.parametrize("channel_decay", [False, True])
def test_the_delta_nets_prompt_kernels_spill_nothing(channel_decay):
    runtime = Recorder(RTX_PRO)
    serve(GpuKernels(runtime), HYBRID, "bf16", "bfloat16")
    kda = {"CHANNEL_DECAY": 1, "SIGMOID": 1, "KEY_HEADS": 64} if channel_decay else {}
    prepare, scan = (
        each._replace(defines=tuple((dict(each.defines) | kda).items()))
        for each in runtime.shared
        if each.name in ("prepare", "scan")
    )
    assert " 0 bytes spill stores" in report(prepare, RTX_PRO.capability)
    assert spilled_bytes(scan) == 0


@pytest.mark.parametrize("weight_format", ["bf16", "fp8", "nvfp4", "mxfp4"])
@pytest.mark.parametrize("output", [Output.GATED, Output.PLAIN])
@pytest.mark.parametrize("experts", [(), (256, 8, 128)], ids=["dense", "experts"])
def test_the_tile_for_prompts_spills_at_most_two_registers(weight_format, output, experts):
    gemm = GemmShape(weight_format, output, 2048, 3072, 8192, *experts)
    assert spilled_bytes(default_tile(gemm, RTX_PRO).build(gemm)) <= 8 * (weight_format == "fp8")


def test_on_the_emulator_blocks_of_16_keys_match_the_reference(pytestconfig):
    """Only SM120 at head size 256 has them."""
    gpu, sizes = open_kernels("emulated-sm120", pytestconfig), TINY._replace(heads=((4, 1, 256),))
    results = list(check_attention(gpu, Inputs(gpu.device), sizes))
    assert results and all(result.passed for result in results)


@pytest.mark.parametrize("card", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_the_one_launch_sum_compiles_and_fits_the_card(card):
    kernels, hidden = GpuKernels(runtime := Recorder(card)), 7168
    x = torch.empty(8, hidden, device=META)
    for ranks, inboxes in (2, 2), (8, 1):
        mailbox = Mailbox(0, ranks, hidden, [0] * inboxes, META, None)
        experts = BlockOutput(x, x[:1, :8], x[:1], mailbox=mailbox)
        kernels.add_norm(x[:1], experts, 1.0, x[0], 1e-6, x)
        kernels.sum_block_output(experts, x)
        gather_ranks(runtime, x, mailbox)
    assert len(runtime.shared) == 6
    assert_sound(card, list(runtime.shared), runtime.shared)
