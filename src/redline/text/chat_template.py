"""Finds a model's chat template, and renders conversations with it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from redline.spec.errors import CheckpointError, RequestError, SettingError
from redline.spec.files import decode_text
from redline.spec.model_config import read_json, refuse_lfs_pointer
from redline.text import deepseek_v4
from redline.text.syntaxes import END_THINK, THINK, parser_for
from redline.text.template_sandbox import JinjaTemplate
from redline.text.template_traits import Message, Traits, fit_messages, probe
from redline.text.tokenizer import Tokenizer


class Encoder(NamedTuple):
    """Stands in for the template of a family that has none."""

    encode: Callable[[Mapping[str, Any]], str]
    traits: Traits


ENCODERS = {"deepseek_v4": Encoder(deepseek_v4.encode_chat, deepseek_v4.TRAITS)}
_SAMPLE = {
    "messages": [{"role": "user", "content": ""}],
    "tools": [{"function": {}}],
    "add_generation_prompt": True,
}

# This is appended to a message that the model is to continue, and the prompt is cut where it shows
# up. Its trailing space reveals whether the template trims messages.
_CONTINUE_HERE = "REDLINE_CONTINUES_HERE "


class ChatTemplate:
    """Turns messages into the text of a prompt, which is the one that transformers would make.

    The input processor owns one, and request threads share it. It differs from transformers only
    where the template would lose a message or misread a request: see `Traits`.
    """

    def __init__(self, source: str | Encoder, named_tokens: Mapping[str, str]) -> None:
        """`source` is Jinja, or an encoder. Raises jinja2.TemplateSyntaxError."""
        self._variables = {"tools": None, "documents": None, **named_tokens}
        if isinstance(source, str):
            template = JinjaTemplate(source)
            self._render, self.traits = Encoder(template, probe(template, self._variables))
        else:
            self._render, self.traits = source
            source = self._render(_SAMPLE)  # an encoder shows its marks in what it writes
        self.tool_call_parser = parser_for(source)
        self.reasons = THINK in source or END_THINK in source

    def render(
        self,
        messages: list[Message],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Each message's content is a string. The result holds its own special tokens."""
        messages = fit_messages(messages, self.traits)
        if continue_final_message:
            messages[-1]["content"] += _CONTINUE_HERE
        context = {
            **self._variables,
            **(variables or {}),
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
            "messages": messages,
        }
        try:
            text = self._render(context)
        except RequestError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            problem = f"the chat template failed on them: {str(error)[:200]}"
            raise RequestError("messages", problem) from None
        if continue_final_message:
            return _cut_at_mark(text)
        refused_reasoning = add_generation_prompt and context.get("enable_thinking") is False
        return _with_reasoning_closed(text) if refused_reasoning else text


def load_chat_template(
    folder: Path, tokenizer: Tokenizer, choice: str | None = None, family: str | None = None
) -> ChatTemplate | None:
    """`choice` is --chat-template: a file, or the name of one of the checkpoint's templates.

    `family` is the model's type, which is needed where `folder` holds only a tokenizer. Returns
    None if the model has neither a template nor an encoder.
    """
    named = _checkpoint_templates(folder, tokenizer.config)
    if choice is None:
        if "default" not in named:
            if family is None and (folder / "config.json").is_file():
                family = str(read_json(folder / "config.json").get("model_type"))
            encoder = ENCODERS.get(family or "")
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
        if "messages" not in template.traits.variables:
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
    """Line endings are left alone, because Jinja turns CRLF into LF."""
    data = path.read_bytes()
    refuse_lfs_pointer(path, data)  # a pointer is valid Jinja, and would become every prompt
    return decode_text(data)


def _cut_at_mark(text: str) -> str:
    before, mark, after = text.rpartition(_CONTINUE_HERE.rstrip())
    if not mark:
        raise RequestError("continue_final_message", "the chat template drops the last message")
    return before if after.startswith(" ") else before.rstrip()


def _with_reasoning_closed(prompt: str) -> str:
    """Some templates, such as GLM-5.3's, have no switch and always open the reasoning.

    This closes it as they do for an earlier turn that had none.
    """
    opened = prompt.rstrip()
    space = prompt[len(opened) :]
    return prompt + space + END_THINK + 2 * space if opened.endswith(THINK) else prompt
