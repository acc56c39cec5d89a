"""Compiles, without a GPU, the kernel variants that only a model with a vision tower launches."""

import pytest
import torch
from msgspec.structs import replace

from benchmarks.harness.shapes import HYBRID, QWEN_FLASH, random_shape
from redline.kernels.gpu import GpuKernels
from redline.models.decoder import Decoder
from redline.models.vision_tower import VisionTower
from redline.worker.trial import some_layers
from tests.kernels.test_gpu_builds import META, Recorder, assert_sound, each_card, serve
from tests.pictures import QWEN_TOWER


@pytest.mark.slow
@each_card
def test_every_variant_for_images_compiles_and_fits_the_card(card, monkeypatch):
    tower = VisionTower(QWEN_TOWER, lambda tensor: torch.empty(tensor.shape, device=META), META)
    monkeypatch.setattr(Decoder, "tower", tower)
    runtime = Recorder(card)
    for model, cache_dtype in (HYBRID, "bfloat16"), (HYBRID, "fp8_e4m3"), (QWEN_FLASH, "bfloat16"):
        shape = replace(some_layers(random_shape("bf16", model), 4), vision=QWEN_TOWER)
        serve(GpuKernels(runtime), replace(shape, uses_vision=True), "bf16", cache_dtype)
    own = {
        kernel: shared
        for kernel, shared in runtime.shared.items()
        if {"IMAGE_SLOTS", "FEATURES"} & dict(kernel.defines).keys()
    }
    assert {kernel.name for kernel in own} == {"embed", "rope", "decode", "index_blocks"}
    assert_sound(card, list(own), own)
