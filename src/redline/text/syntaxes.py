"""How each model family writes its tool calls, for both the parser and the grammars."""

# DeepSeek's marks are full-width bars.
# ruff: noqa: RUF001

from dataclasses import dataclass

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True, kw_only=True)
class Tags:
    """The marks of a syntax that writes each argument unquoted between tags.

    A call is `call_open`, the name, `name_close`, the arguments and `call_close`. An argument is
    `key_open`, the key, `key_close`, `value_open`, the value and `value_close`. The marks include
    the line breaks that the template writes, which the parser does not insist on.
    """

    call_open: str = ""
    name_close: str = ""
    key_open: str
    key_close: str
    value_open: str
    json_open: str = ""  # replaces `value_open` before a value that is not a string
    value_close: str
    call_close: str = ""
    python_words: bool = False  # some templates write `True`, `False` and `None`


@dataclass(frozen=True, kw_only=True)
class Syntax:
    """One family's way to write calls, in blocks between an opening and a closing mark.

    Without `tags`, a call is a JSON object with a name and arguments.
    """

    opens: tuple[str, ...]  # any of these marks opens a block
    close: str = ""
    tags: Tags | None = None
    one_block: bool = False  # one block holds all the calls, instead of one block for each
    between: str = ""  # the text between two blocks
    before_json: str = ""  # the text between the opening mark and the JSON
    arguments_key: str = "arguments"
    bare: str = ""  # a reply that starts with one of these characters may be a block without a mark
    single: bool = False  # the template allows one call in a turn, and writes no mark before it

    @property
    def inner_opens(self) -> tuple[str, ...]:
        """The mark that opens each call within a block, if any. Models sometimes start with it."""
        return (self.tags.call_open.strip(),) if self.tags and self.tags.call_open else ()


_SYNTAXES = {
    "glm47": Syntax(
        opens=("<tool_call>",),
        close="</tool_call>",
        tags=Tags(
            key_open="<arg_key>",
            key_close="</arg_key>",
            value_open="<arg_value>",
            value_close="</arg_value>",
        ),
    ),
    "qwen3_coder": Syntax(
        opens=("<tool_call>",),
        close="\n</tool_call>",
        between="\n",
        tags=Tags(
            call_open="\n<function=",
            name_close=">",
            key_open="\n<parameter=",
            key_close=">",
            value_open="\n",
            value_close="\n</parameter>",
            call_close="\n</function>",
            python_words=True,
        ),
    ),
    "qwen": Syntax(opens=("<tool_call>",), close="\n</tool_call>", between="\n", before_json="\n"),
    "deepseekv4": Syntax(
        opens=("<｜DSML｜tool_calls>",),
        close="\n</｜DSML｜tool_calls>",
        one_block=True,
        tags=Tags(
            call_open='\n<｜DSML｜invoke name="',
            name_close='">',
            key_open='\n<｜DSML｜parameter name="',
            key_close='"',
            value_open=' string="true">',
            json_open=' string="false">',
            value_close="</｜DSML｜parameter>",
            call_close="\n</｜DSML｜invoke>",
        ),
    ),
    # Granite's template asks for the first mark, but the published weights write the second.
    "granite": Syntax(opens=("<|tool_call|>", "<tool_call>"), one_block=True, bare="[{"),
    "llama3": Syntax(opens=("<|python_tag|>",), arguments_key="parameters", bare="{", single=True),
}

# Text that identifies a template's syntax. The first entry that a template contains wins.
_SIGNS: dict[str, str | None] = {
    "<｜DSML｜ ": None,  # DeepSeek-V4.1 puts a space in its tags, which V4's syntax cannot read
    "<｜DSML｜": "deepseekv4",
    "<arg_key>": "glm47",
    "<function=": "qwen3_coder",
    "<|tool_call|>": "granite",
    "<tool_call>": "qwen",
    "<|python_tag|>": "llama3",
    "ipython": "llama3",
}

# Tokens that a reply's text must keep, even where the tokenizer calls them special.
MARKUP_TOKENS = (
    *(THINK, END_THINK, "<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "｜DSML｜"),
)


def syntax_named(name: str) -> Syntax:
    return _SYNTAXES[name]


def parser_for(template: str) -> str | None:
    """The name of the syntax that a chat template uses, judged by its source."""
    return next((name for sign, name in _SIGNS.items() if sign in template), None)
