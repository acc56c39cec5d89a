"""The handshake, and what a listener does with callers that do not complete it."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from redline.engine.ipc import listener as listener_module
from redline.engine.ipc.handshake import Handshake, HandshakeError, KeyMismatchError
from redline.engine.ipc.link import exchange
from redline.engine.ipc.listener import Listener, listen

SECONDS = 60


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def open_port(stack):
    """Gives a listener, and a function that connects to it."""

    def open_port(keys=None):
        bound = listen("127.0.0.1", 0, "")
        address = bound.getsockname()
        listener = stack.enter_context(closing(Listener(bound, Handshake("test", keys))))
        return listener, lambda: stack.enter_context(socket.create_connection(address, SECONDS))

    return open_port


def call(connection, keys=None, service="test"):
    Handshake(service, keys).call(connection, time.monotonic() + SECONDS, b"hello")


def first_messages(listener):
    exchange([listener], 1000 * SECONDS)
    callers = listener.take()
    for connection, _ in callers:
        connection.close()
    return [message for _, message in callers]


def everything_from(connection):
    return b"".join(iter(lambda: connection.recv(4096), b""))


@pytest.mark.parametrize(("ours", "theirs"), [(None, None), (["a", "b"], ["c", "b"])])
def test_a_caller_that_shares_a_key_is_handed_over(open_port, ours, theirs):
    listener, connect = open_port(ours)
    call(connect(), theirs)
    assert first_messages(listener) == [b"hello"]


@pytest.mark.parametrize(("ours", "theirs"), [(["a"], ["b"]), (["a"], None), (None, ["a"])])
def test_a_caller_that_shares_no_key_gets_nothing(open_port, ours, theirs):
    listener, connect = open_port(ours)
    with pytest.raises(KeyMismatchError):
        call(connection := connect(), theirs)
    assert everything_from(connection) == b"" and listener.take() == []


def test_a_caller_sends_nothing_to_another_service():
    ours, theirs = socket.socketpair()
    with theirs:
        with ours, pytest.raises(HandshakeError, match="another protocol"):
            theirs.sendall(b"redline other".ljust(32))
            call(ours, ["sesame"])
        assert everything_from(theirs) == b""


def test_an_impostor_learns_no_key_and_can_neither_reflect_nor_replay_a_proof(open_port):
    ours, impostor = socket.socketpair()
    with ours, impostor, ThreadPoolExecutor(1) as pool:
        calling = pool.submit(call, ours, ["sesame"])
        impostor.sendall(b"redline test".ljust(32) + bytes(32))
        heard = impostor.recv(4096)
        impostor.sendall(heard[-32:])
        assert isinstance(calling.exception(), KeyMismatchError) and b"sesame" not in heard
    listener, connect = open_port(["sesame"])
    (replay := connect()).sendall(heard)
    assert everything_from(replay)[64:] == bytes(32) and listener.take() == []


def test_a_silent_connection_expires_with_only_a_name_and_a_nonce(open_port, monkeypatch):
    monkeypatch.setattr(listener_module, "_HANDSHAKE_SECONDS", 0.05)
    _, connect = open_port(["sesame"])
    assert len(everything_from(connect())) == 64


def test_silent_connections_are_bounded_and_lock_nobody_out(open_port, monkeypatch):
    monkeypatch.setattr(listener_module, "_HANDSHAKE_SECONDS", 10 * SECONDS)
    monkeypatch.setattr(listener_module, "_MAX_HANDSHAKES", 4)
    listener, connect = open_port()
    silent = [connect() for _ in range(20)]
    call(connect())
    assert first_messages(listener) == [b"hello"]
    assert all(len(everything_from(connection)) <= 64 for connection in silent[:17])
