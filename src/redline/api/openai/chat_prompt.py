"""Turns a chat request in OpenAI's words into a prompt, and the rules for its reply."""

from redline.api.openai.conversation import read_messages
from redline.api.openai.tool_choice import ToolChoice, read_tool_choice
from redline.engine.frontend.constraints import Constraint, read_constraint
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.input_processor import InputProcessor, Params
from redline.spec.errors import RequestError
from redline.text.grammar import Grammar
from redline.text.matcher import GrammarError
from redline.text.reply_parser import ReplyForm, Thinking
from redline.text.syntaxes import END_THINK, THINK, Syntax, syntax_named

_UNSUPPORTED = {
    "audio": "audio output",
    "chat_template": "a template in the request",
    "input_ids": "replacing the messages with token ids",
    "web_search_options": "searching the web",
}


def read_chat(given: Fields, processor: InputProcessor) -> tuple[list[int], Params]:
    processor.need_tokenizer("messages")
    given.refuse(_UNSUPPORTED)
    choice = read_tool_choice(given)
    if choice and processor.template and not processor.tool_call_parser:
        raise RequestError(
            "tools",
            "the model's chat template shows no way to call them; start with --tool-call-parser",
        )
    text, thinking = _render(given, processor, choice)
    grammar = processor.new_grammar()
    content = read_constraint(given, grammar)
    syntax = (
        syntax_named(processor.tool_call_parser) if choice and processor.tool_call_parser else None
    )
    form = ReplyForm(
        thinking=thinking,
        separate_reasoning=given.flag("separate_reasoning", True),
        syntax=syntax,
        tools=choice.allowed if choice else {},
        parallel=choice.parallel if choice else True,
        calls_lead=content is not None,
    )
    try:
        constraint = _with_calls(grammar, syntax, choice, content) if syntax and choice else content
        source = grammar.finish(constraint.expression, thinking) if constraint else ""
    except GrammarError as error:
        raise RequestError("tools", str(error)) from None
    params = processor.free_params(given, None, form if syntax or thinking != "off" else None)
    if constraint:
        params = processor.constrain(params, constraint.field, source)
    return processor.text_prompt("messages", text, add_special_tokens=False), params


def render_chat(given: Fields, processor: InputProcessor) -> str:
    return _render(given, processor, read_tool_choice(given))[0]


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


def _render(
    given: Fields, processor: InputProcessor, choice: ToolChoice | None
) -> tuple[str, Thinking]:
    messages = read_messages(
        given.get("messages"), processor.template.roles if processor.template else ()
    )
    if processor.template is None:
        raise RequestError(
            "messages",
            "the model has no chat template; start with --chat-template, or use /v1/completions",
        )
    variables = dict(given.object("chat_template_kwargs").values)
    if effort := given.string("reasoning_effort"):
        variables.setdefault("reasoning_effort", effort)
    if effort == "none" and not {"thinking", "enable_thinking"} & variables.keys():
        variables["enable_thinking"] = False
    if choice:
        variables["tools"] = choice.offered
    # As in SGLang, only the assistant's own message is ever continued.
    continued = given.flag("continue_final_message") and messages[-1]["role"] == "assistant"
    text = processor.template.render(
        messages,
        add_generation_prompt=given.flag("add_generation_prompt", True),
        continue_final_message=continued,
        variables=variables,
    )
    begun = messages[-1]["content"] if continued else ""
    return text, _thinking(text, begun) if processor.reasoning_parser else "off"


def _thinking(prompt: str, begun: str) -> Thinking:
    """`begun` is the part of the reply that the prompt already holds."""
    end = prompt.rstrip()
    if end.endswith(THINK) or begun.rfind(THINK) > begun.rfind(END_THINK):
        return "open"
    return "off" if begun or end.endswith(END_THINK) else "optional"
