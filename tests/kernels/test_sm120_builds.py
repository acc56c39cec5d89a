"""What the compiler makes of the kernels that depend most on SM120's limits."""

import re

import pytest
import torch

from redline.kernels.batch import BlockOutput
from redline.kernels.gpu import GpuKernels
from redline.kernels.mailbox import Mailbox
from redline.spec.model_config import shape_of
from tests.kernels.cards import ARCHITECTURES, RTX_PRO
from tests.kernels.test_gpu_builds import CONFIG, META, Recorder, assert_sound, report, serve

pytestmark = pytest.mark.slow


def assert_no_spill(kernel):
    """setmaxnreg waits for ever unless the block has started with all the registers."""
    text = report(kernel, RTX_PRO.capability)
    assert re.findall(r"(\d+) bytes spill stores|Used (\d+)", text) == [("0", ""), ("", "168")]


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("cache_dtype", ["bfloat16", "fp8_e4m3"])
def test_prefill_attention_has_two_stages_and_spills_nothing(head_dim, cache_dtype):
    runtime = Recorder(RTX_PRO)
    serve(GpuKernels(runtime), shape_of(CONFIG | {"head_dim": head_dim}), "bf16", cache_dtype)
    [kernel] = [each for each in runtime.shared if each.name == "prefill"]
    keys_and_values = 2 * dict(kernel.defines)["KEYS"] * head_dim * 2
    assert (runtime.shared[kernel] - 128 * head_dim * 2) // keys_and_values >= 2
    assert_no_spill(kernel)


@pytest.mark.parametrize("card", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_the_one_launch_sum_compiles_and_fits_the_card(card):
    kernels, hidden = GpuKernels(runtime := Recorder(card)), 7168
    x = torch.empty(8, hidden, device=META)
    for ranks, inboxes in (2, 2), (8, 1):
        mailbox = Mailbox(0, ranks, [0] * inboxes, META, None)
        experts = BlockOutput(x, x[:1, :8], x[:1], mailbox=mailbox)
        kernels.add_norm(x[:1], experts, 1.0, x[0], 1e-6, x)
        kernels.sum_block_output(experts, x)
    assert len(runtime.shared) == 4
    assert_sound(card, list(runtime.shared), runtime.shared)
