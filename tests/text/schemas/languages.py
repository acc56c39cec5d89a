"""Runs grammars on a vocabulary of single bytes."""

import asyncio
from types import SimpleNamespace

from llguidance import LLMatcher, LLTokenizer

from redline.engine.frontend.constraints import Constraint, read_constraint, write_grammar
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.grammar_checker import GrammarChecker
from redline.engine.frontend.request_state import TextRules
from redline.spec.errors import RequestError
from redline.spec.sampling import Sampling
from redline.text.lark import Spacing
from redline.text.matcher import GrammarError
from redline.text.syntaxes import syntax_named

BYTES = LLTokenizer("byte")


def language(source):
    start = LLMatcher(BYTES, source, log_level=0)
    assert not start.is_error(), start.get_error()

    def accepts(text):
        tokens = [*text.encode(), BYTES.eos_token]
        return start.validate_tokens(tokens) == len(tokens)

    return accepts


def for_content(**fields):
    return write_grammar(lambda grammar: read_constraint(Fields(fields), grammar), Spacing())


def for_schema(schema, strict=False):
    return for_content(response_format={"type": "json_schema", "schema": schema, "strict": strict})


def for_tools(syntax, *tools):
    def constrain(grammar):
        try:
            return Constraint("tools", grammar.calls(syntax_named(syntax), tools, parallel=False))
        except GrammarError as error:
            raise RequestError("tools", str(error)) from None

    return write_grammar(constrain, Spacing())


def checked(grammar):
    """The source that the core would get, which may be a looser one."""
    rules = TextRules(grammar_field=grammar.field, looser_grammar=grammar.looser)
    sequence = SimpleNamespace(sampling=Sampling(grammar=grammar.source), rules=rules)
    asyncio.run(GrammarChecker().check([sequence]))
    assert sequence.rules.looser_grammar is None
    return sequence.sampling.grammar
