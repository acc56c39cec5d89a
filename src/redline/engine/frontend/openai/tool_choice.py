"""Reads the tools that a request offers, and which of them the model may or must call."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakValueDictionary

from redline.engine.frontend import fields
from redline.engine.frontend.constraints import read_schema
from redline.engine.frontend.field_table import SERVER_TOOL_FIELDS
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.openai.left_out import log_tool_left_out
from redline.spec.errors import RequestError
from redline.text.calls.tools import NAME, Tool
from redline.text.custom.definition import InputGrammar
from redline.text.template_traits import Message

MAX_TOOLS = 1024

# The tools of live requests, by a hash of their JSON. An agent sends the same ones at every turn,
# so a full queue holds one copy of each schema.
_shared_tools: WeakValueDictionary[bytes, Tool] = WeakValueDictionary()


@dataclass(frozen=True)
class ToolChoice:
    """A request's tools, and the rules for calling them."""

    offered: list[Any]  # for the template's `tools`, as the client wrote them
    allowed: dict[str, Tool]  # those that the model may call, by name
    required: bool  # the reply must be a call
    parallel: bool  # it may hold several
    narrowed: bool = False  # some tools are offered, but not allowed

    @property
    def enforced(self) -> bool:
        """Whether the reply needs a grammar."""
        return self.required or self.narrowed or any(t.strict for t in self.allowed.values())

    def with_inputs(self, grammars: Mapping[str, InputGrammar]) -> "ToolChoice":
        custom = {
            name: replace(tool, strict=True, input_grammar=grammars[name])
            for name, tool in self.allowed.items()
            if name in grammars
        }
        return replace(self, allowed=self.allowed | custom)


def read_tool_choice(given: Fields, messages: list[Message], in_place: bool) -> ToolChoice | None:
    """Returns None where no tool may be called.

    A system message may bring tools too. `in_place` says that the template renders them there.
    """
    if given.get("function_call") != "none":
        given.refuse({"functions": "this older form of `tools`"})
    if isinstance(given.get("function_call"), dict):
        raise RequestError("function_call", "this older form of `tool_choice` is not supported")
    choice = given.get("tool_choice")
    if choice == "none":
        for message in messages:
            message.pop("tools", None)
        return None
    tools, offered = _read_tools(given, messages, in_place)
    for entry in offered:  # GLM's templates would leave the tool out, with no way to load it later
        entry["function"].pop("defer_loading", None)
    parallel = given.flag("parallel_tool_calls", True)
    if choice in (None, "auto"):
        return ToolChoice(offered, tools, False, parallel) if tools else None
    if choice != "required" and not isinstance(choice, dict):
        raise fields.mismatch("tool_choice", "none, auto, required or an object", choice)
    if not tools:
        raise RequestError("tool_choice", "needs tools that the client runs")
    if choice == "required":
        return ToolChoice(offered, tools, True, parallel)
    named = given.object("tool_choice")
    if named.get("type") != "allowed_tools":
        return ToolChoice(offered, _named(tools, named.path("function"), [choice]), True, False)
    subset = named.object("allowed_tools")
    mode, field = subset.string("mode", "auto"), subset.path("tools")
    if mode not in ("auto", "required"):
        raise fields.mismatch(subset.path("mode"), "auto or required", mode)
    allowed = _named(tools, field, fields.sequence(field, subset.get("tools"), MAX_TOOLS))
    return ToolChoice(offered, allowed, mode == "required", parallel, len(allowed) < len(tools))


def _read_tools(
    given: Fields, messages: list[Message], in_place: bool
) -> tuple[dict[str, Tool], list[Any]]:
    """Returns all the tools by name, and the entries for the template's `tools`.

    A message may define a tool again, and its definition then holds.
    """
    for name in SERVER_TOOL_FIELDS:
        if given.get(name) not in (None, []):
            log_tool_left_out(name)
    tools: dict[str, Tool] = {}
    offered: dict[str, Any] = {}
    for field, entry in _entries("tools", given.get("tools")).items():
        tool = _tool(Fields(entry, field))
        if tool.name in tools:
            raise RequestError(field, f"has the name of an earlier tool, {tool.name!r}")
        tools[tool.name], offered[tool.name] = tool, entry
    for at, message in enumerate(messages):
        if "tools" not in message:
            continue
        entries = _entries(f"messages[{at}].tools", message["tools"])
        message["tools"] = [*entries.values()]
        for field, entry in entries.items():
            tool = _tool(Fields(entry, field))
            tools[tool.name] = tool
            if not (in_place and message["role"] in ("system", "developer")):
                offered[tool.name] = entry
        fields.sequence("tools", [*tools], MAX_TOOLS)
    return tools, [*offered.values()]


def _entries(field: str, value: Any) -> dict[str, Any]:
    """Leaves out the tools that a provider would run itself, such as `web_search`."""
    entries = {}
    for at, entry in enumerate([] if value is None else fields.sequence(field, value, MAX_TOOLS)):
        tool = Fields(entry, f"{field}[{at}]")
        kind = tool.string("type", "function")
        # Any other type with a `function` is a typing mistake, which `_tool` refuses.
        if kind in ("function", "custom") or (tool.get("function") and kind != "builtin_function"):
            entries[f"{field}[{at}]"] = entry
        else:
            log_tool_left_out(kind)
    return entries


def _tool(given: Fields) -> Tool:
    if (kind := given.string("type", "function")) != "function":
        raise fields.mismatch(given.path("type"), "function", kind)
    function = given.object("function")
    name = function.string("name")
    if not (name and NAME.fullmatch(name)):
        wanted = "1 to 256 characters without spaces, quotes, backslashes or angle brackets"
        raise fields.mismatch(function.path("name"), wanted, function.get("name"))
    parameters, strict = function.object("parameters").values, function.flag("strict")
    key = hashlib.sha256(json.dumps([name, parameters, strict]).encode()).digest()
    return _shared_tools.get(key) or _shared_tools.setdefault(
        key, Tool(name, read_schema(function.path("parameters"), parameters), strict)
    )


def _named(tools: dict[str, Tool], field: str, entries: list[Any]) -> dict[str, Tool]:
    names = [Fields(entry, field).object("function").string("name") for entry in entries]
    for name in names or [""]:
        if name not in tools:
            raise fields.mismatch(field, "the name of one of the tools", name)
    return {name: tools[name] for name in names}
