"""Chunks sized by time, on a simulated device that is slower at longer contexts."""

import numpy as np
import pytest

from redline.scheduler.config import SchedulerConfig
from redline.scheduler.scheduler import Scheduler
from redline.spec.sampling import Sampling
from redline.spec.step import SpanKind, StepResult

LONG = 100_000


def seconds_of(step):
    """About an H200 with a 122B model. Its attention is dearer than the scheduler is told."""
    prompts = step.kinds != SpanKind.DECODE
    tokens, middles = step.lengths[prompts], (step.starts + step.lengths / 2)[prompts]
    return 0.004 + 0.018 * prompts.any() + float(tokens @ (36e-6 + 0.6e-9 * middles))


class Device:
    def __init__(self, step_seconds=0.16):
        sizes = {"rows": 256, "pages": 8000, "context": 2 * LONG, "chunk_tokens": 8192}
        config = SchedulerConfig(
            **sizes, vocab=9, reuse="nothing", step_seconds=step_seconds, attention_parity=80_000
        )
        self.scheduler, self.steps, self.now, self.times = Scheduler(config), [], 0.0, {}

    def submit(self, length, new=1):
        request = len(self.times)
        self.times[request] = [self.now]
        self.scheduler.submit(request, np.ones(length, np.int32), Sampling(max_new_tokens=new))
        return self.times[request]

    def run(self, until):
        scheduler = self.scheduler
        while not until():
            if (
                len(self.steps) < 2
                and not scheduler.should_plan_late
                and (plan := scheduler.plan())
            ):
                self.steps.append(plan.step)
                continue
            step = self.steps.pop(0)
            reads, seconds = len(step.read_tokens), seconds_of(step)
            result = StepResult(np.ones(reads, np.int32), np.zeros(reads), busy_seconds=seconds)
            self.now += seconds
            for request in np.frombuffer(scheduler.commit(result).requests, np.int64).tolist():
                self.times[request].append(self.now)

    def first_token(self, length):
        times = self.submit(length)
        self.run(lambda: len(times) > 1)
        return times[1] - times[0]


def test_a_long_prompt_alone_loses_little_to_its_smaller_chunks():
    assert Device().first_token(LONG) < 1.03 * Device(step_seconds=0).first_token(LONG)


def test_a_stream_keeps_moving_beside_a_long_prompt_which_is_not_much_slower():
    device = Device()
    stream = device.submit(10, new=10_000)
    device.run(lambda: len(stream) > 5)
    assert device.first_token(LONG) < 1.25 * Device(step_seconds=0).first_token(LONG)
    assert np.diff(stream).max() < 0.2


def test_a_stream_keeps_moving_in_a_burst():
    device = Device()
    stream = device.submit(10, new=10_000)
    device.run(lambda: len(stream) > 5)
    burst = [device.submit(1000, new=50) for _ in range(200)]
    device.run(lambda: all(len(times) > 1 for times in burst))
    assert np.diff(stream).max() < 0.2


@pytest.mark.parametrize("has_stream", [False, True])
@pytest.mark.parametrize("after", [0.1, 2, 6])
def test_a_short_prompt_waits_little_behind_a_long_one(after, has_stream):
    device = Device()
    if has_stream:
        device.submit(10, new=10_000)
    device.submit(LONG)
    device.run(lambda: device.now > after)
    # At worst, it arrived as the step that has just ended began.
    assert device.first_token(200) + (0.17 if has_stream else 0.41) < 0.5


def test_short_prompts_with_nothing_else_to_serve_fill_whole_chunks():
    device = Device()
    for _ in range(32):
        device.submit(1024)
    device.run(lambda: device.scheduler.idle)
    assert device.scheduler.committed_steps == 4
