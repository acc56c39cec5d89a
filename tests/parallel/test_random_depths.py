"""Steps that run the MTP head, steps that only copy and steps without drafts, in any order.

Each DP rank draws its own depths, so ranks that share their experts disagree about the head.
"""

import random
from functools import partial

import pytest

import redline
from redline.scheduler.depth import Depths, DraftDepth
from redline.spec.parallel import ParallelConfig
from tests.engine.test_exactness import GREEDY, SEEDED, assert_same_bits, generate, request
from tests.engine.test_gpu_speculation import FEW, HOT
from tests.kernels.gpu_kernels import open_kernels
from tests.models.dspark_reference import with_dspark
from tests.parallel.test_gpu_ranks import SMALL, emulate
from tests.parallel.test_layouts import DEEPSEEK, GLM, HYBRID
from tests.worker.gpu.nan_cache import NanCacheWorker

DSPARK = "dspark"
ONE, PIPELINE = ParallelConfig(), ParallelConfig(pp=2)
DP_ATTENTION = ParallelConfig(2, dp=2, ep=2, dp_attention=True)
BOTH = ParallelConfig(2, pp=2, dp=2, ep=2, dp_attention=True)
SLOW = [
    (HYBRID, BOTH, "cpu"),
    (GLM, DP_ATTENTION, "cpu"),
    (DSPARK, PIPELINE, "cpu"),
    (DSPARK, DP_ATTENTION, "cpu"),
    (HYBRID, ONE, "emulated"),
    (HYBRID, PIPELINE, "emulated"),
    (HYBRID, DP_ATTENTION, "emulated"),
]


@pytest.fixture
def drawn(monkeypatch):
    """The depths of the steps so far."""
    generator, drawn = random.Random(0), []

    def choose(self, repeating):
        new = generator.choice([0, generator.randint(1, self._most)])
        drawn.append(Depths(new, generator.randint(new, self._most), new))
        return drawn[-1]

    monkeypatch.setattr(DraftDepth, "choose", choose)
    return drawn


def requests(tokens):
    """The first two repeat themselves, and the second starts just before a page ends."""
    _, only_seven = request(1, 2 * tokens, GREEDY | {"logit_bias": {"7": 100}}, 1)
    _, two = request(1, tokens, SEEDED | {"logit_bias": {"7": 100, "70": 100}}, 2)
    pattern = request(9, tokens, {"regex": "[ab]{99}", "temperature": 1}, 4)
    return [
        ([7] * 12, only_seven),
        ([7, 70, 7] * 20, two),
        request(3, tokens, HOT | FEW, 3),
        pattern,
    ]


@pytest.mark.parametrize(
    ("family", "layout", "kernels"),
    [(HYBRID, ONE, "cpu"), *(pytest.param(*each, marks=pytest.mark.slow) for each in SLOW)],
    ids=str,
)
def test_random_depths_change_no_bit(
    request, divisible, tmp_path, monkeypatch, drawn, family, layout, kernels
):
    folder = divisible(DEEPSEEK if family == DSPARK else family)
    if family == DSPARK:
        folder = with_dspark(folder, tmp_path / "model")
    if layout.gpus > 1:
        zygote = request.getfixturevalue("zygote")
        if kernels == "emulated":
            zygote.prepare = partial(emulate, request.config.cache.mkdir("emulator"), 2000)
    elif kernels == "emulated":
        opened = open_kernels(kernels, request.config), NanCacheWorker
        monkeypatch.setattr("redline.worker.start._open_device", lambda _: opened)
    settings = SMALL | layout.settings | {"device": "cpu", "max_running_requests": 4}

    def replies(**speculation):
        with redline.Engine(folder, **settings, **speculation) as engine:
            return generate(engine, requests(40 if kernels == "cpu" else 10), score_prompts=False)

    drafted = replies(speculative_algorithm="NEXTN", speculative_num_steps=4)
    assert_same_bits(drafted, replies(speculative_algorithm="NONE"), ["output"])
    assert any(each.repeating and not each.head_passes for each in drawn)
    assert drafted[0]["spec_accept_length"] > 1.5
