"""Stored responses: what they continue, who sees them, and what they cost."""

import gc
import random
import threading
import tracemalloc
from types import SimpleNamespace

import openai
import pytest
from openai.types.responses import ResponseItemList

from redline.api.responses import items, store
from redline.api.responses.request import ResponsesRequest
from redline.api.responses.store import ResponseStore, StoredResponse
from tests.api.agents.test_agents import REPLY, prompt_of, say
from tests.api.responses.checked import ROUTE, refusal, respond
from tests.api.responses.test_output import TOOLS

OTHER = {"Authorization": "Bearer other"}


def stored(*inputs, **outputs):
    return StoredResponse({"object": b'"response"'}, inputs, outputs)


@pytest.mark.parametrize("stream", [False, True])
def test_an_id_or_references_give_the_prompt_of_the_whole_history(server, stream):
    say(server, REPLY)
    first = respond(server.http, stream, instructions="Only the first time.", tools=TOOLS)
    result = {
        "type": "function_call_output",
        "call_id": first["output"][2]["call_id"],
        "output": "ok",
    }
    second = respond(
        server.http, stream, input=[result], previous_response_id=first["id"], tools=TOOLS
    )
    assert second["previous_response_id"] == first["id"]
    assert server.http.get(f"{ROUTE}/{second['id']}").json() == second
    server.openai.responses.delete(first["id"])  # the second has all that it needs of the first

    say(server, "")
    history = ["Hi", *first["output"], result, *second["output"], "More."]
    references = [{"id": item["id"]} if "id" in item else item for item in history]
    respond(server.http, input=history)
    respond(server.http, input=references)
    respond(server.http, input="More.", previous_response_id=second["id"])
    assert prompt_of(server) == prompt_of(server) == prompt_of(server)


def test_another_key_can_neither_use_nor_read_nor_delete_a_response(server):
    say(server, "</think>A secret.")
    response = respond(server.http)
    own, reference = f"{ROUTE}/{response['id']}", [{"id": response["output"][0]["id"]}]
    error = refusal(server.http, OTHER, previous_response_id=response["id"])
    assert error["code"] == "previous_response_not_found"
    assert refusal(server.http, OTHER, input=reference)["param"] == "input[0].id"
    for body in {"previous_response_id": response["id"]}, {"input": reference}:
        assert (
            server.http.post(f"{ROUTE}/input_tokens", json=body, headers=OTHER).status_code == 400
        )
        assert server.http.post(f"{ROUTE}/input_tokens", json=body).status_code == 200
    for method, path in ("GET", own), ("GET", f"{own}/input_items"), ("DELETE", own):
        assert server.http.request(method, path, headers=OTHER).status_code == 404
        assert server.http.request(method, path).status_code == 200
    assert server.http.get(own).status_code == 404
    assert refusal(server.http, input=reference)["param"] == "input[0].id"


def test_the_servers_memory_counts_what_is_stored_and_nothing_else_remains(server):
    def held():
        server.settle()
        return server.admission.held_bytes

    say(server, "a")
    before, large = held(), [{"role": "user", "content": "Hi", "id": "m" * 10**5}]
    with pytest.raises(openai.NotFoundError):
        server.openai.responses.retrieve(respond(server.http, input=large, store=False)["id"])
    assert held() == before
    responses = [respond(server.http, input=large) for _ in range(5)]
    assert 10**5 < held() - before < 1.5 * 10**5
    for response in responses:
        server.openai.responses.delete(response["id"])
    assert held() == before


def test_a_small_body_with_a_long_history_is_read_off_the_event_loop(server, monkeypatch):
    threads, prompt = [], ResponsesRequest.prompt
    monkeypatch.setattr(
        ResponsesRequest,
        "prompt",
        lambda own: threads.append(threading.current_thread().name) or prompt(own),
    )
    say(server, "a")
    first = respond(server.http, input=[{"role": "user", "content": "Hi", "id": "m" * 10**4}])
    respond(server.http, previous_response_id=first["id"])
    respond(server.http)
    assert [name.startswith("redline-body") for name in threads] == [True, True, False]
    monkeypatch.setattr(items, "MAX_BODY_BYTES", 10**4)
    assert "from the store" in refusal(server.http, previous_response_id=first["id"])["message"]


def test_input_items_are_listed_in_pages(server):
    say(server, REPLY)
    first = respond(server.http, tools=TOOLS)
    later = [{"role": role, "content": role, "id": "same"} for role in ("assistant", "user")]
    second = respond(server.http, input=later, previous_response_id=first["id"])["id"]
    page = server.http.get(f"{ROUTE}/{second}/input_items", params={"order": "asc"}).json()
    ResponseItemList.model_validate(page, strict=True)
    assert page["data"][1:5] == first["output"] and len(page["data"]) == 7
    newest_first = server.openai.responses.input_items.list(second, limit=2)
    assert [item.id for item in newest_first] == [item["id"] for item in reversed(page["data"])]
    for query in (
        "/input_items?limit=0",
        "/input_items?after=x",
        "/input_items?order=",
        "?stream=true",
    ):
        assert server.http.get(f"{ROUTE}/{second}{query}").status_code == 400


def test_a_full_store_evicts_the_least_recently_used_of_the_key_that_holds_most(monkeypatch):
    monkeypatch.setattr(store, "MAX_STORED_BYTES", 10**6)
    admission, rng = SimpleNamespace(), random.Random(0)
    responses = ResponseStore(admission)
    responses.put("modest", "only", stored(rng.randbytes(4 * 10**5)))
    for number in range(50):
        responses.put(
            "greedy", str(number), stored(rng.randbytes(10**5), **{f"m{number}": b"%d" % number})
        )
        assert responses.get("greedy", "0") and admission.stored_bytes <= 10**6
    assert responses.get("modest", "only")
    kept = [number for number in range(50) if responses.get("greedy", str(number))]
    assert kept == [number for number in range(50) if responses.item("greedy", f"m{number}")]
    assert kept == [0, 46, 47, 48, 49]


def test_the_count_covers_the_memory_that_python_allocates():
    admission, rng, history = SimpleNamespace(), random.Random(0), []
    responses = ResponseStore(admission)
    gc.collect()
    tracemalloc.start()
    for number in range(300):
        fields = {at: b"%d" % (at + 100 * number * (at < 3)) for at in range(30)}
        history = [*history[: rng.choice([0, 500, 500])], rng.randbytes(rng.randrange(300))]
        outputs = {rng.randbytes(18).hex(): rng.randbytes(100) for _ in range(2)}
        responses.put("", rng.randbytes(18).hex(), StoredResponse(fields, (*history,), outputs))
    allocated, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert allocated <= admission.stored_bytes <= 2 * allocated
