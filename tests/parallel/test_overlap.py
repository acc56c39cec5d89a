"""Two-batch overlap: a step that runs as two halves gives the bits of a whole one."""

import dataclasses
from functools import partial

import numpy as np
import pytest

import redline
from benchmarks.harness import shapes
from redline.engine.executor import worker_process
from redline.parallel.ranks import first_alone
from redline.spec.cost.collectives import overlap_tokens
from redline.spec.parallel import ParallelConfig
from redline.spec.step import SpanKind, Step
from redline.worker import start as worker_start
from redline.worker.gpu.input_buffer import decoded_last
from redline.worker.inputs import StepInputs
from tests.engine.test_exactness import assert_same_bits, generate, request
from tests.engine.test_gpu_speculation import FEW, HOT, gpu  # noqa: F401
from tests.parallel.test_gpu_ranks import SMALL, emulate
from tests.parallel.test_layouts import (
    DEEPSEEK,
    GLM,
    GLM_FLASH,
    HYBRID,
    QWEN,
    QWEN_FLASH,
    speculation,
)


def in_halves(cache, least_tokens):
    """Gloo cannot overlap anything, so no setting splits the steps of CPU ranks."""
    emulate(cache, 2000)
    start = worker_process.start_worker

    def splitting(config, ranks, loaded):
        return start(config, dataclasses.replace(ranks, overlap_tokens=least_tokens), loaded)

    worker_process.start_worker = splitting


@pytest.mark.slow
def test_four_ranks_get_the_same_bits_from_halves(divisible, zygote, pytestconfig):
    cache, answers = pytestconfig.cache.mkdir("emulator"), []
    settings = SMALL | {"device": "cpu", "tp_size": 4, "ep_size": 4, "max_running_requests": 4}
    for zygote.prepare in (partial(in_halves, cache, least) for least in (0, 32)):
        with redline.Engine(divisible(QWEN), **settings, speculative_algorithm="NONE") as engine:
            answers.append(generate(engine, [request(45, 2, HOT, 0)], score_prompts=True))
    assert_same_bits(*answers)


@pytest.mark.slow
@pytest.mark.usefixtures("full_depth")
@pytest.mark.parametrize("family", [GLM, DEEPSEEK, HYBRID, GLM_FLASH, QWEN_FLASH])
def test_halves_change_no_bit_in_any_family(gpu, divisible, monkeypatch, family):  # noqa: F811
    """The first of two ranks runs alone. Cuts fall off the prompts' grid, and beside decoding."""
    start, answers = worker_start.start_worker, []
    settings = gpu | speculation(family) | {"chunked_prefill_size": 128, "context_length": 256}
    requests = [request(length, 3, HOT | FEW, length) for length in (13, 141)]

    def start_alone(least_tokens, config):
        ranks = dataclasses.replace(
            first_alone(ParallelConfig(2, ep=2)), overlap_tokens=least_tokens
        )
        return start(dataclasses.replace(config, rank=ranks.info), ranks)

    for least_tokens in 0, 32:
        monkeypatch.setattr(worker_start, "start_worker", partial(start_alone, least_tokens))
        with redline.Engine(divisible(family), **settings) as engine:
            answers.append(generate(engine, requests, score_prompts=False))
            answers[-1] += generate(engine, requests[1:], score_prompts=False)  # from a snapshot
    assert_same_bits(*answers, ["output"])
    assert answers[1][-1]["cached_tokens"] == 128


def test_on_a_gpu_a_rows_prompt_comes_before_its_replayed_tokens():
    spans = [(2, 9, 2, SpanKind.DECODE), (0, 3, 2, SpanKind.REPLAY), (0, 0, 3, SpanKind.PREFILL)]
    rows, starts, lengths, kinds = np.array(spans, np.int32).T
    ids, reads = np.arange(7, dtype=np.int32), np.array([0, 3, 6], np.int32)
    step = Step(rows, starts, lengths, kinds, ids, reads, reads, Step.empty().new_pages)
    inputs, firsts = decoded_last(step, StepInputs.of(step, np.zeros((3, 1), np.int32)))
    assert inputs.tokens[2].tolist() == [0, 1, 2, 3, 4, 9, 10] and firsts.tolist() == [5, 3, 0]
    assert inputs.tokens[0][inputs.reads[0]].tolist() == [0, 3, 6]


def test_a_step_is_split_only_where_the_hidden_time_pays_for_reading_the_weights_twice():
    glm, qwen = (shapes.random_shape("nvfp4", each) for each in (shapes.GLM, "Qwen3.5-122B-A10B"))
    assert overlap_tokens(glm, ParallelConfig(8), 25e9) == 1024
    # A rank reads 0.7 GB a layer, in 0.46 ms. A token's one hidden sum sends 6,144 bytes.
    assert overlap_tokens(qwen, ParallelConfig(2), 50e9) == pytest.approx(3800, rel=0.15)
    assert overlap_tokens(qwen, ParallelConfig(2), 400e9) > 8192 + 1024
    for layout in ParallelConfig(pp=2), ParallelConfig(8, dp=2, dp_attention=True):
        assert overlap_tokens(glm, layout, 25e9) == 0
