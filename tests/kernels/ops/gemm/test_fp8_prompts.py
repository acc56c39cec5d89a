"""fp8_gemm.cu at every size of tile and group. The self-test's check has only the small ones."""

import re

import msgspec
import pytest

from redline.kernels.gpu import GpuKernels
from redline.kernels.selftest import fp8_prompts
from redline.kernels.selftest.inputs import Inputs
from tests.kernels.cards import H100, RTX_PRO
from tests.kernels.gpu_kernels import EMULATED, open_kernels
from tests.kernels.test_gpu import TINY
from tests.kernels.test_gpu_builds import SHAPE, Recorder, assert_sound, report, serve

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", EMULATED)
def test_a_token_keeps_its_bits_in_groups_of_every_size(name, pytestconfig, monkeypatch):
    monkeypatch.setattr(fp8_prompts, "FP8_FORMATS", ("fp8",))
    gpu = open_kernels(name, pytestconfig)
    sizes = TINY._replace(batches=(16, 28, 55, 130, 330), hidden=256, heads=((9, 1, 256),))
    results = list(fp8_prompts.check_fp8_prompts(gpu, Inputs(gpu.device), sizes))
    assert results and [result for result in results if not result.passed] == []


@pytest.mark.parametrize("card", [H100, RTX_PRO], ids=["sm_90", "sm_120"])
def test_every_tile_has_two_stages_and_spills_little(card):
    runtime = Recorder(card)
    serve(GpuKernels(runtime), msgspec.structs.replace(SHAPE, fp8_prompts=True), "fp8", "bfloat16")
    launched = {each: size for each, size in runtime.shared.items() if each.name == "fp8_gemm"}
    assert_sound(card, list(launched), launched)
    for kernel in launched:
        defines, text = dict(kernel.defines), report(kernel, card.capability)
        assert defines["STAGES"] >= 2
        assert int(re.search(r"(\d+) bytes spill stores", text)[1]) <= 48, kernel
        # With fewer registers at the start, setmaxnreg would wait for ever.
        if defines["WARPS"] == 8 and defines["TILES"] * defines["GROUP"] > 64:
            assert "Used 168 registers" in text, kernel
