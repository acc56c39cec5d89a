"""Turns a chat request in OpenAI's words into a prompt, and the rules for its reply."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from redline.engine.frontend.constraints import (
    Constraint,
    constraint_fields,
    read_constraint,
    write_grammar,
)
from redline.engine.frontend.fields import Fields, without_nulls
from redline.engine.frontend.images.loader import Picture
from redline.engine.frontend.images.sources import BadImage, source_in
from redline.engine.frontend.input_processor import InputProcessor, Params
from redline.engine.frontend.openai.content import Part
from redline.engine.frontend.openai.conversation import read_messages
from redline.engine.frontend.openai.media import ChatMedia, ShownImages, Vision
from redline.engine.frontend.openai.tool_choice import ToolChoice, read_tool_choice
from redline.engine.frontend.reasoning import Reasoning, read_reasoning
from redline.spec.errors import RequestError
from redline.text.custom.definition import InputGrammar
from redline.text.grammar import Grammar
from redline.text.matcher import GrammarError
from redline.text.reply_parser import ReplyForm, Thinking
from redline.text.syntaxes import END_THINK, THINK, Syntax, syntax_named
from redline.text.template_traits import Message, Traits

# Fields that only a template can honour, each with the value that asks for nothing.
_TEMPLATE_FIELDS = {"documents": [], "verbosity": "medium"}
_NUMBERS_IMAGES = "add_vision_id"  # a variable of Qwen's templates
_PREFILL_FLAGS = ("prefix", "partial", "wo_eos")  # DeepSeek's and Moonshot's, on the last message


class RenderedChat(NamedTuple):
    """The prompt as text, with what was read from the request on the way."""

    text: str
    add_special_tokens: bool  # whether the tokenizer adds its own to those of the template
    prefill: str  # the start of the reply, which the text already holds
    reasoning: Reasoning
    choice: ToolChoice | None
    images: ShownImages | None  # the text has one token for each


class ChatPrompt(NamedTuple):
    ids: Sequence[int]
    params: Params
    prefill: str


def read_chat(
    given: Fields, processor: InputProcessor, inputs: Mapping[str, InputGrammar] | None = None
) -> ChatPrompt:
    """`inputs` holds the grammars of the tools that stand for custom tools, by name."""
    chat = render_chat(given, processor)
    choice = chat.choice.with_inputs(inputs) if chat.choice and inputs else chat.choice
    if choice and not processor.tool_call_parser:
        raise RequestError(
            "tools",
            "the model's chat template shows no way to call them; start with --tool-call-parser",
        )
    thinking = _thinking(chat.text, chat.prefill) if processor.reasoning_parser else "off"
    syntax = (
        syntax_named(processor.tool_call_parser) if choice and processor.tool_call_parser else None
    )
    asked, content = constraint_fields(_with_output_format(given)), None

    def constrain(grammar: Grammar) -> Constraint | None:
        nonlocal content
        content = read_constraint(asked, grammar)
        try:
            return _with_calls(grammar, syntax, choice, content) if syntax and choice else content
        except GrammarError as error:
            raise RequestError("tools", str(error)) from None

    grammar = write_grammar(constrain, processor.spacing, thinking)
    form = ReplyForm(
        thinking=thinking,
        separate_reasoning=given.flag("separate_reasoning", True),
        syntax=syntax,
        tools=choice.allowed if choice else {},
        parallel=choice.parallel if choice else True,
        calls_lead=content is not None,
    )
    params = processor.chat_params(given, form if syntax or thinking != "off" else None)
    params = params.with_budget(None if thinking == "off" else chat.reasoning.budget)
    if grammar:
        params = processor.constrain(params, grammar)
    ids = processor.text_prompt("messages", chat.text, add_special_tokens=chat.add_special_tokens)
    if chat.images:
        ids = processor.image_prompt("messages", ids, *chat.images)
    return ChatPrompt(ids, params, chat.prefill)


def render_chat(given: Fields, processor: InputProcessor) -> RenderedChat:
    processor.need_tokenizer("messages")
    template, traits, defaults = processor.template, processor.traits, processor.defaults
    media = _media(given, processor)
    messages = read_messages(given.get("messages"), traits, media)
    if template is None:
        raise RequestError(
            "messages",
            "the model has no chat template; start with --chat-template, or use /v1/completions",
        )
    _add_task(given, messages, traits)
    choice = read_tool_choice(given, messages, traits.message_tools)
    reasoning = read_reasoning(given, traits).over(defaults.reasoning)
    # Like any other field, a template variable that is null counts as left out.
    own = without_nulls(given.object("chat_template_kwargs").values)
    variables = {**defaults.template_kwargs, **_template_fields(given, traits), **own}
    variables.pop("reasoning_effort", None)
    variables |= reasoning.variables(traits)
    if choice and choice.offered:
        variables["tools"] = choice.offered
    options = Fields(variables | without_nulls(given.values))

    # Like SGLang, this continues only a message of the assistant's.
    last = Fields(messages[-1], f"messages[{len(messages) - 1}]")
    asked = options.flag("continue_final_message") or any(map(last.flag, _PREFILL_FLAGS))
    continued = asked and last.get("role") == "assistant"
    text = template.render(
        messages,
        add_generation_prompt=options.flag("add_generation_prompt", True),
        continue_final_message=continued,
        variables=variables,
    )
    prefill = last.string("content") if continued else ""
    text, images = media.unmark(text)
    return RenderedChat(text, given.flag("add_special_tokens"), prefill, reasoning, choice, images)


def _media(given: Fields, processor: InputProcessor) -> ChatMedia:
    if not (processor.images and processor.tokenizer):
        return ChatMedia(why_no_vision=processor.why_no_vision)
    spec, name = processor.images.spec, processor.tokenizer.token_name
    start, token, end = map(name, (spec.start_token, spec.token, spec.end_token))
    if not (start and token and end):
        return ChatMedia(why_no_vision="the tokenizer lacks the model's tokens for images")
    variables = {
        **processor.defaults.template_kwargs,
        **given.object("chat_template_kwargs").values,
    }
    numbered = _NUMBERS_IMAGES in processor.traits.variables and variables.get(_NUMBERS_IMAGES)

    def read(parts: Sequence[Part]) -> list[Picture | BadImage]:
        processor.check_image_count("messages", [len(parts)])
        return processor.read_images([[*map(source_in, parts)]])[0]

    return ChatMedia(Vision(read, (start, token, end), bool(numbered)))


def _with_output_format(given: Fields) -> Fields:
    """Anthropic's `output_config.format` is another spelling of `response_format`."""
    wanted = given.object("output_config").object("format")
    if not wanted.values:
        return given
    if given.get("response_format") is not None:
        raise RequestError("output_config.format", "cannot be given together with response_format")
    schema = {"type": "json_schema", "schema": wanted.get("schema")}
    schema |= {"strict": True} if wanted.flag("strict") else {}
    return given.with_values({"response_format": schema})


def _template_fields(given: Fields, traits: Traits) -> dict[str, Any]:
    found = {"response_format": _with_output_format(given).get("response_format")}
    for name, neutral in _TEMPLATE_FIELDS.items():
        found[name] = given.get(name)
        if found[name] not in (None, neutral) and name not in traits.variables:
            raise RequestError(name, "the model's chat template does not read it")
    return without_nulls(found)


def _add_task(given: Fields, messages: list[Message], traits: Traits) -> None:
    """SGLang's `task` belongs to the user's last message."""
    if not (task := given.string("task")):
        return
    asking = [message for message in messages if message["role"] in ("user", "developer")]
    if not (traits.tasks and asking):
        raise RequestError("task", "needs a user's message, and a model that has tasks")
    asking[-1]["task"] = task


def _with_calls(
    grammar: Grammar, syntax: Syntax, choice: ToolChoice, content: Constraint | None
) -> Constraint | None:
    tools = list(choice.allowed.values())
    if choice.required:
        return Constraint("tools", grammar.calls(syntax, tools, parallel=choice.parallel))
    if content:
        calls = grammar.calls(syntax, tools, parallel=choice.parallel)
        return Constraint(content.field, f"({calls} | {content.expression})")
    return Constraint("tools", grammar.text_or_calls(syntax, tools)) if choice.enforced else None


def _thinking(prompt: str, prefill: str) -> Thinking:
    """Whether the reply starts inside reasoning, may start some, or has none."""
    end = prompt.rstrip()
    if end.endswith(THINK) or prefill.rfind(THINK) > prefill.rfind(END_THINK):
        return "open"
    return "off" if prefill or end.endswith(END_THINK) else "optional"
