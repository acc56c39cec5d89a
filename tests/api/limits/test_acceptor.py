"""New connections: in bursts, given up, and beyond the limit on open files."""

import asyncio
import contextlib
import os
import resource
import select
import socket
import struct

import psutil
import pytest
import uvloop

from redline.api.limits.acceptor import ACCEPTS_PER_TURN, Acceptor
from tests.api.scripted import PATIENCE
from tests.api.served import Served

HEALTH = b"GET /health HTTP/1.1\r\nHost: t\r\nConnection: close\r\n\r\n"


class Door:
    """A listener that notes in which turn of the loop each connection was made."""

    def __init__(self, stack):
        self._stack = stack
        self.listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))
        self.turn, self.turns, self.blocking = 0, [], []

    def knock(self):
        return self._stack.enter_context(
            socket.create_connection(self.listener.getsockname(), PATIENCE)
        )

    def open(self):
        door = self

        class Greeter(asyncio.Protocol):
            def connection_made(self, transport):
                door.turns.append(door.turn)
                door.blocking.append(os.get_blocking(transport.get_extra_info("socket").fileno()))
                transport.write(b"hello")
                transport.close()

        return Acceptor(self.listener, Greeter, make_room=lambda count: None)

    async def take(self, count):
        acceptor = self.open()
        async with asyncio.timeout(PATIENCE):
            while len(self.turns) < count:
                self.turn += 1
                await asyncio.sleep(0)
            await acceptor.close()


@pytest.fixture
def door():
    with contextlib.ExitStack() as stack:
        yield Door(stack)


def test_a_burst_is_taken_a_full_batch_in_each_turn(door):
    clients = [door.knock() for _ in range(2 * ACCEPTS_PER_TURN + 5)]
    uvloop.run(door.take(len(clients)))

    first = door.turns[0]
    batches = [door.turns.count(first + turn) for turn in range(3)]
    assert batches == [ACCEPTS_PER_TURN, ACCEPTS_PER_TURN, 5]
    assert {client.recv(8) for client in clients} == {b"hello"}
    assert not any(door.blocking)


def test_a_client_that_has_gone_keeps_nobody_out(door, caplog):
    with door.knock() as gone:
        gone.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # a reset
    waiting = door.knock()
    uvloop.run(door.take(1))

    assert waiting.recv(8) == b"hello"
    assert not caplog.records


def test_closing_waits_for_the_connections_that_were_taken_and_takes_no_more(door):
    async def close_at_once():
        door.knock()
        acceptor = door.open()
        while select.select([door.listener], [], [], 0)[0]:
            await asyncio.sleep(0)
        await acceptor.close()
        assert len(door.turns) == 1
        door.knock()
        await asyncio.sleep(0.05)

    uvloop.run(close_at_once())
    assert len(door.turns) == 1


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_without_a_descriptor_left_connections_wait_and_the_log_says_why(tiny_model):
    with Served(tiny_model("llama")) as served, contextlib.ExitStack() as stack:
        pid, base = served.process.pid, served.http.base_url
        most = psutil.Process(pid).num_fds() + 4
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (most, most))
        clients = [
            stack.enter_context(socket.create_connection((base.host, base.port), PATIENCE))
            for _ in range(24)
        ]
        served.read_until("Too many open files; raise the hard limit of `ulimit -n`")
        for client in clients:
            client.sendall(HEALTH)

        assert {client.recv(12) for client in clients} == {b"HTTP/1.1 200"}
        served.process.terminate()
        assert served.wait() == 0
        assert served.log.count("New connections must wait") == 1
