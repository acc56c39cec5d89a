"""Every spelling of reasoning works on every family, and no message's text is lost."""

import copy
import json
import random
import weakref

import pytest

from redline.spec.errors import RequestError
from tests.api.prompts import HI, reasons

OFF = [
    {"thinking": {"type": "disabled"}},
    {"thinking": False},
    {"reasoning": {"effort": "none"}},
    {"reasoning": {"enabled": False}},
    {"reasoning_effort": "none"},
    {"reasoning_effort": 0},
    {"enable_thinking": False},
    {"chat_template_kwargs": {"thinking": False}},
    {"chat_template_kwargs": {"enable_thinking": False}},
    {"chat_template_kwargs": {"reasoning_effort": "none"}},
    {"chat_template_kwargs": {"thinking_mode": "chat"}},
    {"thinking": {"type": "disabled"}, "reasoning_effort": "high"},
    {"chat_template_kwargs": {"thinking": False}, "thinking": {"type": "enabled"}},
]
ON = [
    {"thinking": {"type": "enabled"}},
    {"thinking": {"type": "adaptive"}},
    {"thinking": {"effort": "low"}},
    {"reasoning": {"enabled": True}},
    {"reasoning": {"max_tokens": 100}},
    {"output_config": {"effort": "high"}},
    {"chat_template_kwargs": {"thinking": True}},
    {"reasoning_effort": 0.5},
    *({"reasoning_effort": e} for e in ("minimal", "low", "medium", "high", "xhigh", "max")),
]
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "Seen."}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def test_every_spelling_turns_reasoning_off(prompts):
    [prompt] = {prompts.chat(**body) for body in OFF}
    assert not reasons(prompt) and "max" not in prompt.lower()


def test_every_spelling_turns_reasoning_on(prompts):
    assert reasons(prompts.chat())
    assert all(reasons(prompts.chat(**body)) for body in ON)


@pytest.mark.parametrize(
    ("family", "nearest"),
    [
        ("always reasons", "low low high high max max"),
        ("strict", "low low low xhigh xhigh xhigh"),
        ("GLM-5.2", "high high high high max max"),
        ("GLM-5.3", "low low high high max max"),
        ("Qwen3.8-27B", "low low medium xhigh xhigh xhigh"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(prompts_of, family, nearest):
    prompts = prompts_of(family)
    render = prompts.processor.template.render
    efforts = "minimal", "low", "medium", "high", "xhigh", "max"
    for effort, known in zip(efforts, nearest.split(), strict=True):
        assert {
            prompts.chat(reasoning_effort=effort),
            prompts.chat(reasoning={"effort": effort}),
            prompts.chat(chat_template_kwargs={"reasoning_effort": effort}),
            prompts.messages(output_config={"effort": effort}),
        } == {render(HI, variables={"reasoning_effort": known})}


@pytest.mark.parametrize(
    "body",
    [
        {"reasoning_effort": "hgih"},
        {"reasoning_effort": True},
        {"chat_template_kwargs": {"reasoning_effort": 50}},
        {"chat_template_kwargs": {"enable_thinking": "false"}},
        {"thinking": {"type": "off"}},
        {"thinking": "disabled"},
        {"thinking": {"budget_tokens": -5}},
    ],
)
def test_a_switch_that_could_be_misread_is_refused(prompts_of, body):
    with pytest.raises(RequestError, match=f"^{next(iter(body))}"):
        prompts_of("always reasons").chat(**body)


@pytest.mark.parametrize(
    "body",
    [
        {"thinking_token_budget": 7},
        {"thinking_budget": 7},
        {"max_thinking_tokens": 7},
        {"thinking": {"type": "enabled", "budget_tokens": 7}},
        {"reasoning": {"max_tokens": 7}},
        {"custom_params": {"thinking_budget": 7}},
    ],
)
def test_every_spelling_of_a_budget_is_read(prompts_of, body):
    assert prompts_of("strict").rendered(**body).reasoning.budget == 7


def test_every_spelling_sends_reasoning_back(prompts):
    detail = {"type": "reasoning.text", "text": "I wonder."}
    block = {"type": "thinking", "thinking": "I wonder."}
    spellings = [
        *({key: "I wonder."} for key in ("reasoning_content", "reasoning", "thinking")),
        {"reasoning_details": [{"type": "reasoning.encrypted", "data": "x"}, detail]},
        {"reasoning_content": "", "reasoning": "I wonder.", "reasoning_details": [detail]},
        {"thinking_blocks": [block]},
        {"content": [block]},
        {"content": [{"type": "reasoning", "text": "I wonder."}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "I wonder."}]}]},
    ]
    [prompt] = {
        prompts.chat([*HI, said("assistant", None, tool_calls=[CALL]) | each, RESULT], tools=TOOLS)
        for each in spellings
    }
    assert prompt.count("I wonder.") == 1


@pytest.mark.parametrize("family", ["strict", "deepseek_v4", "GLM-5", "GLM-5.3", "Qwen3.8-27B"])
def test_any_templates_word_keeps_or_clears_earlier_reasoning(prompts_of, family):
    talk = [*HI, said("assistant", "Yes.", reasoning_content="I wonder."), said("user", "And?")]
    for keep in True, False:
        for body in (
            {"thinking": {"type": "enabled", "clear_thinking": not keep}},
            {"chat_template_kwargs": {"preserve_thinking": keep}},
            {"chat_template_kwargs": {"drop_thinking": not keep}},
        ):
            assert ("I wonder." in prompts_of(family).chat(talk, **body)) == keep


def test_the_text_of_every_message_reaches_the_prompt(prompts):
    rng = random.Random(0)
    forms = [
        *(lambda text, role=role: said(role, text) for role in ("system", "developer", "user")),
        lambda text: said("system", [{"type": "text", "text": text}, "More."]),
        lambda text: said("assistant", text),
        lambda text: said("assistant", None, refusal=text),
        lambda text: said("assistant", None, function_call={"name": text, "arguments": "{}"}),
        lambda text: said("assistant", "", function_call={"name": "f", "arguments": '{"' + text}),
        lambda text: said("tool", text, tool_call_id="1"),
        lambda text: said("function", text, name="look"),
    ]
    for _ in range(60):
        texts = [f"text{at}." for at in range(rng.randint(1, 6))]
        talk = [rng.choice(forms)(text) for text in texts]
        talk.insert(rng.randint(0, len(talk)), HI[0])
        prompt = prompts.chat(talk, thinking=rng.random() < 0.5)
        assert all(prompt.count(text) == 1 for text in texts), talk
        assert prompt.rstrip().endswith(("<think>", "</think>", "assistant")), talk


def test_tools_on_a_system_message_are_offered_and_can_be_called(prompts_of):
    talk = [said("system", "Be brief.", tools=TOOLS), *HI]
    in_place = prompts_of("deepseek_v4").rendered(talk)
    assert in_place.text == prompts_of("deepseek_v4").chat(
        [said("system", "Be brief."), *HI], tools=TOOLS
    )
    moved = prompts_of("strict").rendered(talk)
    assert moved.choice.offered == TOOLS and [*in_place.choice.allowed] == ["look"]


def test_a_last_message_marked_as_a_prefix_is_continued(prompts):
    assert prompts.chat([*HI, said("assistant", "Well", prefix=True)]).endswith("Well")


def test_deepseek_v4_gets_the_prompts_of_its_makers_library(prompts_of, shared_configs):
    path = shared_configs / "DeepSeek-V4-Flash-0731" / "prompts.generated.json"
    for case in json.loads(path.read_bytes()):
        assert prompts_of("deepseek_v4").chat(**case["request"]) == case["prompt"]


def test_deepseek_v4_has_three_efforts_a_task_and_a_stated_format(prompts_of):
    chat = prompts_of("deepseek_v4").chat
    low, high, most = (chat(reasoning_effort=effort) for effort in ("low", "high", "max"))
    assert len({low, high, most}) == 3 and high == chat() and "Effort" not in low
    assert chat(task="title").endswith("Hi<｜title｜>")  # noqa: RUF001
    wanted = {"type": "json_schema", "json_schema": {"schema": {"const": 1}}}
    assert 'schema to reply:\n{"const": 1}' in chat(response_format=wanted)
    with pytest.raises(RequestError, match=r"^task"):
        prompts_of("strict").chat(task="title")


def test_requests_with_equal_tools_share_one_copy_while_they_live(prompts_of):
    def tool_of(tools):
        return prompts_of("strict").rendered(tools=copy.deepcopy(tools)).choice.allowed["look"]

    first, strict = tool_of(TOOLS), [{"function": TOOLS[0]["function"] | {"strict": True}}]
    assert tool_of(TOOLS) is first and tool_of(strict).strict
    dropped = weakref.ref(tool_of(strict))
    assert dropped() is None


def test_a_deferred_tool_is_offered_from_the_start(prompts_of):
    deferred = [{"type": "function", "function": TOOLS[0]["function"] | {"defer_loading": True}}]
    found = said("tool", [{"type": "tool_reference", "name": "look"}])
    chat = prompts_of("strict").rendered([*HI, found], tools=deferred)
    assert chat.choice.offered == TOOLS and "The tool look is available." in chat.text
