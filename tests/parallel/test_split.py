"""A prefill core and a decode core, with NIXL between them."""

import os
import signal
import socket
import time
from contextlib import ExitStack, closing

import pytest
import torch
from msgspec.structs import replace

from redline.engine.launch import prepare
from redline.engine.process.handle import start_core_thread
from redline.parallel.transfer import KvTransfer
from redline.spec.messages import Abort, Bootstrap, Failed, Ping, Ready
from redline.spec.parallel import ParallelConfig
from tests.engine.front import Front, submit
from tests.engine.test_exactness import request
from tests.engine.test_hybrid import COMMON
from tests.parallel.ports import free_port
from tests.parallel.test_layouts import (
    DEEPSEEK,
    GLM,
    GLM_FLASH,
    HYBRID,
    QWEN,
    QWEN_FLASH,
    speculation,
)

pytest.importorskip("nixl")
pytestmark = pytest.mark.usefixtures("full_depth")

FEW = ((7, 100.0), (70, 100.0), (170, 100.0))
LENGTHS = 300, 129, 64, 5, 257


@pytest.fixture
def start(divisible, zygote):
    def start(family, **settings):
        launch = prepare({"model": divisible(family), **COMMON, **settings})
        front = Front(stack.enter_context(closing(start_core_thread(launch))))
        front.first = front.receive()
        return front

    with ExitStack() as stack:
        yield start


@pytest.fixture
def pair(start):
    def pair(family, decode_only=None, **settings):
        port = free_port()
        prefill = start(
            family, disaggregation_mode="prefill", disaggregation_bootstrap_port=port, **settings
        )
        decode = start(family, disaggregation_mode="decode", **settings | (decode_only or {}))
        assert isinstance(prefill.first, Ready) and isinstance(decode.first, Ready)
        return prefill, decode, port

    return pair


def pair_request(number, length, port=None, new_tokens=20):
    prompt, _ = request(length, 0, {}, length)
    plain = submit(
        number, prompt, max_new_tokens=new_tokens, seed=number, logit_bias=FEW, logprobs=True
    )
    return replace(plain, bootstrap=port and Bootstrap("127.0.0.1", port, 1000 + number))


def error_of(front):
    while not (finished := front.receive().finished):
        pass
    assert finished[0].reason == "error"
    return finished[0].message


def assert_nothing_is_held(front):
    front.send(Ping())
    while (load := front.receive().load).used_tokens or load.queued or load.running:
        pass


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        (HYBRID, ParallelConfig()),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (QWEN, ParallelConfig(dp=2)),
                (GLM, ParallelConfig(2, dp=2, dp_attention=True)),
                (HYBRID, ParallelConfig(tp=2, pp=2)),
                (GLM_FLASH, ParallelConfig(tp=2)),
                (QWEN_FLASH, ParallelConfig()),
                (DEEPSEEK, ParallelConfig()),
                (DEEPSEEK, ParallelConfig(tp=2)),
            ]
        ),
    ],
    ids=str,
)
def test_a_pair_gives_one_servers_bits(start, pair, family, layout):
    settings = layout.settings | speculation(family)
    single = start(family, **settings)
    single.send(*(pair_request(n, length) for n, length in enumerate(LENGTHS)))
    single.finish(len(LENGTHS))
    # Two rows, so that offers have to wait for room.
    prefill, decode, port = pair(family, {"max_running_requests": 2}, **settings)
    prefill.send(pair_request(0, LENGTHS[0], port, 1))
    prefill.finish(1)  # its claim comes late, and the others' early
    decode.send(*(pair_request(n, length, port) for n, length in enumerate(LENGTHS)))
    prefill.send(*(pair_request(n, length, port, 1) for n, length in enumerate(LENGTHS) if n))
    decode.finish(len(LENGTHS))
    prefill.finish(len(LENGTHS))
    assert decode.answers == single.answers
    assert [decode.cached[n] for n in range(len(LENGTHS))] == [256, 128, 0, 0, 256]
    for front in prefill, decode:
        assert_nothing_is_held(front)


@pytest.mark.slow
def test_an_idle_nixl_agent_sleeps():
    with closing(KvTransfer([torch.zeros(1, 4, 16)], loopback=True)):
        before = time.process_time()
        time.sleep(2)
        assert time.process_time() - before < 0.2


def never_end_a_read():
    KvTransfer.ended = lambda kv_transfer, ended=KvTransfer.ended: (
        {} if kv_transfer._reads else ended(kv_transfer)
    )


@pytest.mark.parametrize("killed", ["prefill", pytest.param("decode", marks=pytest.mark.slow)])
def test_killing_a_half_during_a_read_leaks_nothing_on_the_other(pair, zygote, killed):
    zygote.prepare = never_end_a_read
    prefill, decode, port = pair(QWEN, dp_size=2)
    prefill.send(pair_request(0, 300, port, 1))
    decode.send(pair_request(0, 300, port))
    prefill.finish(1)
    for front in prefill, decode:
        while not front.receive().load.used_tokens:
            pass
    os.kill(zygote.ranks[0 if killed == "prefill" else 2].pid, signal.SIGKILL)
    if killed == "prefill":
        assert f"the prefill server at 127.0.0.1:{port} " in error_of(decode)
    survivor = decode if killed == "prefill" else prefill
    assert_nothing_is_held(survivor)
    survivor.send(pair_request(1, 300))
    survivor.finish(1 + (killed == "decode"))
    assert len(survivor.answers[1].tokens) == 20


def test_a_claim_that_cannot_be_met_is_an_error_with_its_cause(start, pair):
    _, decode, port = pair(QWEN, {"disaggregation_timeout": 0.3})
    decode.send(pair_request(0, 100, port))
    assert "did not compute the prompt in 0.3 s" in error_of(decode)
    other = start(QWEN, disaggregation_mode="decode", kv_cache_dtype="fp8_e4m3")
    other.send(pair_request(1, 100, port))
    assert "differs from this server in --kv-cache-dtype: 'bf16', not 'fp8_e4m3'" in error_of(other)
    taken = start(QWEN, disaggregation_mode="prefill", disaggregation_bootstrap_port=port).first
    assert isinstance(taken, Failed) and "--disaggregation-bootstrap-port" in taken.message


def test_an_aborted_claim_and_a_stranger_leave_the_pair_working(pair):
    prefill, decode, port = pair(QWEN)
    with socket.create_connection(("127.0.0.1", port)) as stranger:
        stranger.sendall(b"GET /route HTTP/1.1\r\n\r\n")
    decode.send(pair_request(0, 200, port), Abort(0), pair_request(1, 100, port))
    prefill.send(pair_request(0, 200, port, 1), pair_request(1, 100, port, 1))
    decode.finish(1)
    prefill.finish(2)
    assert decode.cached == {1: 64}
    for front in prefill, decode:
        assert_nothing_is_held(front)
