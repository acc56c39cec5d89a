"""Images on the GPU's kernels: on a card, and more briefly on the emulator."""

import json
import math
import shutil
import statistics

import pytest
import torch

import redline
from redline.checkpoint.dummy import DummyWeights
from redline.models.vision_tower import VisionTower
from redline.spec.model_config import read_shape
from tests.engine.test_exactness import assert_same_bits
from tests.engine.test_gpu_speculation import COMMON, FEW, HOT, gpu  # noqa: F401
from tests.engine.test_images import SHORT, crowd, generate
from tests.pictures import (
    QWEN4_SEEING,
    QWEN_TOWER,
    SEEING,
    picture,
    prompt_of,
    reference_logprobs,
    reference_model,
)
from tests.worker.gpu.test_worker import BF16_LOGPROB_ERROR

pytestmark = pytest.mark.usefixtures("full_depth")

PROMPT = prompt_of(3, picture(56, 48, 1), 2, picture(24, 104, 2), 4)
LONG_REPLY = 300


def with_all_experts(model, tmp_path):
    """Every token takes all the experts, since bf16 would choose others than fp32 in a near tie."""
    folder = shutil.copytree(model, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["num_experts_per_tok"] = config["text_config"]["num_experts"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("family", [SEEING, QWEN4_SEEING])
def test_logprobs_are_transformers_and_drafts_change_no_bit(gpu, tiny_model, tmp_path, family):  # noqa: F811
    folder = with_all_experts(tiny_model(family), tmp_path)
    request = (*PROMPT, SHORT | HOT | FEW | {"sampling_seed": 1})
    with redline.Engine(folder, speculative_algorithm="NONE", **gpu) as engine:
        [alone] = generate(engine, [request], score_prompts=True)
    reply = [token for _, token, _ in alone["output_token_logprobs"]]
    found = alone["input_token_logprobs"][1:] + alone["output_token_logprobs"]
    pairs = zip(found, reference_logprobs(folder, *PROMPT, reply), strict=True)
    errors = [abs(ours[0] - theirs) for ours, theirs in pairs]
    # The first image, the tokens past a chunk and the indexer's budget, and the reply.
    for part in errors[4:46], errors[64:-6], errors[-6:]:
        assert statistics.median(part) < BF16_LOGPROB_ERROR, errors

    with redline.Engine(folder, speculative_algorithm="NEXTN", **gpu) as engine:
        _, drafted = generate(engine, [*crowd(1), request])
        [warm] = generate(engine, [request])
    assert warm["cached_tokens"] == 64
    assert_same_bits([drafted, warm], [alone] * 2, ["output"])


@pytest.mark.gpu
def test_a_reply_goes_on_from_the_positions_that_its_images_left(tiny_model, tmp_path, monkeypatch):
    """A wrong position moves a logprob no more than bf16 does, so it takes many tokens to tell."""
    folder = with_all_experts(tiny_model(SEEING), tmp_path)
    sampling = SHORT | HOT | {"max_new_tokens": LONG_REPLY, "sampling_seed": 1}
    with redline.Engine(folder, **COMMON) as engine:
        [result] = generate(engine, [(*PROMPT, sampling)])
    found, reply, _ = zip(*result["output_token_logprobs"], strict=True)

    def error():
        return math.dist(found, reference_logprobs(folder, *PROMPT, reply)[-LONG_REPLY:])

    def by_token_count(*arguments, **options):
        positions, offsets = by_axes(*arguments, **options)
        positions[..., -LONG_REPLY:] = torch.arange(positions.shape[-1])[-LONG_REPLY:]
        return positions, offsets

    right, model = error(), reference_model(folder).model
    by_axes = model.get_rope_index
    monkeypatch.setattr(model, "get_rope_index", by_token_count)
    assert right < error()


@pytest.mark.gpu
@pytest.mark.parametrize("side", [4096, 1088])
def test_the_published_tower_keeps_to_its_budget_and_repeats_its_bits(tiny_model, side):
    device, shape = torch.device("cuda:0"), read_shape(tiny_model(SEEING))
    pixels = torch.randint(256, (side, side, 3), dtype=torch.uint8, device=device)
    before = torch.cuda.memory_allocated()
    tower = VisionTower(QWEN_TOWER, DummyWeights(shape, device, 0).tensor, device)
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_sync_debug_mode("error")  # a wait for the device would stall the next step
    try:
        first = tower(pixels)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    peak = torch.cuda.max_memory_allocated() - before
    assert peak < tower.nbytes + QWEN_TOWER.activation_bytes(2, (side // 32) ** 2)
    assert first.isfinite().all() and torch.equal(first, tower(pixels))
