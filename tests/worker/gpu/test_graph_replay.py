"""A race shows as a rare changed bit, so whole layers at full width are replayed many times."""

from functools import partial

import pytest
import torch
from msgspec.structs import replace

from benchmarks.harness.shapes import DEEPSEEK, GLM, GLM_FLASH, HYBRID, QWEN_FLASH, random_shape
from redline.kernels.cuda.timing import GraphTimer
from redline.spec.buckets import buckets
from redline.worker.trial import TrialModel
from tests.kernels.gpu_kernels import open_kernels

REPLAYS, ROWS = 1000, 96


def from_the_start(trial, batch):
    if batch.state:
        trial.request_states.zero_()
    return trial.model.forward(batch, trial.caches)


def check_replays(forward):
    eager, changed = forward().clone(), torch.zeros((), dtype=torch.int64, device="cuda")
    assert eager.isfinite().all()
    graph = GraphTimer().capture(lambda: changed.add_((forward() != eager).sum()))
    for _ in range(REPLAYS):
        graph.replay()
    assert int(changed) == 0, f"{len(eager)} tokens"
    return eager


@pytest.mark.gpu
@pytest.mark.parametrize("model", [HYBRID, QWEN_FLASH, GLM, GLM_FLASH, DEEPSEEK])
def test_every_replay_of_every_bucket_gives_the_bits_of_eager_launches(model, pytestconfig):
    kernels = open_kernels("cuda", pytestconfig)
    trial = TrialModel(kernels, random_shape("nvfp4", model), 4, rows=ROWS, context=4096)
    forwards = [partial(from_the_start, trial, trial.batch(rows)) for rows in buckets(ROWS)]
    with kernels.runtime.dry_run():
        for forward in forwards:
            forward()
    for forward in forwards:
        check_replays(forward)


@pytest.mark.gpu
@pytest.mark.parametrize(("model", "ranks"), [(HYBRID, 4), (GLM, 8), (DEEPSEEK, 4)])
def test_fp8_prompts_replay_alike_and_change_no_generated_token(model, ranks, pytestconfig):
    kernels, prompt, rows = open_kernels("cuda", pytestconfig), 200, 8

    def step_with(fp8_prompts):
        torch.manual_seed(0)  # for the cache's contents
        shape = replace(random_shape("fp8", model, ranks), fp8_prompts=fp8_prompts)
        trial = TrialModel(kernels, shape, 4, rows=rows + 1)
        batch = trial.batch(prompt, beside=rows)
        with kernels.runtime.dry_run():
            from_the_start(trial, batch)
        return lambda: from_the_start(trial, batch)[: prompt + rows]

    plain, forward = step_with(False)().float(), step_with(True)
    rounded = check_replays(forward).float()
    assert torch.equal(rounded[prompt:], plain[prompt:])
    errors = (rounded - plain).norm(dim=1) / plain.norm(dim=1)
    assert 0 < errors[:prompt].median() < 0.2
