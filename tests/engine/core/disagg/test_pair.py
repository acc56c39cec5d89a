"""What a pair refuses, and how its claims expire. Each half is a core on a thread."""

import dataclasses
import shutil
import socket
import threading
import time
from contextlib import ExitStack, closing, suppress

import numpy as np
import psutil
import pytest
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from redline.engine.core.disagg import connection, decode, prefill
from redline.engine.core.disagg.messages import (
    Claim,
    Expired,
    Greeting,
    KeepAlive,
    Offer,
    Release,
    Released,
    ToDecode,
)
from redline.engine.ipc.framing import Decoder, encode
from redline.engine.ipc.handshake import Handshake
from redline.engine.launch import prepare
from redline.engine.process.handle import start_core_thread
from redline.parallel.transfer import KvTransfer
from redline.scheduler.cache.keys import prefix_keys
from redline.spec.messages import Abort, Bootstrap, Ready
from tests.api.scripted import PATIENCE
from tests.engine.front import Front, submit
from tests.parallel.ports import free_port

pytest.importorskip("nixl")

SMALL = {"device": "cpu", "context_length": 384, "max_total_tokens": 512}  # one prompt fits


@pytest.fixture
def start(tiny_model):
    def start(mode, **settings):
        port, model = free_port(), {"model": tiny_model("qwen3_moe"), "served_model_name": "tiny"}
        half = {"disaggregation_mode": mode, "disaggregation_bootstrap_port": port}
        handle = start_core_thread(prepare(SMALL | model | half | settings))
        front = Front(stack.enter_context(closing(handle)))
        assert isinstance(front.receive(), Ready)
        front.port = port
        return front

    with ExitStack() as stack:
        yield start


def request(number, port=None, *, seed=None, host="127.0.0.1", **sampling):
    prompt = np.random.default_rng(number if seed is None else seed).integers(1, 200, 300)
    plain = submit(number, prompt, max_new_tokens=4, temperature=0, logprobs=True, **sampling)
    return replace(plain, bootstrap=port and Bootstrap(host, port, number))


def serve(front, *requests):
    """Returns the last one's answer."""
    count = len(front.preemptions) + len(requests)
    front.send(*requests)
    front.finish(count)
    return front.answers[requests[-1].request]


def errors_of(front, count=1):
    errors = []
    while len(errors) < count:
        errors += [each.message for each in front.receive().finished]
    return errors


class ScriptedDecode:
    """Claims the prompt of request 0, and then says only what the test tells it to."""

    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port))
        Handshake("bootstrap", None).call(self.socket, time.monotonic() + PATIENCE)
        self._decoder, self._heard = Decoder(ToDecode), []
        assert isinstance(self.receive(), Greeting)
        self.send(Claim(7, 0, prefix_keys(np.frombuffer(request(0).prompt, np.int32))))

    def send(self, *messages):
        self.socket.sendall(b"".join(map(encode, messages)))

    def receive(self):
        while not self._heard:
            data = self.socket.recv(1 << 16)
            assert data
            self._heard += self._decoder.feed(data)
        return self._heard.pop(0)

    def close(self):
        self.socket.close()


def test_a_prefill_server_with_one_other_expert_is_refused_and_nothing_is_cached(
    start, tiny_model, tmp_path
):
    folder = shutil.copytree(tiny_model("qwen3_moe"), tmp_path / "other")
    tensors = load_file(tiny_model("qwen3_moe") / "model.safetensors")
    tensors[next(name for name in tensors if ".experts." in name)][1] *= 2
    save_file(tensors, folder / "model.safetensors")
    other, receiver = start("prefill", model=folder), start("decode")
    serve(other, request(0, other.port))
    receiver.send(request(0, other.port))
    assert "differs from this server in the weights" in errors_of(receiver)[0]
    serve(receiver, request(1, seed=0))
    assert receiver.cached == {1: 0}


def test_a_salt_keeps_prefixes_apart_across_a_pair_that_shares_one_key(start):
    sender, receiver = start("prefill", api_key=["a", "b"]), start("decode", api_key=["c", "b"])
    for number, salt in enumerate([b"alice", b"mallory", b""]):
        serve(sender, request(number, sender.port, seed=0, cache_salt=b"alice"))
        serve(receiver, request(number, sender.port, seed=0, cache_salt=salt))
    assert receiver.cached == {0: 256, 1: 0, 2: 0}


def test_errors_do_not_tell_what_answered_and_no_stranger_stays_connected(start, monkeypatch):
    monkeypatch.setattr(connection, "_CONNECT_SECONDS", 1.0)
    keyed, receiver = start("prefill", api_key="sesame"), start("decode", api_key="other")
    with ExitStack() as stack:
        closed = stack.enter_context(socket.socket())
        closed.bind(("127.0.0.1", 0))
        silent, talker = (
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)
        )
        ports = [each.getsockname()[1] for each in (closed, silent, talker)] + [keyed.port]
        asked_at = time.monotonic()
        receiver.send(*(request(number, port) for number, port in enumerate(ports)))
        talker.settimeout(PATIENCE), silent.settimeout(PATIENCE)
        callers = [stack.enter_context(each.accept()[0]) for each in (silent, talker)]
        callers[1].sendall(b"SSH-2.0-OpenSSH_9.6p1 and more than a name's length\r\n")
        errors = errors_of(receiver)
        assert time.monotonic() - asked_at >= 1.0  # not even the closed port answers sooner
        errors += errors_of(receiver, len(ports) - len(errors))
        for caller in callers:
            caller.settimeout(PATIENCE)
            with suppress(ConnectionResetError):
                assert caller.recv(1) == b""
    told = {error.replace(str(port), "PORT") for error, port in zip(errors, ports, strict=True)}
    assert len(told) == 1 and "cannot be reached" in told.pop()


def test_the_core_checks_the_address_that_a_name_leads_to(start, monkeypatch):
    monkeypatch.setattr(connection, "_CONNECT_SECONDS", 0.2)
    receiver = start("decode", disaggregation_allowed_hosts="127.0.0.2")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        receiver.send(request(0, listener.getsockname()[1], host="localhost"))
        assert "--disaggregation-allowed-hosts" in errors_of(receiver)[0]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_requests_past_the_limit_on_new_connections_are_computed_here(start, monkeypatch):
    monkeypatch.setattr(decode, "MAX_CONNECTING", 1)
    monkeypatch.setattr(connection, "_CONNECT_SECONDS", PATIENCE)
    receiver = start("decode")
    with socket.socket() as first, socket.socket() as second:
        first.bind(("127.0.0.1", 0)), second.bind(("127.0.0.1", 0))
        receiver.send(request(0, first.getsockname()[1]))
        assert serve(receiver, request(1, second.getsockname()[1])).reason == "length"


def test_a_pair_listens_only_on_loopback_and_survives_a_web_page_on_each_port(start):
    before = set(psutil.Process().net_connections())
    sender, receiver = start("prefill"), start("decode")
    opened = set(psutil.Process().net_connections()) - before
    addresses = {each.laddr for each in opened if each.status == psutil.CONN_LISTEN}
    assert len(addresses) > 1 and {each.ip for each in addresses} <= {"127.0.0.1", "::1"}
    for address in addresses:
        with socket.create_connection(address) as page:
            page.sendall(b"POST / HTTP/1.1\r\nHost: localhost\r\nOrigin: null\r\n\r\n")
    assert serve(sender, request(0, sender.port)) == serve(receiver, request(0, sender.port))
    assert receiver.cached == {0: 256}


def test_a_frozen_decode_server_blocks_nobody_and_never_uses_reused_pages(start, monkeypatch):
    frozen, thawed, pull = threading.Event(), threading.Event(), KvTransfer.pull

    def freeze_and_pull(*arguments):
        frozen.set()
        thawed.wait(PATIENCE)
        pull(*arguments)

    monkeypatch.setattr(KvTransfer, "pull", freeze_and_pull)
    sender, receiver = start("prefill"), start("decode")
    expected = dataclasses.replace(serve(sender, request(0, sender.port)))
    receiver.send(request(0, sender.port))
    assert frozen.wait(PATIENCE)
    monkeypatch.setattr(prefill, "_GRACE_SECONDS", 0.1)
    serve(sender, request(1), request(2))  # each needs the claimed pages
    thawed.set()
    receiver.finish(1)
    assert receiver.answers[0] == expected and receiver.cached == {0: 0}
    assert serve(receiver, request(3, seed=0)) == expected and receiver.cached[3] == 256


@pytest.mark.parametrize("reason", ["silence", "timeout", "demand"])
def test_a_claim_expires_and_its_release_is_then_not_confirmed(start, monkeypatch, reason):
    monkeypatch.setattr(prefill, "KEEP_ALIVE_SECONDS", 3600 if reason == "demand" else 0.02)
    sender = start("prefill", **{"disaggregation_timeout": 0.1} if reason == "timeout" else {})
    serve(sender, request(0, sender.port))
    with closing(ScriptedDecode(sender.port)) as peer:
        assert isinstance(offer := peer.receive(), Offer) and offer.tokens == 256
        if reason != "timeout":
            monkeypatch.setattr(prefill, "_GRACE_SECONDS", 0.1)
        if reason == "demand":
            serve(sender, request(1))
        assert peer.receive() == Expired(7)
        peer.send(Release(7), KeepAlive())
        assert peer.receive() == KeepAlive()


def test_a_held_claim_is_confirmed_and_its_stall_is_reported_meanwhile(start, monkeypatch):
    monkeypatch.setattr(prefill, "_GRACE_SECONDS", PATIENCE)
    sender = start("prefill")
    serve(sender, request(0, sender.port))
    with closing(ScriptedDecode(sender.port)) as peer:
        assert isinstance(peer.receive(), Offer)
        sender.send(request(1))
        while sender.receive().stalled_seconds < 0.2:
            pass
        sender.send(Abort(1))
        while sender.receive().stalled_seconds:
            pass
        peer.send(Release(7))
        assert peer.receive() == Released(7)


def test_claims_past_the_limit_expire_at_once(start, monkeypatch):
    monkeypatch.setattr(prefill, "_MAX_WAITING_PAGES", 5)
    with closing(ScriptedDecode(start("prefill").port)) as peer:
        peer.send(Claim(8, 1, [b"key"] * 2))
        assert peer.receive() == Expired(8)


def test_a_frozen_prefill_server_frees_the_decode_servers_pages(start, monkeypatch):
    thawed, receive = threading.Event(), prefill.PrefillSender._receive

    def freeze_once_pages_are_held(sender, peer):
        if sender.is_busy:
            thawed.wait(PATIENCE)
        receive(sender, peer)

    monkeypatch.setattr(prefill.PrefillSender, "_receive", freeze_once_pages_are_held)
    sender, receiver = start("prefill"), start("decode")
    serve(sender, request(0, sender.port))
    receiver.send(request(0, sender.port))
    while receiver.receive().stalled_seconds < 0.2:
        pass
    monkeypatch.setattr(decode, "_SILENCE_SECONDS", 0.1)
    assert "was silent" in errors_of(receiver)[0]
    assert serve(receiver, request(1)).reason == "length"
    thawed.set()
