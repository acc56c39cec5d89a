"""Real schemas are served: what a grammar can enforce is, and the rest fails no request."""

import json
import logging
import random

import jsonschema
import pytest

from redline.engine import logs
from redline.spec.errors import RequestError
from redline.text import lark
from redline.text.calls.tools import Tool
from redline.text.schemas.normalize import SchemaOptions, normalize
from tests.text.replies import SYNTAXES, written
from tests.text.schemas.languages import checked, for_schema, for_tools, language

each_syntax = pytest.mark.parametrize("syntax", SYNTAXES[:4])
KEYS = "abc"
SCALARS = [None, True, 0, 7, 2.5, "", "x", "xy", "-z"]
NUMBER, STRING = {"type": "number"}, {"type": "string"}


def random_value(rng, depth=2):
    match rng.randrange(3) if depth else 0:
        case 1:
            return [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
        case 2:
            return random_object(rng, depth - 1)
    return rng.choice(SCALARS)


def random_object(rng, depth=1):
    return {key: random_value(rng, depth) for key in rng.sample(KEYS, rng.randrange(4))}


def random_schema(rng, depth=2):
    def sub():
        return random_schema(rng, depth - 1) if rng.random() < 0.9 else rng.random() < 0.5

    def keys():
        return rng.sample(KEYS, rng.randint(1, 2))

    simple = [
        lambda: {"type": rng.choice(["string", "integer", "object", "array", ["null", "number"]])},
        lambda: {"enum": [random_value(rng, 1) for _ in range(2)]},
        lambda: {"const": rng.choice(SCALARS)},
        lambda: {"required": keys()},
        lambda: {"pattern": rng.choice(["^x", "y$|^$", "^(?!-)"])},
        lambda: {rng.choice(["minLength", "maxLength", "minItems", "maxItems"]): 1},
        lambda: {rng.choice(["minimum", "exclusiveMaximum", "minProperties", "maxProperties"]): 1},
        lambda: rng.choice([{"uniqueItems": True}, {"format": "path"}, {"$ref": "#/$defs/d"}]),
        lambda: {"dependentRequired": {"a": keys()}},
        lambda: {"propertyNames": rng.choice([{"enum": keys()}, {"pattern": "a|b"}])},
        lambda: {"oneOf": [{"required": keys()}, {"required": keys()}]},
    ]
    nested = [
        *[lambda: {"properties": {key: sub() for key in keys()}}] * 4,
        lambda: {"patternProperties": {rng.choice(["^a", "[ab]", "(?!a)"]): sub()}},
        lambda: {rng.choice(["additionalProperties", "unevaluatedProperties", "items"]): sub()},
        lambda: {"prefixItems": [sub(), sub()]},
        lambda: {rng.choice(["allOf", "anyOf"]): [sub(), sub()]},
        lambda: {"not": sub()},
        lambda: {"if": sub(), rng.choice(["then", "else"]): sub()},
        lambda: {"dependentSchemas": {"b": sub()}},
    ]
    makers = rng.choices(simple + nested * (depth > 0), k=rng.randint(1, 2))
    return {word: value for make in makers for word, value in make().items()}


def random_root(rng):
    tree = {"properties": {"a": {"$ref": "#/$defs/d"}}, "items": NUMBER}
    return random_schema(rng) | {"$defs": {"d": tree}}


def test_the_normal_form_allows_the_same_values_or_says_what_it_skipped():
    rng, exact_ones = random.Random(0), 0
    for _ in range(400):
        schema = random_root(rng)
        normal, skipped = normalize(schema, SchemaOptions(), lambda _: None)
        before, after = (jsonschema.Draft202012Validator(each) for each in (schema, normal))
        exact_ones += not skipped
        for value in (random_value(rng) for _ in range(25)):
            was, now = before.is_valid(value), after.is_valid(value)
            assert now == was or (now and skipped), (schema, normal, value)
    assert exact_ones > 250


def call(syntax, arguments):
    return written(syntax, [("f", arguments)])


@each_syntax
def test_a_tool_that_is_not_strict_allows_every_valid_call(syntax):
    rng, calls = random.Random(syntax), 0
    for _ in range(60):
        schema = random_root(rng)
        grammar = for_tools(syntax, Tool("f", schema))
        accepts, is_valid = (
            language(grammar.source),
            jsonschema.Draft202012Validator(schema).is_valid,
        )
        for arguments in filter(is_valid, (random_object(rng) for _ in range(20))):
            assert accepts(call(syntax, arguments)), (schema, arguments)
            calls += 1
    assert calls > 300


def test_a_strict_tool_allows_no_invalid_call():
    rng, calls = random.Random(1), 0
    for _ in range(300):
        schema = random_root(rng)
        try:
            accepts = language(for_tools("qwen", Tool("f", schema, strict=True)).source)
        except (AssertionError, RequestError):  # it is refused
            continue
        for arguments in (random_object(rng) for _ in range(20)):
            if accepts(call("qwen", arguments)):
                jsonschema.Draft202012Validator(schema).validate(arguments)
                calls += 1
    assert calls > 500


def having(**properties):
    return {"type": "object", "properties": properties}


ODD_TOOLS = [
    (having(a=STRING | {"pattern": "^(?!-)[a-z-]+$"}), {"a": "x-y"}),
    (having(a={"type": "int"}, b={"type": "STRING"}, c="string"), {"a": 5, "b": "x", "c": 1}),
    (having(a=STRING) | {"required": ["b"]}, {"b": "x"}),
    (having(a=STRING) | {"required": ["b"], "additionalProperties": False}, {"a": "x"}),
    (having(a=STRING | {"required": True}) | {"required": "a"}, {"a": "x"}),
    (having(a={"$ref": "https://example.com/a.json"}, b={"$ref": "#/nowhere"}), {"a": 1, "b": []}),
    (having(a={"enum": []}, b={"anyOf": {}}, c={"minLength": "2"}), {"a": 1, "b": 1, "c": ""}),
    (having(a=STRING | {"format": "date"}, b={"maximum": 1.8e308 / 2}), {"a": "today", "b": 1}),
    (having(a={"items": [having(x=NUMBER, y=NUMBER)]}), {"a": [{"y": 1, "x": 2}, None]}),
    (having(a={"const": {"x": 1, "y": 2}}), {"a": {"y": 2, "x": 1}}),
    (having(a=NUMBER | {"nullable": True}), {"a": None, "unlisted": "x"}),
    ({"$schema": "http://json-schema.org/draft-07/schema#", "title": "T"}, {"a": 1}),
    ({"type": "string"}, {}),
]


@each_syntax
@pytest.mark.parametrize(("schema", "arguments"), ODD_TOOLS)
def test_an_odd_tool_beside_a_strict_one_is_passed_over(syntax, schema, arguments):
    accepts = language(for_tools(syntax, Tool("f", schema), Tool("g", having(), True)).source)
    assert accepts(call(syntax, arguments))
    assert not accepts(written(syntax, [("g", {"a": 1})]))


def test_a_tool_that_cannot_be_compiled_is_loosened_and_a_strict_one_beside_it_is_not():
    impossible = having(a={"type": "integer", "minimum": 2, "maximum": 1}, b={"type": "null"})
    strict = Tool("g", having(a={"type": "integer", "maximum": 1}), strict=True)
    accepts = language(checked(for_tools("qwen", Tool("f", impossible), strict)))
    assert accepts(call("qwen", {"a": 5})) and not accepts(call("qwen", {"b": 5}))
    assert not accepts(written("qwen", [("g", {"a": 5})]))
    with pytest.raises(RequestError, match="tools: cannot be enforced"):
        checked(for_tools("qwen", Tool("f", impossible, strict=True), Tool("g", {})))


def test_a_tool_whose_grammar_is_too_large_takes_any_arguments(monkeypatch):
    monkeypatch.setattr(lark, "MAX_CHARACTERS", 20_000)
    schema = having(**{f"k{at}": NUMBER for at in range(1000)})
    assert language(for_tools("qwen", Tool("f", schema)).source)(call("qwen", {"k1": "x"}))
    with pytest.raises(RequestError, match="more than 20000"):
        for_tools("qwen", Tool("f", schema, strict=True))


CAT, DOG = (having(**{name: STRING}) | {"required": [name]} for name in ("meow", "bark"))
KIND = having(kind=STRING, size=NUMBER) | {"required": ["kind"]}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (STRING | {"format": "path"}, "a/b", 1),
        (STRING | {"format": "binary", "contentMediaType": "x", "deprecated": True}, "", None),
        (STRING | {"format": "date"}, "2024-02-29", "today"),
        ({"oneOf": [CAT, DOG]}, {"bark": ""}, {"purr": ""}),
        (
            having(a={}, b={}) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            {"b": 1},
            {"a": 1, "b": 1},
        ),
        (having(a={}, b={}) | {"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        (STRING | {"not": {"enum": ["no", "none"]}}, "non", "none"),
        (
            KIND
            | {"if": {"properties": {"kind": {"const": "box"}}}, "then": {"required": ["size"]}},
            {"kind": "bag"},
            {"kind": "box"},
        ),
        ({"propertyNames": {"enum": ["a"]}, "additionalProperties": NUMBER}, {"a": 1}, {"b": 1}),
        ({"items": [NUMBER], "additionalItems": False, "uniqueItems": False}, [1], [1, 2]),
        ({"type": "integer", "minimum": 0, "exclusiveMinimum": True, "maximum": 2**64}, 1, 0),
    ],
)
def test_a_response_format_is_enforced(schema, good, bad, strict):
    accepts = language(for_schema(schema, strict).source)
    assert accepts(json.dumps(good)) and not accepts(json.dumps(bad))


@pytest.mark.parametrize(
    ("keyword", "value"),
    [("uniqueItems", True), ("contains", NUMBER), ("not", {"minItems": 2}), ("pattern", "(?!a)")],
)
def test_what_no_grammar_can_check_is_logged_once_or_refused_if_strict(caplog, keyword, value):
    logs._warned.clear()
    schema = {"type": "array", "items": NUMBER, keyword: value}
    with caplog.at_level(logging.WARNING, logs.__name__):
        accepts, _ = (language(for_schema(schema).source) for _ in range(2))
    assert accepts("[1, 1]") and not accepts('[""]') and caplog.text.count(f"`{keyword}`") == 1
    with pytest.raises(RequestError, match=f"response_format: .*`{keyword}`"):
        for_schema(schema, strict=True)


def test_references_that_llguidance_cannot_follow_are_still_enforced():
    schema = having(next={"$ref": "#", "required": ["n"]}, n=NUMBER)
    accepts = language(checked(for_schema(schema)))
    assert accepts('{"next": {"n": 1, "next": {"n": 2}}}') and not accepts('{"next": {}}')
    with pytest.raises(RequestError, match="circular"):
        checked(for_schema(schema, strict=True))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "int"}, "type must be"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        (having(a="string"), "subschema"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        (False, "JSON schema"),
        ({"not": {}}, "Unsatisfiable"),
        (having(a=False) | {"required": ["a"]}, "Unsatisfiable"),
    ],
)
def test_a_response_format_that_is_wrong_is_refused(schema, cause):
    with pytest.raises(RequestError, match=cause):
        checked(for_schema(schema))
