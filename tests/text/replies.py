"""Tools, and replies that call them as each family does."""

# ruff: noqa: RUF001

import itertools
import json

from redline.text.calls.tools import Tool
from redline.text.reply_parser import ReplyForm, ReplyParser, joined
from redline.text.syntaxes import syntax_named

SYNTAXES = ["glm47", "qwen3_coder", "qwen", "deepseekv4", "granite", "llama3"]
TAGGED = ["glm47", "qwen3_coder", "deepseekv4"]
SCHEMAS = {
    "run": {
        "type": "object",
        "properties": {
            "text": {"type": "string"},
            "count": {"type": "integer", "minimum": 0, "maximum": 99},
            "x": {"$ref": "#/$defs/pair"},
            "flag": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
            "unit": {"enum": ["c", "cc", 7]},
            "code": {"type": "string", "pattern": "^[a-c/]{2}\\d$"},
            "tag": {"type": ["string", "null"], "maxLength": 3},
        },
        "required": ["count"],
        "$defs": {
            "pair": {
                "type": "object",
                "properties": {"a": {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2}},
                "additionalProperties": False,
            }
        },
    },
    "run_all": {},
}
TOOLS = {name: Tool(name, schema) for name, schema in SCHEMAS.items()}
OFFERED = [
    {"type": "function", "function": {"name": n, "parameters": s}} for n, s in SCHEMAS.items()
]


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def plain(value):
    return value if isinstance(value, str) else dumps(value)


def written(syntax, calls):
    """Writes calls, each a name with its arguments, as a model of this syntax would."""

    def each(outer, inner):
        return [
            outer.format(name, "".join(inner(*item) for item in arguments.items()))
            for name, arguments in calls
        ]

    if syntax == "glm47":
        pair = "<arg_key>{}</arg_key><arg_value>{}</arg_value>"
        return "".join(each("<tool_call>{}{}</tool_call>", lambda k, v: pair.format(k, plain(v))))
    if syntax == "qwen3_coder":
        outer = "<tool_call>\n<function={}>\n{}</function>\n</tool_call>"
        return "\n".join(each(outer, lambda k, v: f"<parameter={k}>\n{plain(v)}\n</parameter>\n"))
    if syntax == "deepseekv4":
        pair = '<｜DSML｜parameter name="{}" string="{}">{}</｜DSML｜parameter>\n'
        invokes = each(
            '<｜DSML｜invoke name="{}">\n{}</｜DSML｜invoke>\n',
            lambda k, v: pair.format(k, dumps(isinstance(v, str)), plain(v)),
        )
        return f"<｜DSML｜tool_calls>\n{''.join(invokes)}</｜DSML｜tool_calls>"
    key = "parameters" if syntax == "llama3" else "arguments"
    objects = [dumps({"name": name, key: arguments}) for name, arguments in calls]
    if syntax == "qwen":
        return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in objects)
    if syntax == "granite":
        return f"<|tool_call|>[{', '.join(objects)}]"
    return "<|python_tag|>" + "; ".join(objects)


def unmarked(syntax, calls, keep_close=False):
    """The calls without the mark that opens their block."""
    marks, text = syntax_named(syntax), written(syntax, calls)
    if not (keep_close or syntax == "glm47"):
        text = text.replace(marks.close, "")
    return text.replace(marks.opens[0], "")


def parsed(syntax, pieces, cut=False, tools=TOOLS, stops=(), **form):
    form = ReplyForm(syntax=syntax and syntax_named(syntax), tools=tools, **form)
    parser = ReplyParser(form, stops)
    for piece in pieces:
        parser.feed(piece)
    parser.finish(cut=cut)
    return parser


def parse(syntax, pieces, **options):
    return joined(parsed(syntax, pieces, **options).parts)


def in_pieces(rng, text):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 4, len(text)])))
    return [text[a:b] for a, b in itertools.pairwise([0, *cuts, len(text)])]


def every_cut(text):
    return [[text], list(text), *([text[:at], text[at:]] for at in range(len(text)))]


def message(parts):
    """The reasoning, the content and the calls."""
    texts = ("".join(t for kind, t in parts if kind == k) for k in ("reasoning", "content"))
    names = [text for kind, text in parts if kind == "call"]
    arguments = [json.loads(text) for kind, text in parts if kind == "arguments"]
    return *texts, list(zip(names, arguments, strict=True))
