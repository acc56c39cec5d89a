"""Ranks of several machines, here all on loopback."""

import dataclasses
import socket
from contextlib import ExitStack, closing

import pytest
from msgspec.structs import replace

from redline.engine.executor import nodes
from redline.engine.executor.messages import ToRank
from redline.engine.ipc.framing import Decoder
from redline.engine.launch import prepare
from redline.engine.process.handle import start_core_thread
from redline.spec.errors import EngineError, SettingError
from redline.spec.messages import Failed, Ping, Ready
from redline.spec.settings.kinds import Address
from tests.engine.front import Front, submit
from tests.engine.test_hybrid import COMMON
from tests.parallel.ports import free_port
from tests.parallel.test_layouts import QWEN


@pytest.fixture
def group(divisible, zygote):
    """Starts node 0, and gives its front and node 1's launch."""

    def start(**settings):
        settings = COMMON | {"model": divisible(QWEN), "tp_size": 2, "nnodes": 2} | settings
        settings["dist_init_addr"] = f"127.0.0.1:{free_port()}"
        handle = stack.enter_context(closing(start_core_thread(prepare(settings))))
        return Front(handle), prepare(settings | {"node_rank": 1})

    with ExitStack() as stack:
        yield start
    for rank in zygote.ranks:
        rank.wait(60)


def test_a_node_joins_past_strangers_serves_and_is_named_when_it_goes(group):
    front, launch = group()
    with (
        nodes._reach_node_zero(launch.settings, Ping()),  # knows the handshake, but is no node
        socket.create_connection(Address.parts(launch.settings.dist_init_addr)),  # says nothing
        socket.create_connection(Address.parts(launch.settings.dist_init_addr)) as stranger,
        nodes._reach_node_zero(launch.settings, nodes._join(launch, 1)) as connection,
    ):
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        rank = nodes.start_rank(launch, 1, None, "127.0.0.1", connection.fileno())
        assert isinstance(front.receive(), Ready)
    front.send(submit(0, [1, 2, 3], max_new_tokens=4))
    front.finish(1)
    with socket.socket() as late:
        assert late.connect_ex(("127.0.0.1", int(launch.settings.dist_init_addr[10:])))
    rank.kill()
    while not isinstance(message := front.receive(), Failed):
        pass
    assert message.message.startswith("rank 1 (TP1) on node 1 is gone")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda join: {"version": "0.0"}, "node 1 runs Redline '0.0'"),
        (lambda join: {"settings": join.settings | {"ep_size": "2"}}, "--ep-size is '2' on node 1"),
        (lambda join: {"shape": replace(join.shape, hidden=8)}, "another model"),
        (lambda join: {"weights": "0" * 32}, "node 1 has other weights"),
        (lambda join: {"rank": 0}, "two machines say that they are node 0"),
        (lambda join: {"cache_tokens": 640}, "give every node --max-total-tokens 640"),
    ],
)
def test_a_node_that_differs_is_refused_on_both_machines(group, change, words):
    front, launch = group()
    join, decoder, heard = nodes._join(launch, 1), Decoder(ToRank), []
    with nodes._reach_node_zero(launch.settings, replace(join, **change(join))) as connection:
        connection.settimeout(120)
        while data := connection.recv(1 << 16):
            heard += decoder.feed(data)
    assert heard == [front.receive()] and heard[0].bad_input and words in heard[0].message


def test_a_node_without_the_key_is_refused_and_node_zero_waits_on(group):
    front, launch = group(api_key="sesame")
    join = replace(nodes._join(launch, 1), version="0.0")
    for keys in None, ("other",):
        with pytest.raises(SettingError, match="--api-key of node 0"):
            nodes._reach_node_zero(dataclasses.replace(launch.settings, api_key=keys), join)
    with nodes._reach_node_zero(launch.settings, replace(join, version="0.9")):
        assert "runs Redline '0.9'" in front.receive().message


def test_each_side_gives_up_on_the_other_in_time(group):
    front, launch = group(dist_timeout=0.2)
    assert "node 1 did not join" in front.receive().message
    with pytest.raises(EngineError, match="node 0 could not be reached"):
        nodes.serve_node(launch)
