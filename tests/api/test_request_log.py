"""Each reply has a request id, and the log has a line for it that holds none of its text."""

import json
import re
import shlex

import anthropic
import openai
import pytest

from redline.api import request_log
from tests.api.prompts import HI
from tests.api.scripted import ScriptedServer
from tests.api.test_client_types import BODIES, CHAT, NATIVE, TEXT
from tests.api.test_life_cycle import until
from tests.api.test_streams import open_request

SECRET = "sesame"


@pytest.fixture(scope="module")
def logged(tiny_model):
    server = ScriptedServer(tiny_model("llama"), log_requests=True)
    yield server
    server.close()


def lines(log):
    return [each.getMessage() for each in log.records if each.name == request_log.logger.name]


def only_line(log):
    """The request line, the status and the keys. A line is logged after its reply is sent."""
    until(lambda: lines(log))
    [line] = lines(log)
    client, asked, status, *pairs = shlex.split(line)
    assert client == "127.0.0.1"
    return asked, int(status), dict(pair.split("=", 1) for pair in pairs)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", BODIES)
def test_a_request_has_one_line_with_its_figures(logged, log, route, stream):
    logged.play("ses", "ame")
    body = json.loads(json.dumps(BODIES[route]).replace("Hi", SECRET)) | {"stream": stream}
    response = logged.http.post(route, json=body)
    asked, status, keys = only_line(log)
    assert (asked, status) == (f"POST {route} HTTP/1.1", 200)
    assert keys.pop("request_id") == response.headers["X-Request-Id"]
    assert keys.pop("rid") in response.text
    assert 0 <= float(keys.pop("ttft_s")) <= float(keys.pop("total_s"))
    prompt_tokens = str(len(logged.submitted().prompt) // 4)
    tokens = {"prompt_tokens": prompt_tokens, "cached_tokens": "1", "output_tokens": "6"}
    assert keys == tokens | {"sequences": "1", "finish": "length", "queue_s": "0.250"}
    assert SECRET not in log.text


def test_a_batchs_tokens_are_those_of_its_usage(logged, log):
    logged.play("ab")
    usage = logged.post(TEXT, prompt=["one", "three"], n=3)["usage"]
    keys = only_line(log)[2]
    counted = [int(keys[name]) for name in ("sequences", "prompt_tokens", "output_tokens")]
    assert counted == [6, usage["prompt_tokens"], usage["completion_tokens"]]


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_fails_or_is_left_has_that_status(start, log, stream):
    server = start(log_requests=True)
    with open_request(server, NATIVE, {"text": "hi", "stream": stream}):
        server.send(server.submitted(), server.ids("ab"))
        server.settle()
    _, status, keys = only_line(log)
    assert (status, keys["finish"], keys["output_tokens"]) == (499, "abort", "2")
    log.clear()
    server.play("a", ending="error")
    server.http.post(NATIVE, json={"text": "hi", "stream": stream})
    _, status, keys = only_line(log)
    assert (status, keys["finish"], keys["error"]) == (500, "error", "why")


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ({"messages": [SECRET]}, "messages[0]: must be an object"),
        ({"messages": HI, "top_p": SECRET}, "top_p: must be a number from 0 to 1"),
        ({"messages": HI, "regex": f"({SECRET}"}, "regex: "),
        ({"messages": HI, "json_schema": {"type": SECRET}}, "json_schema: "),
        ({"messages": HI, "tools": [{"function": {"name": SECRET}}] * 2}, "earlier tool, ..."),
        ({"messages": [{"role": "user", "content": SECRET * 999}]}, "tokens > 4096 maximum"),
    ],
)
def test_a_refusal_is_logged_with_its_cause_and_none_of_its_values(server, log, body, error):
    server.play("a")
    server.post(CHAT, messages=HI)
    response = server.http.post(f"{CHAT}?key={SECRET}", json=body)
    _, status, keys = only_line(log)
    assert (status, keys["request_id"]) == (400, response.headers["Request-Id"])
    assert error in keys["error"] and SECRET not in log.text.replace(str(response.url), "")


def test_a_wrong_key_is_logged_without_the_key_and_probes_are_not_logged(start, log):
    server = start(api_key="right-key-1234", log_requests=True, public_metrics=True)
    for route in "/health", "/metrics", "/v1/models":
        server.http.get(route, headers={"Authorization": f"Bearer {SECRET}"})
    asked, status, keys = only_line(log)
    assert (asked, status) == ("GET /v1/models HTTP/1.1", 401) and "API key" in keys["error"]
    assert SECRET not in log.text


def test_a_client_cannot_forge_a_line(logged, log):
    forged = '\n[2027-01-01 00:00:00] Decode batch, #running-req: 9, "\x1b[2J server_args={}'
    logged.play("a")
    logged.post(NATIVE, text="hi", rid=forged)
    logged.http.post(NATIVE, json={"text": "hi", "sampling_params": {forged: 1}})
    logged.http.get("/" + "".join(f"%{byte:02x}" for byte in forged.encode()))
    until(lambda: len(lines(log)) == 3)
    for line in lines(log):
        assert line.isprintable() and not re.search("#running-req|server_args=", line)
        assert line.count('"') == 2 + 2 * ("error=" in line)


def test_a_flood_of_refusals_is_counted_rather_than_logged(server, log, monkeypatch):
    monkeypatch.setattr(request_log, "MAX_REFUSALS_A_SECOND", 2)
    for _ in range(9):
        server.http.get("/nowhere")

    def accounted():
        return sum(int(line.split()[0]) if "more" in line else 1 for line in lines(log))

    until(lambda: accounted() == 9)
    assert len(lines(log)) < 9


def test_both_clients_read_the_request_id_and_a_usable_one_is_kept(server):
    server.play("a")
    url = str(server.http.base_url)
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        reply = client.chat.completions.create(model="m", messages=HI)
        with pytest.raises(openai.BadRequestError) as refusal:
            client.chat.completions.create(model="m", messages=[])
    with anthropic.Anthropic(base_url=url, api_key="none") as client:
        message = client.messages.create(model="m", messages=HI, max_tokens=1)
    ids = {reply._request_id, refusal.value.request_id, message._request_id}
    assert len(ids) == 3 and all(each.startswith("req_") for each in ids)
    for given, is_kept in ("trace-7", True), ("a b", False), ("a" * 129, False):
        headers = server.http.get("/health", headers={"X-Request-Id": given}).headers
        assert (headers["X-Request-Id"] == given) == is_kept
