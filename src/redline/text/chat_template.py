"""Renders a conversation with a model's Jinja template, in the dialect of transformers."""

import json
from collections.abc import Callable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from redline.spec.errors import CheckpointError, RequestError, SettingError
from redline.spec.model_config import read_json, refuse_lfs_pointer
from redline.text.deepseek_v4 import encode_chat
from redline.text.syntaxes import END_THINK, THINK, parser_for
from redline.text.tokenizer import Tokenizer

Message = dict[str, Any]
_Encoder = Callable[[Mapping[str, Any]], str]

_ENCODERS: dict[str, _Encoder] = {"deepseek_v4": encode_chat}
_SAMPLE = {
    "messages": [{"role": "user", "content": ""}],
    "tools": [{"function": {}}],
    "add_generation_prompt": True,
}
_RARE_ROLES = ("developer", "latest_reminder")

# Ends a message that is to be continued. Its space shows whether the template trims messages.
_CONTINUE_HERE = "REDLINE_CONTINUES_HERE "


class ChatTemplate:
    """`source` is Jinja, or the encoder of a family that has no template."""

    def __init__(self, source: str | _Encoder, named_tokens: Mapping[str, str]) -> None:
        self._render = _compiled(source).render if isinstance(source, str) else source
        self._variables = {"tools": None, "documents": None, **named_tokens}
        # An encoder shows its marks in what it writes.
        shown = source if isinstance(source, str) else source(_SAMPLE)
        self.tool_call_parser = parser_for(shown)
        self.reasons = THINK in shown or END_THINK in shown
        # Of the roles that not every model has, those that this one knows.
        self.roles = [role for role in _RARE_ROLES if not isinstance(source, str) or role in source]

    def render(
        self,
        messages: list[Message],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Each message's content is a string. The result holds its own special tokens."""
        if "developer" not in self.roles:  # many templates drop a role that they do not know
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        if continue_final_message:
            *earlier, last = messages
            messages = [*earlier, last | {"content": last["content"] + _CONTINUE_HERE}]
            add_generation_prompt = False
        context = {
            **self._variables,
            "add_generation_prompt": add_generation_prompt,
            **(variables or {}),
            "messages": messages,
        }
        try:
            text = self._render(context)
        except RequestError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError("messages", f"the chat template failed on them: {error}") from None
        return _cut_at_mark(text) if continue_final_message else text


def load_chat_template(
    folder: Path, tokenizer: Tokenizer, choice: str | None = None, family: str | None = None
) -> ChatTemplate | None:
    """`choice` is --chat-template: a file, or the name of one of the checkpoint's templates.

    `family` is the model's, for when `folder` holds only a tokenizer.
    """
    named = _checkpoint_templates(folder, tokenizer.config)
    if choice is None:
        if "default" not in named:
            if family is None and (folder / "config.json").is_file():
                family = str(read_json(folder / "config.json").get("model_type"))
            encoder = _ENCODERS.get(family or "")
            return ChatTemplate(encoder, tokenizer.named_tokens) if encoder else None
        try:
            return ChatTemplate(named["default"], tokenizer.named_tokens)
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(
                f"the chat template in {folder} is not valid Jinja (line {error.lineno}: "
                f"{error.message}); give another with --chat-template"
            ) from None
    try:
        source = named.get(choice) or _read_template(Path(choice).expanduser())
        template = ChatTemplate(source, tokenizer.named_tokens)
        if "messages" not in meta.find_undeclared_variables(_sandbox().parse(source)):
            raise SettingError(f"--chat-template {choice} never uses `messages`; give a Jinja file")
        return template
    except OSError as error:
        names = f", or one of the model's templates: {', '.join(named)}" if named else ""
        raise SettingError(
            f"--chat-template {choice}: {error.strerror}; give a Jinja file{names}"
        ) from None
    except UnicodeError:
        raise SettingError(f"--chat-template {choice} is not UTF-8; save it as UTF-8") from None
    except jinja2.TemplateSyntaxError as error:
        raise SettingError(
            f"--chat-template {choice} is not valid Jinja (line {error.lineno}: {error.message})"
        ) from None


def _checkpoint_templates(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    if not config.get("chat_template") and (folder / "chat_template.json").is_file():
        config = read_json(folder / "chat_template.json")
    entry = config.get("chat_template") or []
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").is_file():
        files["default"] = folder / "chat_template.jinja"
    try:
        if isinstance(entry, str):
            named = {"default": entry}
        elif isinstance(entry, dict):
            named = dict(entry)
        else:
            named = {item["name"]: item["template"] for item in entry}
        if not all(isinstance(text, str) for text in (*named, *named.values())):
            raise TypeError("a template or its name is not a string")
        return named | {name: _read_template(path) for name, path in files.items()}
    except (OSError, UnicodeError, KeyError, TypeError) as error:
        raise CheckpointError(f"the chat template in {folder} cannot be read: {error}") from None


def _read_template(path: Path) -> str:
    """Jinja itself turns CRLF into LF."""
    data = path.read_bytes()
    refuse_lfs_pointer(path, data)  # it is valid Jinja, and would become every prompt
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")


def _cut_at_mark(text: str) -> str:
    before, mark, after = text.rpartition(_CONTINUE_HERE.rstrip())
    if not mark:
        raise RequestError("continue_final_message", "the chat template drops the last message")
    return before if after.startswith(" ") else before.rstrip()


class _GenerationBlocks(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _compiled(source: str) -> jinja2.Template:
    try:
        return _sandbox().from_string(source)
    except (RecursionError, SyntaxError, MemoryError):  # the limits of Python's own compiler
        raise jinja2.TemplateSyntaxError("it is nested too deeply", 1) from None
    except ValueError as error:  # such as a number of thousands of digits
        raise jinja2.TemplateSyntaxError(str(error), 1) from None


def _sandbox() -> jinja2.Environment:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlocks]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return sandbox
