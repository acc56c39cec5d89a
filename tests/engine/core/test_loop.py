"""The step loop over its socket, with a fake worker."""

import dataclasses
import queue
import re
import select
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from redline.engine.core import step_log
from redline.engine.ipc.framing import Decoder, encode
from redline.engine.launch import Launch
from redline.engine.logs import configure_logging
from redline.engine.process.handle import start_core_thread
from redline.spec.errors import CheckpointError
from redline.spec.hardware import Hardware
from redline.spec.messages import Abort, Failed, Flush, Flushed, Ready, ToCore
from redline.spec.model_config import shape_of
from redline.spec.sampling import Sampling
from redline.spec.settings.resolve import resolve
from tests.engine.front import Front, submit
from tests.scheduler.driver import random_prompt
from tests.scheduler.simulation import VOCAB, FakeWorker, plain_answer

SHAPE = shape_of({
    "model_type": "llama", "vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 64,
    "num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 2**20,
})  # fmt: skip


def launch_of(**requested):
    requested = {"max_total_tokens": 4096, **requested}
    settings, shape = resolve(requested | {"speculative_algorithm": "NONE"}, SHAPE, Hardware(2**34))
    return Launch(Path(), shape, settings)


@pytest.fixture
def start():
    with ExitStack() as stack:

        def start(worker_class=FakeWorker, **requested):
            workers = []

            def make(config):
                sizes = {n: getattr(config, n) for n in ("rows", "pages", "context", "step_tokens")}
                workers.append(worker_class(**sizes, same_arithmetic=True))
                return workers[0]

            handle = start_core_thread(launch_of(**requested), worker=make)
            front = Front(stack.enter_context(closing(handle)))
            assert front.receive() == Ready(1, 2, 3, (4,))
            front.worker = workers[0]
            return front

        yield start


@pytest.mark.parametrize("size", [1, 3, 7, 1000])
def test_messages_survive_any_cut(size):
    messages = [submit(1, [5, 6, 7], seed=2**64 - 1), Flush(), Abort(1)]
    data, decoder = b"".join(map(encode, messages)), Decoder(ToCore)
    pieces = [data[start : start + size] for start in range(0, len(data), size)]
    assert [message for piece in pieces for message in decoder.feed(piece)] == messages


@pytest.mark.parametrize("overlap", [True, False])
def test_requests_get_their_answers_with_or_without_overlap(start, overlap):
    depths = set()

    class Watched(FakeWorker):
        def collect(self):
            depths.add(len(self.queue))
            return super().collect()

    front = start(Watched, disable_overlap_schedule=not overlap)
    prompts = [random_prompt(length, length) for length in (3, 70, 600)]
    front.send(*(submit(i, prompt, max_new_tokens=9) for i, prompt in enumerate(prompts)))
    front.finish(3)
    expected = [plain_answer(prompt, Sampling(max_new_tokens=9), True) for prompt in prompts]
    assert list(front.answers.values()) == expected
    assert max(depths) == 1 + overlap
    front.handle.close()
    assert front.worker.closed


def test_requests_that_arrive_during_the_first_step_all_join_the_second(start):
    class Joined(FakeWorker):
        def collect(self):
            if len(self.queue) == len(self.steps):  # none has been collected yet
                front.send(*(submit(i, [i, 2], max_new_tokens=3) for i in (1, 2, 3)))
            return super().collect()

    front = start(Joined)
    front.send(submit(0, [0, 2], max_new_tokens=3))
    front.finish(4)
    assert [len(step.admissions) for step in front.worker.steps[:3]] == [1, 3, 0]


def test_an_abort_returns_the_load_to_idle_and_then_the_core_is_silent(start):
    front = start(max_total_tokens=2**20)
    front.send(submit(0, [1, 2], max_new_tokens=10**6), Flush())
    while (message := front.receive()) != Flushed(False):
        front.apply(message)
    front.follow(lambda: front.load and front.load.running)
    front.send(Abort(0))
    front.follow(lambda: not front.load.used_tokens)
    assert (front.load.running, front.load.steps) == (0, len(front.worker.steps))
    front.send(Abort(0), Flush())
    assert front.receive() == Flushed(True)


def test_active_time_holds_the_hosts_share_of_a_step_and_no_wait_for_requests(start, monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(step_log, "time", clock)

    class Slow(FakeWorker):
        def collect(self):
            clock.now += 4
            return dataclasses.replace(super().collect(), busy_seconds=3)

    front = start(Slow)
    for request in range(2):
        clock.now += 1000
        front.send(submit(request, [1, 2], max_new_tokens=5))
        front.finish(request + 1)
    assert (front.load.steps, front.load.busy_seconds, front.load.active_seconds) == (10, 30, 40)


def test_an_idle_core_blocks_with_no_timeout(start, monkeypatch):
    timeouts, make_poll = queue.SimpleQueue(), select.poll

    class Poll:
        def __init__(self):
            self._poll = make_poll()
            self.register = self._poll.register

        def poll(self, timeout):
            timeouts.put(timeout)
            return self._poll.poll(timeout)

    monkeypatch.setattr(select, "poll", Poll)
    front = start()
    assert [timeouts.get(), timeouts.get()] == [0, None]
    front.handle.close()
    assert timeouts.empty()


def test_a_request_beyond_the_context_fails_alone(start):
    front = start()
    front.send(submit(0, [1], max_new_tokens=5000))
    [finished] = front.receive().finished
    assert finished.reason == "error" and "context length of 4096" in finished.message
    front.send(submit(1, [1], max_new_tokens=2))
    front.finish(1)
    assert len(front.answers[1].tokens) == 2


def test_both_sides_can_write_more_than_the_socket_holds(start):
    front = start()
    wide = {"max_new_tokens": 0, "prompt_logprobs_from": 1, "top_logprobs": 64}
    front.send(*(submit(i, random_prompt(4000), **wide) for i in range(4)))  # 10 MB of replies
    junk = submit(4, np.ones(2**20))
    for request in range(4, 10):  # 24 MB, each refused, sent before anything is read
        front.send(msgspec.structs.replace(junk, request=request))
    finished = []
    while len(finished) < 10:
        finished += front.receive().finished
    assert sorted(f.reason for f in finished) == ["error"] * 6 + ["length"] * 4


def test_a_failed_step_is_the_last_message(start):
    class Broken(FakeWorker):
        def collect(self):
            raise RuntimeError("the device is gone\nand more detail")

    front = start(Broken)
    front.send(submit(0, [1]))
    assert front.receive() == Failed("RuntimeError: the device is gone", bad_input=False)
    assert front.receive() is None and front.worker.closed


def test_a_bad_checkpoint_is_blamed_on_the_input():
    def make(config):
        raise CheckpointError("a tensor is missing")

    with closing(start_core_thread(launch_of(), worker=make)) as handle:
        assert Front(handle).receive() == Failed("a tensor is missing", bad_input=True)


def test_the_log_has_sglangs_lines(start, capsys):
    configure_logging("info")
    try:
        front = start(max_total_tokens=384, decode_log_interval=10)
        front.send(*(submit(i, random_prompt(70), max_new_tokens=200, seed=i) for i in range(2)))
        front.finish(2)
        front.handle.close()
    finally:
        configure_logging("warning")
    log, decimal = capsys.readouterr().err, r"\d+\.\d+"
    for line in (
        "KV Cache is allocated. dtype: torch.bfloat16, #tokens: 384, K size: F GB, V size: F GB",
        "max_total_num_tokens=384, chunked_prefill_size=256, max_prefill_tokens=16384, "
        "max_running_requests=6, context_len=384, available_cpu_mem=F GB",
        "Prefill batch, #new-seq: 2, #new-token: 76, #cached-token: 64, token usage: 0.50, "
        "#running-req: 0, #queue-req: 0, #pending-token: 0, cuda graph: False, "
        "input throughput (token/s): F",
        "Decode batch, #running-req: 2, #token: 192, token usage: 0.50, cuda graph: False, "
        "gen throughput (token/s): F, #queue-req: 0",
        "KV cache pool is full. Retract requests. #retracted_reqs: 1, #new_tokens_gained: 128, "
        "#new_token_ratio: F -> F",
    ):
        pattern = re.sub(r"\bF\b", lambda _: decimal, re.escape(line))
        assert re.search(rf"^\[\d{{4}}-\d\d-\d\d \d\d:\d\d:\d\d\] {pattern}$", log, re.MULTILINE)
    assert front.load.preemptions == front.preemptions[1] == 1 and front.load.tokens_per_s > 0
