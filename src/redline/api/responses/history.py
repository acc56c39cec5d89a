"""Turns the items of the Responses API into chat's messages.

A client sends its whole history at every turn, so a refusal would repeat, and end the conversation.
An item that has no reading of its own is therefore shown to the model as JSON.
"""

import base64
from contextlib import suppress
from typing import Any

from redline.api.responses.client_tools import CLIENT_TOOLS
from redline.api.responses.tools import Target, ToolSet
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.openai.call import Json
from redline.engine.frontend.openai.content import as_text, paragraphs, parts_in, reasoning_in
from redline.text.custom.definition import INPUT

_PACKED = "redline:"  # starts the `encrypted_content` that we wrote
_LABELS = ("type", "id", "call_id", "status", "caller", "execution")  # they tell a model nothing
# The outputs of these items are pictures, which would be shown as megabytes of Base64.
_MEDIA_OUTPUTS = {"computer_call_output": "input_image", "video_read_call_output": "input_video"}
_COMPACTED = "[Earlier messages were compacted by another server, and cannot be read here.]"


def pack_reasoning(text: str) -> str:
    """Some clients send back only a reasoning item's `encrypted_content`. Ours hides nothing."""
    return _PACKED + base64.b64encode(text.encode()).decode()


class History:
    """Collects one request's items as messages, and what they change of its tools and settings.

    The reasoning, text and calls of one turn are separate items, and become one message.
    """

    def __init__(self, tools: ToolSet) -> None:
        self.fields: list[str] = []  # where the request has the first item of each message
        self.updates: Json = {}  # the `effort` and `format` of `configuration_update` items
        self._tools = tools
        self._messages: list[Json] = []
        self._field = ""

    def messages(self) -> list[Json]:
        return [_joined(each) if each["role"] == "assistant" else each for each in self._messages]

    def add(self, field: str, item: Json) -> None:
        self._field = field
        match kind := as_text(item.get("type")) or "message":
            case "message" if item.get("role") == "assistant":
                self._turn()["content"].append(as_text(item.get("content"), ""))
            case "message":
                self._say(item.get("role") or "user", item.get("content") or "")
            case "reasoning":
                if text := _reasoning(item):
                    self._turn(reasons=True)["reasoning_content"].append(text)
            case "additional_tools":
                self._tools.load(Fields(item, field))
            case "configuration_update":
                self._update(Fields(item, field))
            case "compaction" | "compaction_summary" | "context_compaction":
                self._say("user", _COMPACTED)
            case "compaction_trigger":
                pass
            case _ if kind.endswith("_output"):
                self._result(kind, item)
            case _ if item.get("call_id") or kind in ("function_call", "custom_tool_call"):
                self._turn()["tool_calls"].append(_call(kind, item))
            case _ if kind.endswith("_call"):  # the provider ran it, so it has its result inside
                shown = item | {"result": None} if kind == "image_generation_call" else item
                self._turn()["content"].append(as_text(_without(shown, "id", "status")))
            case "agent_message":
                self._say("user", _agent_message(item))
            case _:
                self._say("system", as_text(_without(item, "id")))

    def _say(self, role: Any, content: Any, **more: Any) -> None:
        self._messages.append({"role": role, "content": content, **more})
        self.fields.append(self._field)

    def _turn(self, *, reasons: bool = False) -> Json:
        """The assistant's current message. Reasoning after its text or calls starts a new one."""
        last = self._messages[-1] if self._messages else {"role": None}
        if last["role"] != "assistant" or (reasons and (last["content"] or last["tool_calls"])):
            self._say("assistant", [], reasoning_content=[], tool_calls=[])
        return self._messages[-1]

    def _result(self, kind: str, item: Json) -> None:
        output = item.get("output", item.get("result"))
        if kind == "tool_search_output":
            names = self._tools.load(Fields(item, self._field))
            output = f"These tools can now be called: {', '.join(names)}" if names else "No tools."
        elif kind in _MEDIA_OUTPUTS and isinstance(output, dict):
            output = output | {"type": _MEDIA_OUTPUTS[kind]}
        if kind == "apply_patch_call_output":  # it may have only a status
            output = paragraphs(item.get("status"), output)
        call_id = as_text(item.get("call_id") or item.get("id"))
        self._say("tool", output or "", tool_call_id=call_id)

    def _update(self, item: Fields) -> None:
        self._tools.update(item.object("tools"))
        for section, name in ("reasoning", "effort"), ("text", "format"):
            if (value := item.object(section).get(name)) is not None:
                self.updates[name] = value


def _joined(turn: Json) -> Json:
    reasoning = paragraphs(*turn["reasoning_content"]) or None
    return turn | {"content": paragraphs(*turn["content"]), "reasoning_content": reasoning}


def _reasoning(item: Json) -> str:
    """A summary counts only where the reasoning itself is missing."""
    if text := reasoning_in(item.get("content")):
        return text
    if (packed := as_text(item.get("encrypted_content"))).startswith(_PACKED):
        with suppress(ValueError):
            return base64.b64decode(packed.removeprefix(_PACKED)).decode()
    summary = item.get("summary")
    return paragraphs(*map(reasoning_in, summary if isinstance(summary, list) else [summary]))


def _agent_message(item: Json) -> str:
    """Reads what one of Codex's agents tells another.

    Codex expects the server to have encrypted the text that the sender's model wrote. We have not.
    """
    parts = parts_in(item.get("content"))
    return as_text([part.get("encrypted_content") or part for part in parts], "")


def _call(kind: str, item: Json) -> Json:
    """Gives the call that the model wrote, so that the prompt keeps its cached prefix."""
    tool = kind.removesuffix("_call")
    if kind == "function_call":
        arguments = item.get("arguments")
    elif kind == "custom_tool_call":
        arguments = {INPUT: as_text(item.get("input"))}
    elif known := CLIENT_TOOLS.get(tool):
        arguments = item.get(known.holder)
        arguments = _without(arguments, *known.fixed) if isinstance(arguments, dict) else arguments
    else:
        arguments = _without(item, *_LABELS)
    target = Target(tool, as_text(item.get("name")) or tool, as_text(item.get("namespace")))
    function = {"name": target.function_name, "arguments": arguments}
    return {"id": as_text(item.get("call_id")), "type": "function", "function": function}


def _without(item: Json, *keys: str) -> Json:
    return {key: value for key, value in item.items() if key not in keys and value is not None}
