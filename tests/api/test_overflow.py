"""A prompt that is too long is refused with the words and the code that make agents compact."""

import re

import pytest

from tests.api.scripted import ScriptedServer

LIMIT = 4096
ROUTES = {
    "/generate": lambda text, most: {"text": text, "sampling_params": {"max_new_tokens": most}},
    "/v1/completions": lambda text, most: {"prompt": text, "max_tokens": most},
    "/v1/chat/completions": lambda text, most: {
        "messages": [{"role": "user", "content": text}],
        "max_tokens": most,
    },
}


@pytest.fixture(scope="module")
def server(tiny_model):
    server = ScriptedServer(tiny_model("llama"))
    yield server
    server.close()


def refusal(server, route, body):
    response = server.http.post(route, json=body)
    assert response.status_code == 400
    return response.json()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("length", "most"), [(LIMIT + 1, None), (10**6, None), (3000, 2000)])
@pytest.mark.parametrize("route", ROUTES)
def test_an_overflow_has_openais_code_and_both_wordings(server, route, length, most, stream):
    body = refusal(server, route, ROUTES[route]("x" * length, most) | {"stream": stream})
    error = body["error"]
    assert (error["code"], body["code"]) == ("context_length_exceeded", 400)
    assert "prompt is too long" in error["message"]
    assert f"This model's maximum context length is {LIMIT} tokens" in error["message"]


def test_anthropics_route_starts_with_anthropics_words_and_figures(server):
    body = ROUTES["/v1/chat/completions"]("x" * 5000, 100)
    counted = server.post("/v1/messages/count_tokens", **body)["input_tokens"]
    error = refusal(server, "/v1/messages", body)["error"]
    assert error["type"] == "invalid_request_error"
    assert error["message"].startswith(f"prompt is too long: {counted} tokens > {LIMIT} maximum")


@pytest.mark.parametrize("most", [None, 1, 96])
def test_the_maximum_that_an_overflow_names_is_the_longest_prompt_that_is_taken(server, most):
    server.play("a")
    body = {"prompt": [1] * LIMIT, "max_tokens": most}
    message = refusal(server, "/v1/completions", body)["message"]
    longest = int(re.search(rf"{LIMIT} tokens > (\d+) maximum", message)[1])
    server.post("/v1/completions", **body | {"prompt": [1] * longest})
    refusal(server, "/v1/completions", body | {"prompt": [1] * (longest + 1)})


@pytest.mark.parametrize("route", ROUTES)
def test_a_limit_that_no_prompt_could_fit_is_no_overflow(server, route):
    error = refusal(server, route, ROUTES[route]("x", LIMIT))["error"]
    assert error["code"] == 400
    assert not re.search("too long|context length", error["message"])
