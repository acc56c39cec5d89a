"""A custom tool's input follows its grammar in every syntax, with llguidance as the oracle."""

import random
import re

import pytest
from llguidance import LLMatcher, LLTokenizer

from redline.text.calls.tools import Tool
from redline.text.custom.definition import read_grammar
from redline.text.matcher import GrammarError
from tests.text.replies import SYNTAXES, message, parse, written
from tests.text.test_grammar import calls_grammar

PARAMETERS = {"properties": {"input": {"type": "string"}}, "required": ["input"]}
PATCH = r"""
start: "*** Begin Patch" LF edit+ "*** End Patch" LF?
edit: "*** Update File: " /(.+)/ LF (context | line)+
context: ("@@" | "@@ " /(.+)/) LF
line: ("+" | "-" | " ") /(.*)/ LF -> changed
%import common.LF
"""
SUM = r"""
?start: sum  // a comment
sum.2: sum ("+" | "<") atom
     | atom
!atom: NUMBER | STRING | "(" sum ")" | "nil"i | "a".."c"~2..3 "\x21"
%import common (NUMBER, WS)
%import common.ESCAPED_STRING -> STRING
%ignore WS
"""
# Its last token could swallow a closing mark, and only empty rules follow that token.
PROSE = r"""
start: item+ tail
item: TEXT | "(" [item+] ")"
tail: ("(!" tail)?
TEXT: /[^()]+/
"""
BLOCKS = r"""
start: (line | "{" NEWLINE start "}" NEWLINE)+
line: (COMMENT | WORD WS_INLINE /"[^"]*"/) NEWLINE
COMMENT: "#" /.*/ | ";" ("a" | "\t")+
%import common (NEWLINE, WORD, WS_INLINE)
"""
CASES = {
    BLOCKS: ['# "a"\t\\\n\n{\nsay\t"x"\n{\n;a\ta\n}\n}\n'],
    PATCH: [
        '*** Begin Patch\n*** Update File: a\\b.py\n@@\n-x = "<é>"\n+\tx = 1\n+\n*** End Patch',
        "*** Begin Patch\n*** Update File: a\n@@ def f():\n </arg_value>\n*** End Patch\n",
    ],
    SUM: ["1<2", '(1.5e3+(("a\\"<"<"b")))', " 1 +\n NiL\n", "abc!+ab!"],
    PROSE: ['a<b "c"\n', "(x(y)())z", "a(!(!"],
    "start: /.+/s": ['a\n\x01"\\'],
    "start: /a(?s:.)(?s)./ /\\w\\/[^a]/ b{2} b{,1}\nb: /(?i)[^\\d]/": ["a\n\né/\nxN"],
}
# llguidance ignores text only between tokens, and lacks some of Lark's spellings.
PLAINER = {"?start: sum": "start: WS? sum WS?", "sum.2": "sum", "{,1}": "?", "\\x21": "!"}


def grammar_for(syntax, source, kind="lark"):
    tool = Tool("run", PARAMETERS, True, read_grammar(kind, source))
    return calls_grammar(syntax, parallel=False, tools={"run": tool}), {"run": tool}


def accepts(matcher, text):
    own = matcher.deep_copy()
    return own.consume_tokens([*text.encode()]) and own.is_accepting()


def matcher_of(grammar):
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def call_with(syntax, text):
    return written(syntax, [("run", {"input": text})]).removeprefix("<|python_tag|>")


def edited(rng, text):
    at = rng.randrange(len(text) + 1)
    return text[:at] + rng.choice(["", *'()+1a"\\\n <!']) + text[at + rng.randrange(2) :]


@pytest.mark.parametrize("syntax", SYNTAXES)
@pytest.mark.parametrize("source", CASES, ids=["blocks", "patch", "sum", "prose", "any", "flags"])
def test_a_call_is_allowed_just_if_its_input_is_in_the_language(syntax, source):
    grammar, tools = grammar_for(syntax, source)
    ours = matcher_of(grammar)
    oracle = matcher_of(re.sub("|".join(map(re.escape, PLAINER)), lambda m: PLAINER[m[0]], source))
    rng = random.Random(syntax)
    for good in CASES[source]:
        call = call_with(syntax, good)
        assert accepts(ours, call), call
        assert message(parse(syntax, [call], tools=tools))[2] == [("run", {"input": good})]
        for text in (edited(rng, good) for _ in range(40)):
            assert accepts(ours, call_with(syntax, text)) == accepts(oracle, text), text


@pytest.mark.parametrize("syntax", ["qwen3_coder", "qwen"])
def test_a_regex_matches_the_whole_input_as_pythons_does(syntax):
    pattern, rng = r'^(?P<a>\d{1,2}/|[^\s(]"\\)+\n?(?i:n).$', random.Random(0)
    ours = matcher_of(grammar_for(syntax, pattern, "regex")[0])
    texts = [edited(rng, '12/é"\\\nN\t') for _ in range(200)]
    verdicts = [bool(re.fullmatch(pattern, text)) for text in texts]
    assert [accepts(ours, call_with(syntax, text)) for text in texts] == verdicts
    assert {*verdicts} == {True, False}


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("", "start is not defined"),
        ("start: other", "other is not defined"),
        ('start: "a"\nstart: "b"', "in line 2, start is defined twice"),
        ('start: ("a"', "in line 1, '\\n' is not expected"),
        ("start: X\n%import secrets.X", "in line 2, 'secrets' is not expected"),
        ("start: " + "(" * 40, "nested more than 32 deep"),
        ('start: "\\ud800"', "bad escape"),
        ("start: /a)|(b/", "closes a group too many"),
        ("start: /a b/x", "the flag x"),
        ("#" * 70000, "65536 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_grammar_is_refused_with_its_cause(source, complaint):
    with pytest.raises(GrammarError, match=re.escape(complaint)):
        grammar_for("qwen", source)


def test_no_edit_of_a_grammar_raises_another_error():
    rng = random.Random(0)
    for _ in range(400):
        source = rng.choice([*CASES])
        at = rng.randrange(len(source))
        source = source[:at] + rng.choice(["", *'/\\"[](){}|~.\n%']) + source[at + 1 :]
        try:
            grammar_for(rng.choice(["glm47", "qwen"]), source)
        except GrammarError as error:
            assert str(error).startswith(("is not valid Lark", "cannot be enforced"))
