"""Compiles the attention kernels that serving GLM-5.3-Flash launches, for each card."""

import pytest
from msgspec.structs import replace

from benchmarks.harness.shapes import GLM_FLASH, random_shape
from redline.kernels.gpu import GpuKernels
from redline.spec.parallel import ParallelConfig
from redline.spec.sharding import check_layout
from redline.worker.trial import some_layers
from tests.kernels.test_gpu_builds import Recorder, assert_sound, each_card, sample, serve

OPERATIONS = "ops/delta/", "ops/mla/", "ops/indexer/", "ops/compressor/"


@pytest.mark.slow
@each_card
def test_they_compile_and_fit_the_card_on_one_to_eight_ranks(card):
    runtime, shape = Recorder(card), some_layers(random_shape("bf16", GLM_FLASH), 4)
    shape = replace(shape, drafts=3, uses_draft_head=True)
    assert shape.gpu_obstacle is None
    for ranks, cache_dtype in (1, "fp8_e4m3"), (4, "bfloat16"), (8, "fp8_e4m3"):
        check_layout(shape, layout := ParallelConfig(ranks), on_gpu=True)
        serve(GpuKernels(runtime), shape, "bf16", cache_dtype, layout=layout)
    own = {
        each: size for each, size in runtime.shared.items() if each.source.startswith(OPERATIONS)
    }
    assert_sound(card, sample(own), own)
