"""Writes llguidance's grammars for a reply: its reasoning, its content and its tool calls."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any

from llguidance import grammar_from

from redline.text.calls.json_rules import JsonRules
from redline.text.calls.tag_rules import TagRules
from redline.text.calls.tools import Tool
from redline.text.compiling import to_lark
from redline.text.custom.definition import INPUT
from redline.text.custom.rules import quoted_input
from redline.text.lark import ANY_TEXT, Rules, Spacing, either, literal
from redline.text.matcher import GrammarError
from redline.text.reply_parser import Thinking
from redline.text.schemas.normalize import SchemaOptions, normalize
from redline.text.schemas.structural_tag import Leaves, write_format
from redline.text.syntaxes import END_THINK, THINK, Syntax


class Slack(IntEnum):
    """How much is left out of schemas that are not strict, because they failed to compile."""

    NONE = 0
    # Tools lose their patterns, counts and bounds. Other JSON is written by `JsonRules`, which
    # follows references that llguidance cannot, and lets keys come in any order.
    SOME = 1
    ALL = 2  # tools take any arguments


class Grammar:
    """One request's grammar. Each method returns a Lark expression for a part of the reply.

    The caller combines those, and gives the outermost to `finish`, which returns the source that
    `Sampling.grammar` carries to the core.
    """

    def __init__(self, spacing: Spacing, slack: Slack = Slack.NONE) -> None:
        self.can_loosen = False  # more slack could change the grammar
        self.skipped: set[str] = set()  # the keywords that content's schemas have in vain
        self._rules, self._slack = Rules(spacing), slack
        # Expressions for reasoning up to the end of a call, and up to a mention of its mark.
        self._thought_calls: tuple[str, str] | None = None

    def finish(self, reply: str, thinking: Thinking = "off") -> str:
        """The grammar's source. Unless `thinking` is off, free reasoning may precede `reply`."""
        rules = self._rules
        if thinking == "off":
            return rules.source(reply)
        rules.define("answer", f"/\\n{{0,2}}/ {reply}")
        thought = f"{rules.through(END_THINK)} answer"
        if self._thought_calls:  # the reply may also end with a call, without `</think>`
            call, mention = self._thought_calls
            thought = f"({call} | {mention})* ({thought} | {call})"
        if thinking == "optional":  # a greedy lexeme would lose the mark to a reply of free text
            thought = f"{rules.shortest(literal(THINK))} {thought} | {reply}"
        rules.define("reasoned", thought)
        return rules.source("reasoned")

    def json(self, schema: Mapping[str, Any], *, strict: bool = False) -> str:
        """`strict` refuses a keyword that cannot be enforced, instead of skipping it."""
        root, skipped = normalize(schema, SchemaOptions(strict=strict), self._rules.charge)
        self.skipped |= skipped
        if strict or not self._slack:
            self.can_loosen |= not strict
            return self._rules.json(root, schema.get("x-guidance"))
        rules = JsonRules(self._rules, root, strict=False)
        if (value := rules.expression([root])) is None:
            raise GrammarError("allows no value")
        rules.finish()
        return value

    def regex(self, pattern: str) -> str:
        [part] = json.loads(grammar_from("regex", pattern))["grammars"]
        return self._rules.part(lark_grammar=part["lark_grammar"])

    def ebnf(self, text: str) -> str:
        """Takes GBNF, which SGLang calls EBNF, or Lark."""
        try:
            return self._rules.part(lark_grammar=to_lark(text))
        except ValueError as error:
            raise GrammarError(f"is not valid GBNF: {error}") from None

    def one_of(self, texts: Sequence[str]) -> str:
        return either([*map(literal, texts)])

    def structural_tag(self, given: Any) -> str:
        """Takes its `format`."""
        return f"({write_format(self._rules, Leaves(self.json, self.regex, self.ebnf), given)})"

    def calls(self, syntax: Syntax, tools: Sequence[Tool], *, parallel: bool) -> str:
        """A reply that consists only of calls."""
        inside = self._inside_block(syntax, tools, self._call(syntax, tools), parallel)
        block = inside if syntax.single else f"{self.one_of(syntax.opens)} {inside}"
        if parallel and not (syntax.one_block or syntax.single):
            return f"({block} ({literal(syntax.between)} {block})*)"
        return f"({block})"

    def text_or_calls(self, syntax: Syntax, tools: Sequence[Tool]) -> str:
        """Free text, in which every call must be valid."""
        rules, call = self._rules, self._call(syntax, tools)
        inside = self._inside_block(syntax, tools, call, True)
        forms = [f"{rules.through(mark)} {inside}" for mark in syntax.opens]
        forms += [f"{rules.through(mark)} {call}" for mark in syntax.inner_opens]
        text = f"({either(forms)}* {ANY_TEXT})"
        if not syntax.bare:
            return text
        # A reply that starts as JSON would be read as a call, so it has to be one.
        prose = f"/\\s{{0,4}}[^\\s{re.escape(syntax.bare)}<]/ {text}"
        return f"({self.one_of(syntax.opens)}? {inside} | {prose})"

    def _call(self, syntax: Syntax, tools: Sequence[Tool]) -> str:
        """One call to any of the tools, without any mark that comes before its name."""
        rules, tags = self._rules, syntax.tags
        forms = [
            TagRules(rules, syntax, tags, tool).call() if tags else self._json_call(syntax, tool)
            for tool in map(self._normalized, tools)
        ]
        return rules.rule(either(forms))

    def _inside_block(
        self, syntax: Syntax, tools: Sequence[Tool], call: str, parallel: bool
    ) -> str:
        """What follows a block's opening mark, through its closing mark."""
        rules, tags = self._rules, syntax.tags
        call = f"({literal(tags.call_open)} {call})" if tags else call
        if syntax.one_block and tags:
            call += "+" if parallel else ""
        elif syntax.one_block:
            call = f'"[" {call} (", " {call})* "]"' if parallel else f'"[" {call} "]"'
        close = "" if tags and not tags.call_close else syntax.close  # GLM's call includes it
        inside = rules.rule(f"{literal(syntax.before_json)} {call} {literal(close)}")

        # In the reasoning, the character after an opening mark tells a call from a mention.
        starts = (
            [tags.call_open + tool.name for tool in tools]
            if tags
            else [syntax.before_json, "[", "{"]
        )
        firsts = "".join(f"\\x{{{ord(c):x}}}" for c in sorted({s[0] for s in starts if s}))
        mark = either([*map(rules.through, syntax.opens)])
        self._thought_calls = f"{mark} {inside}", f"{mark} /[^<{firsts}]/"
        return inside

    def _normalized(self, tool: Tool) -> Tool:
        strict, slack = tool.strict, self._slack
        self.can_loosen |= not strict and slack < Slack.ALL
        if not strict and slack == Slack.ALL:
            return replace(tool, parameters={"type": "object"})
        options = SchemaOptions(
            strict=strict, nullable=True, forgiving=not strict, limits=strict or not slack
        )
        try:
            root, _ = normalize(tool.parameters, options, self._rules.charge)
        except GrammarError as error:
            raise GrammarError(f"the schema of {tool.name} {error}") from None
        if tool.parameters and not root:  # it has only annotations, so it takes any arguments
            root = {"type": "object"}
        if not strict and (keys := tool.private_copy().unusual_keys):
            # These may be named only under a condition, and could not be written as unnamed keys.
            root["allOf"] = [*root.get("allOf", ()), {"properties": dict.fromkeys(keys, True)}]
        return replace(tool, parameters=root)

    def _json_call(self, syntax: Syntax, tool: Tool) -> str:
        head = f'{{"name": "{tool.name}", "{syntax.arguments_key}": '
        if tool.input_grammar:
            key = literal(f'{{"{INPUT}": ')
            return f'{literal(head)} {key} {quoted_input(self._rules, tool.input_grammar)} "}}}}"'
        rules = JsonRules(self._rules, tool.parameters, strict=tool.strict)
        forms = rules.arguments()
        if isinstance(forms, str):  # llguidance enforces the schema, or says why it cannot
            arguments = rules.compiled({"type": "object", "allOf": [tool.parameters]})
        else:
            arguments = either([*map(rules.object, forms)])
        rules.finish()
        return f'{literal(head)} {arguments} "}}"'


def after_reasoning(grammar: str) -> str:
    """The grammar for the rest of a reply whose `</think>` is already in the prompt."""
    return grammar.replace("start: reasoned", "start: answer", 1)
