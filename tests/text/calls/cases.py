"""Random tool schemas, each with valid arguments that contain every syntax's marks."""

# ruff: noqa: RUF001

import re

import jsonschema

from tests.text.replies import SYNTAXES, written

MARKS = [
    *("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *("<function=f>", "</function>", "<parameter=x>", '<parameter name="x">', "</parameter>"),
    *(
        "<｜DSML｜tool_calls>",
        "</｜DSML｜tool_calls>",
        '<｜DSML｜invoke name="f">',
        "</｜DSML｜invoke>",
    ),
    *('<｜DSML｜parameter name="x" string="true">', "</｜DSML｜parameter>"),
    *("<|tool_call|>", "<|python_tag|>", "<think>", "</think>"),
]
WORDS = [*' \n\n\t<>"\\{}[],;x', "é🙂", "</", "\r\n", "2>&1"]
LOOKALIKES = ["10115", "007", "true", "None", "null", "1e3", "[1]", '{"a": 1}', '"q"', " 5\n", ""]
KEYS = ["path", "text", "n", "a b", "ü/~", "List<T>", "name", "arguments"]

# The cases that docs/agents.md calls ambiguous, by syntax: a value's closing mark that the next
# key or the next call follows; a whole key; and the start of a call that is never finished.
_CALL = {
    "glm47": r"<tool_call>\s*[^\s<>]+\s*(</?arg_key>|</tool_call>)",
    "qwen3_coder": r"<function=f>",
    "deepseekv4": r'<｜DSML｜invoke name="f">',
}
AMBIGUOUS = {
    "glm47": r"</arg_value>\s*(</tool_call>\s*)?(<arg_key>|[^<>]*</arg_key>|{call})"
    r"|<arg_key>[^<>]*(</arg_key>|<arg_value>)|<tool_call>[^\s<>]+\s*<arg_key>",
    "qwen3_coder": r"</parameter>\s*(</function>\s*)?(</tool_call>\s*)?(<tool_call>\s*)?"
    r"(<parameter=|{call})|(^|\n)<parameter=x>(\n|$)|{call}\s*<parameter=",
    "deepseekv4": r"</｜DSML｜parameter>\s*(</?｜DSML｜(invoke|tool_calls)>\s*)*"
    r"(<｜DSML｜parameter|{call})|(^|\n)<｜DSML｜parameter|{call}\s*<｜DSML｜parameter",
}
# A grammar cannot look ahead, so a call's closing mark also ends a value at once.
_ENDS_IN_GRAMMARS = r"</arg_value>\s*</tool_call>|</parameter>\s*</function>|r>\s*</｜DSML｜inv"


def random_text(rng, syntax, grammar=False):
    if rng.random() < 0.3:
        return rng.choice(LOOKALIKES)
    if rng.random() < 0.15:
        calls = [("f", {"path": "a", "text": "b\n"})] * rng.randint(1, 2)
        return f"Write:\n{written(rng.choice([syntax, *SYNTAXES]), calls)}{rng.choice(WORDS)}"
    ambiguous = AMBIGUOUS.get(syntax, "(?!)").replace("{call}", _CALL.get(syntax, ""))
    ambiguous += f"|{_ENDS_IN_GRAMMARS}" * grammar
    own = [mark for mark in MARKS if mark[:8] in written(syntax, [("f", {"x": ""})])]
    while True:
        pools = rng.choices([MARKS, own or MARKS, WORDS], k=rng.randrange(8))
        if not re.search(ambiguous, text := "".join(map(rng.choice, pools))):
            return text


def _typed_value(rng, text):
    """A subschema, and a value whose text it allows only one reading of."""
    edit = {"properties": {"old": {"type": "string"}, "all": {"type": "boolean"}}, "type": "object"}
    return rng.choice(
        [
            *[({"type": "string"}, text)] * 4,
            ({"maxLength": 10**4}, text.replace("<", "(")),
            ({"type": "string", "minLength": 1}, f"a{text}"),
            ({"enum": [text, 1.5]}, text),
            ({"const": "12"}, "12"),
            ({"enum": ["1", 2]}, rng.choice(["1", 2])),
            ({"type": ["string", "null"]}, rng.choice([None, "12", "true"])),
            ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, rng.choice([7, "1.5", " 7"])),
            ({"type": "integer"}, rng.choice([0, -3, 10**30])),
            ({"minimum": 0, "type": "number"}, 0.25),
            ({"type": "boolean"}, rng.random() < 0.5),
            ({"items": {"type": "string"}}, [text, "\n".join(MARKS)]),
            ({"type": "array", "items": edit}, [{"all": True, "old": text}]),
            ({"additionalProperties": edit}, {"C:\\a": {"all": False, "old": text}}),
            ({"type": "object"}, {text: [None, "".join(MARKS)]}),
        ]
    )


def _disguised(rng, schema, definitions):
    """An equivalent subschema that is reached through references or combinators."""
    name = f"d{len(definitions)}"
    match rng.randrange(8):
        case 0:
            definitions[f"{name}/~ é"] = schema
            return _disguised(rng, {"$ref": f"#/$defs/{name}~1~0%20%C3%A9"}, definitions)
        case 1:
            definitions[name] = {"anyOf": [{"type": "null"}, schema]}
            return _disguised(rng, {"$ref": f"#/$defs/{name}/anyOf/1"}, definitions)
        case 2:
            definitions[name] = {"$anchor": name, "allOf": [schema]}
            return {"$ref": f"#{name}"}
        case 3:
            return {rng.choice(["allOf", "anyOf", "oneOf"]): [_disguised(rng, schema, definitions)]}
    return schema


def random_case(rng, syntax, grammar=False):
    definitions, properties, arguments = {}, {}, {}
    for key in rng.sample(KEYS, rng.randint(1, 4)):
        schema, arguments[key] = _typed_value(rng, random_text(rng, syntax, grammar))
        properties[key] = _disguised(rng, schema, definitions)
    own = {"properties": properties, "required": rng.sample([*properties], 1)}
    # Another member of a union, which gives each key the opposite type.
    rival = {k: {"type": "integer" if v == str(v) else "string"} for k, v in arguments.items()}
    mine, theirs = ({"kind": {"const": kind}} for kind in ("mine", "theirs"))
    has_kind = {"properties": {"kind": {"type": "string"}}, "required": ["kind"]}
    members = [{"properties": theirs | rival}, {"properties": mine | properties}]
    schema = rng.choice(
        [
            own,
            {"allOf": [{"properties": {key: each}} for key, each in properties.items()]},
            {"oneOf": [{"properties": {"other": {"type": "null"}}, "required": ["other"]}, own]},
            {**has_kind, rng.choice(["oneOf", "anyOf"]): members},
            {**has_kind, "if": {"properties": mine}, "then": own, "else": {"properties": rival}},
            {**has_kind, "if": {"properties": theirs}, "then": {"properties": rival}, "else": own},
            {**has_kind, "dependentSchemas": {"kind": own}},
            None,
        ]
    )
    if schema is None:
        patterned, additional = [*[*properties.items()] * 2][:2]
        arguments = {"x_1": arguments[patterned[0]], "y": arguments[additional[0]]}
        schema = {"patternProperties": {r"^x_\d+$": patterned[1]}}
        schema["additionalProperties"] = additional[1]
    elif schema.get("required") == ["kind"]:
        arguments["kind"] = "mine"
    schema = {"type": "object", **_disguised(rng, schema, definitions), "$defs": definitions}
    assert jsonschema.Draft202012Validator(schema).is_valid(arguments), (schema, arguments)
    return schema, dict(rng.sample([*arguments.items()], len(arguments)))
