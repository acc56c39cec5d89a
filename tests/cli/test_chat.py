import io
import re
import socket

import pytest

from redline.cli import chat
from redline.lab.errors import UnreachableError
from tests.api.scripted import ScriptedServer


@pytest.fixture(scope="module")
def server(tiny_model):
    server = ScriptedServer(tiny_model("llama"), api_key="sesame", reasoning_parser="qwen3")
    yield server
    server.close()


@pytest.fixture
def talk(server, monkeypatch, capsys):
    def talk(typed, *flags):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        status = chat.main([str(server.http.base_url), "--api-key", "sesame", *flags])
        return status, *capsys.readouterr()

    return talk


def test_a_conversation_streams_remembers_and_clears(server, talk):
    server.play("<think>Hm.</think>", "Ye", "s\x1b[2J\u2028!")
    status, out, err = talk("one\n\ntwo\n/clear\nthree\n/exit\nfour\n", "--system", "Be brief.")
    assert (status, out) == (0, "Hm.\n\nYes\\x1b[2J\\u2028!\n" * 3)
    assert len(re.findall(r"\[29 tokens, [\d.]+ tokens/s, first after", err)) == 3
    prompts = [memoryview(server.submitted().prompt).cast("i").tolist() for _ in range(3)]
    _, second, third = map(server.processor.tokenizer.decode, prompts)
    assert re.search("Be brief.*one.*Yes.*two", second, re.S) and "Hm." not in second
    assert "Be brief." in third and "one" not in third


def test_a_refusal_is_shown_and_the_chat_goes_on(talk):
    status, out, err = talk("a\nb\n", "--temperature", "-1")
    assert (status, out, err.count("400: temperature: must be")) == (1, "", 2)


def test_a_wrong_key_and_a_closed_port_are_named(talk):
    with pytest.raises(UnreachableError, match="401: the API key"):
        talk("a\n", "--api-key", "wrong")
    with socket.socket() as closed, pytest.raises(UnreachableError, match="no answer from"):
        closed.bind(("127.0.0.1", 0))
        chat.main([f"127.0.0.1:{closed.getsockname()[1]}"])


def test_vllms_key_for_reasoning_is_shown_too(talk, monkeypatch):
    deltas = {"reasoning": "Hm."}, {"content": "Yes."}
    monkeypatch.setattr(chat, "_events", lambda *_: [(delta, {}) for delta in deltas])
    assert talk("one\n")[:2] == (0, "Hm.\n\nYes.\n")
