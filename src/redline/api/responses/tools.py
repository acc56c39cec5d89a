"""Turns the tools of the Responses API into chat's functions, which are all that models know."""

import json
from typing import Any, NamedTuple

from redline.api.responses.client_tools import CLIENT_TOOLS
from redline.engine.frontend import fields
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.openai.call import Json
from redline.engine.frontend.openai.content import paragraphs
from redline.engine.frontend.openai.left_out import log_tool_left_out
from redline.engine.frontend.openai.tool_choice import MAX_TOOLS
from redline.spec.cancellation import check_cancelled
from redline.spec.errors import RequestError
from redline.text.custom.definition import INPUT, InputGrammar, read_grammar
from redline.text.matcher import GrammarError

_SYNTAXES = {"lark": "Lark grammar", "regex": "regular expression"}


class Target(NamedTuple):
    """What a function stands for, and so which item a call to it becomes."""

    kind: str  # "function", "custom", or a key of CLIENT_TOOLS
    name: str
    namespace: str = ""

    @property
    def function_name(self) -> str:
        return f"{self.namespace}.{self.name}" if self.namespace else self.name


class Offer(NamedTuple):
    target: Target
    function: Json  # in chat's form
    grammar: InputGrammar | None
    field: str  # where the request defines it


class ToolSet:
    """The tools of one request: those in `tools`, and those that its history adds or removes.

    Each is known by its function's name. A later definition replaces an earlier one in its place,
    so that the prompt changes as little as it can.
    """

    def __init__(self, given: Fields) -> None:
        self._defined: dict[str, Offer] = {}
        self._offered: set[str] = set()  # those that the history has not removed
        # The functions' names, by the tool's name without its namespace, and by its namespace.
        self._by_name: dict[str, list[str]] = {}
        self._by_namespace: dict[str, list[str]] = {}
        self.echo: list[Any] = []  # the entries of `tools` that are not left out
        for tool in _entries(given, "tools"):
            offers = _offers(tool)
            self.echo += [tool.values] if offers else []
            for offer in offers:
                if (name := offer.target.function_name) in self._defined:
                    raise RequestError(offer.field, f"has the name of an earlier tool, {name!r}")
                self._define([offer])

    @property
    def offers(self) -> list[Offer]:
        return [offer for name, offer in self._defined.items() if name in self._offered]

    def load(self, item: Fields) -> list[str]:
        """Adds the `tools` of an item in the history, and returns their functions' names."""
        return [name for tool in _entries(item, "tools") for name in self._define(_offers(tool))]

    def update(self, change: Fields) -> None:
        """Applies the `tools` of a `configuration_update` item."""
        if change.get("replace") is not None:
            self._offered = set()
        for reference in _entries(change, "remove"):
            self._offered.difference_update(self._named_by(reference))
        for entry in *_entries(change, "replace"), *_entries(change, "add"):
            if entry.get("definition") is None:
                self._offered.update(self._named_by(entry.object("reference")))
            else:
                self._define(_offers(entry.object("definition")))

    def choice(self, given: Fields) -> Any:
        """Returns `tool_choice` as chat takes it."""
        if not isinstance(given.get("tool_choice"), dict):
            return given.get("tool_choice")
        choice = given.object("tool_choice")
        is_subset = choice.get("type") == "allowed_tools"
        references = _entries(choice, "tools") if is_subset else [choice]
        names = {name: None for each in references for name in self._named_by(each)}
        named = [{"function": {"name": name}} for name in names if name in self._offered]
        if is_subset and not named and choice.get("mode") != "required":
            return "none"
        if not named:
            raise RequestError("tool_choice", "names none of the tools that the client runs")
        if not is_subset and len(named) == 1:
            return named[0]
        mode = choice.get("mode") if is_subset else "required"
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": named}}

    def targets(self) -> dict[str, Target]:
        """By every name under which a model may call them. It may leave the namespace out."""
        full = {name: offer.target for name, offer in self._defined.items()}
        return {
            name: full[only] for name, (only, *more) in self._by_name.items() if not more
        } | full

    def _define(self, offers: list[Offer]) -> list[str]:
        named = {offer.target.function_name: offer for offer in offers}
        for name, offer in named.items():
            if name not in self._defined:
                self._by_name.setdefault(offer.target.name, []).append(name)
                self._by_namespace.setdefault(offer.target.namespace, []).append(name)
        self._defined |= named
        self._offered.update(named)
        if len(self._defined) > MAX_TOOLS:
            raise RequestError("tools", f"may be {MAX_TOOLS}, with those in namespaces and input")
        return [*named]

    def _named_by(self, reference: Fields) -> list[str]:
        check_cancelled()
        kind, name = reference.string("type", "function"), reference.string("name")
        exact = Target(kind, name or kind, reference.string("namespace")).function_name
        if kind == "namespace":
            return self._by_namespace.get(name, []) if name else []
        return [exact] if exact in self._defined else self._by_name.get(name, [])


def _entries(holder: Fields, name: str) -> list[Fields]:
    field, value = holder.path(name), holder.get(name)
    listed = [] if value is None else fields.sequence(field, value, MAX_TOOLS)
    return [Fields(entry, f"{field}[{at}]") for at, entry in enumerate(listed)]


def _offers(tool: Fields) -> list[Offer]:
    if tool.get("type") != "namespace":
        return [*filter(None, [_offer(tool, "")])]
    namespace = tool.string("name")
    offers = [offer for each in _entries(tool, "tools") if (offer := _offer(each, namespace))]
    if offers and (about := tool.string("description")):  # once is enough, and it may be long
        first = offers[0].function
        first["description"] = paragraphs(f"{namespace}.*: {about}", first.get("description"))
    return offers


def _offer(tool: Fields, namespace: str) -> Offer | None:
    """Returns None for a tool that the server would have to run."""
    kind, grammar = tool.string("type", "function"), None
    name = tool.string("name") if kind in ("function", "custom") else kind
    if not name:
        raise RequestError(tool.path("name"), "is missing")
    if kind == "function":
        function = {key: tool.get(key) for key in ("description", "parameters")}
        function["strict"] = tool.flag("strict") or None
    elif kind == "custom":
        about, grammar = _input_format(tool.object("format"))
        parameters = {"properties": {INPUT: {"type": "string", "description": about}}}
        function = {
            "description": tool.get("description"),
            "parameters": {"type": "object", **parameters, "required": [INPUT]},
        }
    elif _client_runs(kind, tool):
        function = _built_in(kind, tool)
    else:
        log_tool_left_out(kind)
        return None
    target = Target(kind, name, namespace)
    given = fields.without_nulls(function)
    field = tool.path("").removesuffix(".")
    return Offer(target, {"name": target.function_name, **given}, grammar, field)


def _input_format(wanted: Fields) -> tuple[str, InputGrammar | None]:
    """Returns what the model is told about a custom tool's input, and the grammar to enforce."""
    if (kind := wanted.string("type", "text")) == "text":
        return "The tool's input, as plain text.", None
    if kind != "grammar":
        raise fields.mismatch(wanted.path("type"), "text or grammar", kind)
    if (syntax := wanted.string("syntax")) not in _SYNTAXES:
        raise fields.mismatch(wanted.path("syntax"), "lark or regex", wanted.get("syntax"))
    check_cancelled()
    source = fields.string(wanted.path("definition"), wanted.get("definition"))
    try:
        grammar = read_grammar(syntax, source)
    except GrammarError as error:
        raise RequestError(wanted.path("definition"), str(error)) from None
    return f"The tool's input, as text that matches this {_SYNTAXES[syntax]}:\n{source}", grammar


def _client_runs(kind: str, tool: Fields) -> bool:
    if kind == "tool_search":
        return tool.get("execution") == "client"
    return kind in CLIENT_TOOLS and tool.object("environment").get("type") in (None, "local")


def _built_in(kind: str, tool: Fields) -> Json:
    known = CLIENT_TOOLS[kind]
    description = tool.string("description", known.description)
    if skills := tool.object("environment").get("skills"):
        listed = json.dumps(skills, ensure_ascii=False)
        description = paragraphs(description, f"These skills can be read at their paths: {listed}")
    if kind == "tool_search":  # its item takes any arguments, so it needs no grammar
        parameters = tool.get("parameters") or known.parameters
        return {"description": description, "parameters": parameters}
    return {"description": description, "parameters": known.parameters, "strict": True}
