"""Callers with different keys or salts share no prefix, and cannot end each other's requests."""

import httpx
import pytest

import redline
from redline.cli.flags import parse_settings
from redline.spec.errors import RequestError
from tests.api.scripted import PATIENCE, event
from tests.api.test_streams import BODIES

ROUTES = BODIES | {"/v1/messages": BODIES["/v1/chat/completions"] | {"max_tokens": 4}}


def salt_of(server, route, key=None, **fields):
    headers = {"x-api-key": key} if key else {}
    response = server.http.post(route, json=ROUTES[route] | fields, headers=headers)
    assert response.status_code == 200, response.text
    return server.submitted().sampling.cache_salt


def test_each_key_and_salt_gives_its_own_prefix_cache_on_every_route(start):
    server = start(api_key=["alice", "bob"])
    server.play("a")
    callers = [
        ("alice", {}),
        ("bob", {}),
        ("alice", {"cache_salt": "x"}),
        ("bob", {"cache_salt": "x"}),
        ("alice", {"extra_key": "x"}),
        ("alice", {"cache_salt": "ab", "extra_key": "c"}),
        ("alice", {"cache_salt": "a", "extra_key": "bc"}),
    ]
    salts = [{salt_of(server, route, key, **more) for route in ROUTES} for key, more in callers]
    assert [len(each) for each in salts] == [1] * len(callers)
    assert len(set.union(*salts)) == len(callers)


def test_a_batch_may_give_each_prompt_its_own_salt(server):
    server.play("a")
    alone = [salt_of(server, "/generate", extra_key=key) for key in ("x", None)]
    server.post("/generate", text=["hi", "hi"], extra_key=["x", None], sampling_params={"n": 2})
    salts = [server.submitted().sampling.cache_salt for _ in range(4)]
    assert salts == [alone[0], alone[0], b"", b""] and alone[1] == b""


@pytest.mark.parametrize("salt", [7, {"a": 1}, ["x", "y"], [], "x" * 4097])
def test_a_salt_that_cannot_be_applied_is_refused(server, salt):
    response = server.http.post("/generate", json={"text": "hi", "cache_salt": salt})
    assert (response.status_code, response.json()["param"]) == (400, "cache_salt")


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe"])
def test_a_prompt_hits_only_under_its_own_salt_with_the_same_bits(tiny_model, family):
    with redline.Engine(tiny_model(family), device="cpu", max_total_tokens=8192) as engine:
        params = {"temperature": 0, "max_new_tokens": 2}
        salts = [{"cache_salt": "a"}, {"cache_salt": "b"}, {"extra_key": "a"}, {}]
        replies = [engine.generate("PIN 1234 " * 15, params, **salt) for salt in salts * 2]
        assert [reply["meta_info"]["cached_tokens"] for reply in replies] == [0] * 4 + [128] * 4
        assert len({tuple(reply["output_ids"]) for reply in replies}) == 1
        with pytest.raises(RequestError, match="cache_salt"):
            engine.generate("hi", cache_salt=1)


@pytest.mark.parametrize("abort", [{"abort_all": True}, {"rid": "job"}])
def test_a_caller_aborts_only_its_own_requests(start, abort):
    server = start(api_key=["alice", "bob"])
    alice, bob = ({"Authorization": f"Bearer {key}"} for key in ("alice", "bob"))
    body = {"text": "hi", "rid": "job-1", "stream": True}
    with (
        httpx.Client(base_url=server.http.base_url, timeout=PATIENCE, trust_env=False) as client,
        client.stream("POST", "/generate", json=body, headers=alice) as stream,
    ):
        submit = server.submitted()
        assert server.http.post("/abort_request", json=abort, headers=bob).status_code == 200
        assert server.client.live == 1
        server.http.post("/abort_request", json=abort, headers=alice)
        assert server.aborted() == submit.request
        assert event(next(stream.iter_lines()))["meta_info"]["finish_reason"]["type"] == "abort"


def test_keys_are_given_by_repeating_the_flag_or_as_a_list_and_none_is_shown(start, tmp_path):
    (tmp_path / "server.yaml").write_text("api-key:\n  - a,1\n  - b2\n")
    listed = parse_settings(["--config", str(tmp_path / "server.yaml")], "serve")
    repeated = parse_settings(["--api-key", "a,1", "--api-key=b2", "model"], "serve")
    assert listed["api_key"] == repeated["api_key"] == ("a,1", "b2")
    server = start(api_key=["first-secret", "second-secret"])
    info = server.http.get("/server_info", headers={"x-api-key": "second-secret"})
    assert info.json()["api_key"] == "[hidden]" and "-secret" not in info.text
    assert server.http.get("/server_info", headers={"x-api-key": "secret"}).status_code == 401


def tokenizes(server, monkeypatch, route, key, **fields):
    """Whether the server has to tokenize a long prompt that is always the same."""
    text, texts = "a long prompt " * 300, []
    prompt = next(name for name in ("text", "prompt", "messages") if name in ROUTES[route])
    fields[prompt] = [{"role": "user", "content": text}] if prompt == "messages" else text
    tokenizer = server.processor.tokenizer
    encode = tokenizer.encode_each
    with monkeypatch.context() as patch:
        patch.setattr(tokenizer, "encode_each", lambda new: texts.extend(new) or encode(new))
        salt_of(server, route, key, **fields)
    return bool(texts)


LONG_CONTEXT = {"json_model_override_args": {"max_position_embeddings": 8192}}


@pytest.mark.parametrize("route", ROUTES)
def test_a_prompts_ids_are_remembered_only_for_its_caller(start, monkeypatch, route):
    server = start(api_key=["alice", "bob"], max_total_tokens=8192, **LONG_CONTEXT)
    server.play("a")
    salts = [{}, {"cache_salt": "x"}, {"extra_key": "x"}]
    callers = [(key, salt) for key in ("alice", "bob") for salt in salts]
    work = [tokenizes(server, monkeypatch, route, key, **salt) for key, salt in callers * 2]
    assert work == [True] * 6 + [False] * 6
    assert server.http.post("/flush_cache", headers={"x-api-key": "bob"}).is_success
    assert tokenizes(server, monkeypatch, route, "alice")


def test_without_a_prefix_cache_no_prompts_ids_are_remembered(start, monkeypatch):
    server = start(disable_radix_cache=True, max_total_tokens=8192, **LONG_CONTEXT)
    server.play("a")
    assert all(tokenizes(server, monkeypatch, "/generate", None) for _ in range(2))
