"""Sends requests to /v1/responses, and checks each reply against the installed client's types."""

import json

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

ROUTE = "/v1/responses"
_EVENT = TypeAdapter(ResponseStreamEvent)
# The events that build each kind of text, and where the finished item has that text.
_TEXTS = {
    "response.output_text": lambda item: item["content"][0]["text"],
    "response.reasoning_text": lambda item: item["content"][0]["text"],
    "response.reasoning_summary_text": lambda item: item["summary"][0]["text"],
    "response.function_call_arguments": lambda item: item["arguments"],
    "response.custom_tool_call_input": lambda item: item["input"],
}


def events_in(text):
    events = []
    for frame in filter(None, text.split("\n\n")):
        name, data = frame.split("\n")
        event = json.loads(data.removeprefix("data: "))
        assert (name, event["sequence_number"]) == (f"event: {event['type']}", len(events))
        _EVENT.validate_python(event, strict=True)
        events.append(event)
    assert [each["type"] for each in events[:2]] == ["response.created", "response.in_progress"]
    return events


def assembled(events):
    """Returns the last event's response, which the events before it must add up to."""
    response, items, begun, deltas = events[-1]["response"], [], None, []
    assert events[-1]["type"] == f"response.{response['status']}"
    for event in (each for each in events if "output_index" in each):
        stem, _, stage = event["type"].rpartition(".")
        assert event["output_index"] == len(items)
        if stem != "response.output_item":
            assert event["item_id"] == begun["id"]
            deltas += [event["delta"]] if stage == "delta" else []
            if stem in _TEXTS and stage == "done":
                assert "".join(deltas) == _TEXTS[stem](response["output"][len(items)])
                deltas = []
        elif stage == "added":
            assert begun is None
            begun = event["item"]
        else:
            assert (event["item"]["id"], deltas) == (begun["id"], [])
            items.append(event["item"])
            begun = None
    assert (items, begun) == (response["output"], None)
    return response


def respond(http, stream=False, headers=None, **body):
    reply = http.post(ROUTE, json={"input": "Hi", "stream": stream} | body, headers=headers)
    assert reply.status_code == 200, reply.text
    response = assembled(events_in(reply.text)) if stream else reply.json()
    Response.model_validate(response, strict=True)
    return response


def refusal(http, headers=None, **body):
    reply = http.post(ROUTE, json={"input": "Hi"} | body, headers=headers)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]


def without_ids(items):
    return [{k: v for k, v in item.items() if k not in ("id", "call_id")} for item in items]
