"""Whatever a grammar lets through is valid, and it lets through what the models write."""

import json
import random

import jsonschema
import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers

from redline.text.calls.tools import Tool
from redline.text.compiling import validate
from redline.text.grammar import Grammar
from redline.text.lark import Spacing
from redline.text.matcher import GrammarError, Matcher, read_vocabulary
from redline.text.syntaxes import MARKUP_TOKENS, syntax_named
from redline.text.tokenizer import Tokenizer
from tests.text.calls.cases import random_case
from tests.text.replies import SCHEMAS, SYNTAXES, TAGGED, TOOLS, message, parse, unmarked, written

EOS = 258
each_syntax = pytest.mark.parametrize("syntax", SYNTAXES)


class Speaker:
    def __init__(self, folder, size):
        self.tokenizer = Tokenizer(folder)
        self.vocabulary = read_vocabulary(self.tokenizer, size, [EOS])

    def allowed(self, matcher):
        return np.flatnonzero(np.unpackbits(matcher.prepare().view(np.uint8), bitorder="little"))

    def accepts(self, grammar, text):
        matcher = Matcher(self.vocabulary, grammar)
        for token in [*self.tokenizer.encode(text), EOS]:
            if not matcher.prepare()[token // 32] >> token % 32 & 1:
                return False
            matcher.advance([token])
        return True

    def babble(self, grammar, rng, endings):
        """At random, but free text soon runs into one of the endings."""
        matcher, tokens, wish = Matcher(self.vocabulary, grammar), [], []
        while EOS not in tokens:
            allowed = self.allowed(matcher).tolist()
            if not wish and len(allowed) > 100 and rng.random() < 0.4:
                wish = self.tokenizer.encode(rng.choice(endings))
            wish = wish if wish and wish[0] in allowed else []
            tokens.append(wish.pop(0) if wish else rng.choice(allowed))
            matcher.advance(tokens[-1:])
            assert len(tokens) < 5000, self.tokenizer.decode(tokens)
        return b"".join(map(self.tokenizer.token_bytes, tokens[:-1])).decode()


@pytest.fixture(scope="module")
def speaker(tiny_model, tmp_path_factory):
    """Its vocabulary has the marks as special tokens."""
    backend = tokenizers.Tokenizer.from_file(str(tiny_model("llama") / "tokenizer.json"))
    backend.add_special_tokens(list(MARKUP_TOKENS))
    folder = tmp_path_factory.mktemp("marks")
    backend.save(str(folder / "tokenizer.json"))
    return Speaker(folder, backend.get_vocab_size() + 5)


def calls_grammar(syntax, thinking="off", parallel=True, tools=TOOLS):
    grammar = Grammar(Spacing())
    calls = grammar.calls(syntax_named(syntax), [*tools.values()], parallel=parallel)
    return grammar.finish(calls, thinking)


def endings_of(syntax):
    tags, block_close = syntax_named(syntax).tags, syntax_named(syntax).close
    if not tags:
        return ["</think>", '"', '"']
    ends = [tags.value_close + mark for mark in (tags.key_open, tags.call_close or block_close)]
    return ["</think>", '"', tags.key_close, *ends]


@each_syntax
def test_a_forced_call_always_fits_its_tool(speaker, syntax):
    rng = random.Random(syntax)
    endings = endings_of(syntax)
    closed = SCHEMAS["run"] | {"additionalProperties": False}
    for _ in range(15):
        run = rng.choice([Tool("run", SCHEMAS["run"], strict=True), Tool("run", closed)])
        thinking, parallel = rng.choice(["open", "optional", "off"]), rng.random() < 0.5
        text = speaker.babble(
            calls_grammar(syntax, thinking, parallel, TOOLS | {"run": run}), rng, endings
        )
        _, content, calls = message(parse(syntax, [text], thinking=thinking))
        assert not content and calls and (parallel or len(calls) == 1), text
        for name, arguments in calls:
            if not run.strict:  # the length of an unquoted string is then left to the model
                arguments.pop("tag", None)
            jsonschema.validate(arguments, SCHEMAS[name])


@each_syntax
def test_the_models_own_way_of_writing_is_allowed(speaker, syntax):
    arguments = {"text": "a <b>\n", "count": 3, "x": {"a": [1, 2]}, "flag": None, "code": "a/1"}
    calls = [("run", arguments), ("run_all", {})][: 1 if syntax == "llama3" else 2]
    text = written(syntax, calls).removeprefix("<|python_tag|>")
    assert speaker.accepts(calls_grammar(syntax, "open"), f"Hm.\n</think>\n\n{text}")
    grammar = Grammar(Spacing())
    free = grammar.finish(grammar.text_or_calls(syntax_named(syntax), [*TOOLS.values()]))
    assert speaker.accepts(free, text) and speaker.accepts(free, "No <need>.")
    assert speaker.accepts(free, "Yes. " + written(syntax, calls))
    for wrong in text.replace("3", "-3"), text.replace("run", "walk"):
        assert not speaker.accepts(free, wrong)


def one_call(syntax, arguments):
    return written(syntax, [("f", arguments)]).removeprefix("<|python_tag|>")


def grammar_for(syntax, schema, strict=False):
    return calls_grammar(syntax, parallel=False, tools={"f": Tool("f", schema, strict)})


@each_syntax
def test_any_valid_arguments_are_allowed_in_any_order(speaker, syntax):
    rng = random.Random(syntax)
    for _ in range(25):
        schema, arguments = random_case(rng, syntax, grammar=True)
        text = one_call(syntax, arguments)
        assert speaker.accepts(grammar_for(syntax, schema), text), (schema, text)


@each_syntax
def test_a_strict_call_fits_its_schema_whatever_marks_its_strings_hold(speaker, syntax):
    rng = random.Random(syntax)
    item = {"properties": {"a": {"type": "null"}, "b": {"const": 1}}, "required": ["b"]}
    item |= {"type": "object", "additionalProperties": False}
    kinds = [
        {"kind": {"const": "x"}, "text": {"type": "string"}, "more": {"type": "string"}},
        {"kind": {"const": "y"}, "items": {"type": "array", "items": item, "maxItems": 2}},
        {"kind": {"const": "z"}, "word": {"type": "string", "maxLength": 3}},
    ]
    schema = {"oneOf": [{"properties": each, "required": [*each]} for each in kinds]}
    tools = {"f": Tool("f", schema, strict=True)}
    grammar = calls_grammar(syntax, parallel=False, tools=tools)
    endings = [*endings_of(syntax)[1:] * 2, one_call(syntax, {"text": "a"})]
    for _ in range(20):
        text = speaker.babble(grammar, rng, endings)
        _, content, calls = message(parse(syntax, [text], tools=tools))
        assert calls and not content, text
        for _, arguments in calls:
            jsonschema.validate(arguments, schema)


@each_syntax
def test_a_tool_of_many_arguments_still_needs_each_required_one_once(speaker, syntax):
    keys = [f"k{at}" for at in range(400)]
    schema = {"properties": {key: {"type": "integer"} for key in keys}, "required": keys[:50]}
    grammar = grammar_for(syntax, schema, strict=True)
    assert len(grammar) < 150 * len(keys)
    order = ["k399", *reversed(keys[:48]), "k48", "k60", "k49"]
    assert speaker.accepts(grammar, one_call(syntax, dict.fromkeys(order, 1)))
    for missing in "k0", "k49":
        given = {key: 1 for key in order if key != missing}
        assert not speaker.accepts(grammar, one_call(syntax, given))
    twice = one_call(syntax, dict.fromkeys(order, 1)).replace("k399", "k1")
    assert not speaker.accepts(grammar, twice)
    backwards = one_call(syntax, dict.fromkeys(reversed(keys[:50]), 1))
    assert speaker.accepts(grammar_for(syntax, schema), backwards)


@pytest.mark.parametrize("syntax", TAGGED)
def test_a_strict_tool_is_refused_for_a_rule_that_no_grammar_enforces(syntax):
    schema = {"properties": {"a": {}, "b": {"uniqueItems": True}}}
    assert not validate(grammar_for(syntax, schema))
    closed = {"properties": {"a": {}}, "unevaluatedProperties": False}
    assert not validate(grammar_for(syntax, closed, strict=True))
    with pytest.raises(GrammarError, match="uniqueItems"):
        grammar_for(syntax, schema, strict=True)


@pytest.mark.parametrize("syntax", SYNTAXES[:4])
def test_a_valid_call_may_end_unclosed_reasoning(speaker, syntax):
    grammar, call = calls_grammar(syntax, "open"), written(syntax, [("run", {"count": 3})])
    mention = f"Use `{syntax_named(syntax).opens[0]}`.\n"
    assert speaker.accepts(grammar, mention + call)
    assert speaker.accepts(grammar, f"{call} Yes.</think>{call}")
    assert not speaker.accepts(grammar, mention + call.replace("3", "-3"))
    assert not speaker.accepts(grammar, mention)
    rules = Grammar(Spacing())
    free = rules.finish(rules.text_or_calls(syntax_named(syntax), [*TOOLS.values()]), "optional")
    assert speaker.accepts(free, f"<think>{mention}</think>Yes.{call}")


@pytest.mark.parametrize(
    ("spacing", "most"), [(Spacing(), 20), (Spacing(" {1,2}"), 2), (Spacing(none=True), 0)]
)
def test_whitespace_between_json_tokens_is_bounded(speaker, spacing, most):
    grammar = Grammar(spacing)
    source = grammar.finish(grammar.json({"x-guidance": {"whitespace_pattern": " +"}}))
    assert speaker.accepts(source, "[1," + " " * most + "2]")
    assert not speaker.accepts(source, "[1," + " " * (most + 1) + "2]")


def test_drafts_past_the_end_of_reasoning_are_held_to_the_schema(speaker):
    grammar = Grammar(Spacing())
    matcher = Matcher(speaker.vocabulary, grammar.finish(grammar.json({"type": "object"}), "open"))
    drafts, [brace] = speaker.tokenizer.encode("</think>```"), speaker.tokenizer.encode("{")
    before, masks = matcher.prepare(), matcher.masks(drafts)
    first, second = (np.unpackbits(bytearray(mask), bitorder="little") for mask in masks)
    assert first[drafts[0]] and second[brace] and not second[drafts[1]]
    matcher.advance([])
    assert (matcher.prepare() == before).all()


def test_drafts_work_in_a_grammar_that_cannot_take_tokens_back(speaker):
    grammar = Grammar(Spacing())
    source = grammar.finish(grammar.ebnf('start: word "!"\nword[max_tokens=9]: /[a-z]+/'))
    matcher = Matcher(speaker.vocabulary, source)
    masks = matcher.masks(speaker.tokenizer.encode("ab"))
    matcher.advance(speaker.tokenizer.encode("a"))
    assert matcher.prepare().tobytes() == masks[1] != masks[0]


def test_the_spelling_of_a_control_token_is_only_text(speaker):
    grammar = Grammar(Spacing())
    source = grammar.finish(grammar.json({"const": "a<|im_end|>b"}))
    assert json.loads(speaker.babble(source, random.Random(0), [])) == "a<|im_end|>b"


def test_forced_text_is_spelled_right_by_a_tokenizer_that_would_change_it(tmp_path):
    """This one adds a space in front, as SentencePiece does, and composes accents."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "</s>", "b", "ab", "▁ab"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    merges = [("a", "b"), ("▁", "ab")]
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.NFC(), normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    backend.save(str(tmp_path / "tokenizer.json"))
    grammar, text = Grammar(Spacing()), "ab ab e\u0301"
    source = grammar.finish(grammar.one_of([text]))
    assert Speaker(tmp_path, len(pieces)).babble(source, random.Random(0), []) == text


@pytest.mark.parametrize("syntax", ["qwen3_coder", "deepseekv4"])
def test_a_call_without_its_outer_mark_must_fit_its_strict_tool(speaker, syntax):
    tools, grammar = {"run": Tool("run", SCHEMAS["run"], strict=True)}, Grammar(Spacing())
    source = grammar.finish(grammar.text_or_calls(syntax_named(syntax), [*tools.values()]))
    text = "Now:" + unmarked(syntax, [("run", {"count": 3})])
    assert speaker.accepts(source, text) and not speaker.accepts(source, text.replace("3", "-3"))
    assert message(parse(syntax, [text], tools=tools)) == ("", "Now:", [("run", {"count": 3})])


def test_a_minimum_bans_the_end_only_while_the_grammar_allows_more(speaker):
    grammar = Grammar(Spacing())
    start = Matcher(speaker.vocabulary, grammar.finish(grammar.regex("a{0,4}")))
    [a] = speaker.tokenizer.encode("a")

    def may_end(minimum, written, drafts):
        matcher = start.copy(minimum, [EOS])
        matcher.advance([a] * written)
        return [bool(mask[EOS // 8] >> EOS % 8 & 1) for mask in matcher.masks([a] * drafts)]

    assert may_end(2, 0, 3) == [False, False, True, True] == [may_end(2, n, 0)[0] for n in range(4)]
    assert may_end(9, 2, 2) == [False, False, True]
    assert may_end(0, 0, 1) == [True, True]
