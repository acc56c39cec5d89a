"""Grammars that would overflow llguidance's stack, or keep it busy for minutes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from redline.text import lark
from redline.text.calls.tools import Tool
from redline.text.compiling import validate
from redline.text.grammar import Grammar
from redline.text.lark import Spacing
from redline.text.matcher import GrammarError, Matcher, read_vocabulary
from redline.text.syntaxes import syntax_named
from redline.text.tokenizer import Tokenizer


def references(length):
    links = {
        str(at): {"type": "array", "items": {"$ref": f"#/$defs/{at + 1}"}} for at in range(length)
    }
    written = Grammar(Spacing())
    schema = {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}
    return written.finish(written.json(schema))


def rules(length, name="r"):
    links = (f"{name}{at}: {'(' * 25}{name}{at + 1}{')' * 25}" for at in range(length))
    written = Grammar(Spacing())
    lark = "\n".join([f"start: {name}0", *links, f'{name}{length}: "a"'])
    return written.finish(written._rules.part(lark_grammar=lark))


def properties(length):
    written = Grammar(Spacing())
    schema = {"type": "object", "properties": {str(at): {"type": "null"} for at in range(length)}}
    return written.finish(written.json(schema))


@pytest.mark.parametrize("chain", [references, rules])
def test_a_chain_that_would_end_the_process_is_refused(chain):
    assert validate(chain(10000)).endswith("too long a chain")


def test_the_faults_of_a_large_grammar_are_told():
    assert validate(properties(100)) == ""
    assert "strin" in validate(properties(100).replace('"null"', '"strin"'))


def test_arguments_that_each_copy_the_definitions_cannot_fill_memory(monkeypatch):
    monkeypatch.setattr(lark, "MAX_CHARACTERS", 10**5)
    named = {f"p{at}": {"$ref": "#/$defs/large"} for at in range(200)}
    tool = Tool("f", {"properties": named, "$defs": {"large": {"enum": [*range(200)]}}})
    with pytest.raises(GrammarError, match="more than 100000 characters"):
        Grammar(Spacing()).calls(syntax_named("glm47"), [tool], parallel=False)


@pytest.mark.slow
@pytest.mark.parametrize("chain", [references, rules, lambda length: rules(length, "R")])
def test_the_longest_chain_that_passes_also_compiles_on_a_thread(tiny_model, chain):
    low, high = 1, 10000
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if validate(chain(middle)) else (middle, high)
    vocabulary = read_vocabulary(Tokenizer(tiny_model("llama")), 384, [258])
    with ThreadPoolExecutor() as pool:
        assert pool.submit(Matcher, vocabulary, chain(low)).result().prepare().any()
