"""What crosses between ranks, and that the way it crosses changes nothing."""

from functools import partial

import pytest

import redline
from redline.engine.executor.multiproc import MultiprocExecutor
from redline.engine.launch import prepare
from redline.spec.cost import collectives
from redline.spec.cost.collectives import step_exchanges
from redline.spec.parallel import ParallelConfig
from tests.engine.test_exactness import GREEDY, assert_same_bits, generate, request
from tests.engine.test_hybrid import COMMON
from tests.parallel.test_layouts import DEEPSEEK, GLM, HYBRID, QWEN

pytestmark = pytest.mark.usefixtures("full_depth")


def set_latency(nbytes):
    collectives._LATENCY_BYTES = nbytes


@pytest.mark.slow
def test_both_ways_to_sum_give_the_same_bits(divisible, zygote):
    answers = []
    for nbytes in 0, 2**40:
        zygote.prepare = partial(set_latency, nbytes)
        with redline.Engine(divisible(QWEN), tp_size=4, **COMMON) as engine:
            answers.append(generate(engine, [request(70, 4, GREEDY, 0)], score_prompts=True))
    assert_same_bits(*answers)


@pytest.fixture
def counted(monkeypatch):
    """For each step, what its ranks started: one of each stage, all of the first cache."""
    steps, poll = [], MultiprocExecutor.poll

    def poll_and_count(executor):
        timeout_ms, (replica_executor, *_) = poll(executor), executor.replica_executors
        if all(worker.results for worker in replica_executor.workers):
            executor.ping()
            executor._wait(lambda: not any(worker.asked_at for worker in executor.workers))
            firsts = [
                each.status for each in replica_executor.workers if not each.info.tensor.number
            ]
            steps.append([sum(s.collectives for s in firsts), sum(s.sent_bytes for s in firsts)])
        return timeout_ms

    monkeypatch.setattr(MultiprocExecutor, "poll", poll_and_count)
    return steps


@pytest.mark.parametrize(
    ("family", "layout", "algorithm", "latency"),
    [
        (HYBRID, ParallelConfig(tp=4, ep=2), "NEXTN", 3000),
        (DEEPSEEK, ParallelConfig(4, dp=2, dp_attention=True), "NEXTN", 640_000),
        *(
            pytest.param(*case, 640_000, marks=pytest.mark.slow)
            for case in [
                (QWEN, ParallelConfig(tp=2), None),
                (GLM, ParallelConfig(tp=2, pp=2), None),
                (GLM, ParallelConfig(4, dp=4, ep=4, dp_attention=True), "NEXTN"),
                (DEEPSEEK, ParallelConfig(2, pp=2, dp=2, dp_attention=True), None),
            ]
        ),
    ],
    ids=str,
)
def test_a_steps_collectives_and_bytes_are_the_plans(
    divisible, zygote, counted, monkeypatch, family, layout, algorithm, latency
):
    zygote.prepare = partial(set_latency, latency)
    monkeypatch.setattr(collectives, "_LATENCY_BYTES", latency)
    settings = (
        COMMON
        | layout.settings
        | {"speculative_algorithm": algorithm or "NONE", "speculative_num_steps": 3}
    )
    with redline.Engine(divisible(family), disable_overlap_schedule=True, **settings) as engine:
        generate(engine, [request(5, 12, {"logit_bias": {"7": 100}}, 0)], score_prompts=False)
    shape = prepare({"model": divisible(family), **settings}).shape
    planned = step_exchanges(shape, layout, 1, drafts=shape.drafts, on_gpu=False)
    found = [after - before for before, after in zip(*counted[:2], strict=True)]
    assert found == [len(planned), sum(each.sent_bytes for each in planned)]
