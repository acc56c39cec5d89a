"""A race shows as a rare changed bit, so whole layers at full width are replayed many times."""

from functools import partial

import pytest
import torch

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
        eager, changed = forward().clone(), torch.zeros((), dtype=torch.int64, device="cuda")
        assert eager.isfinite().all()
        graph = GraphTimer().capture(lambda: changed.add_((forward() != eager).sum()))  # noqa: B023
        for _ in range(REPLAYS):
            graph.replay()
        assert int(changed) == 0, f"{len(eager)} rows"
