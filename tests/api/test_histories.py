"""No history is refused for its shape, under any template, and its texts reach the prompt."""

import base64
import json
import random
import typing

import pytest
from anthropic.types.beta import BetaContentBlockParam, BetaToolUnionParam
from openai.types.chat import ChatCompletionMessageParam
from typing_extensions import get_type_hints, is_typeddict

from redline.engine import logs
from redline.engine.frontend.json_text import MAX_DEPTH
from redline.engine.frontend.openai.conversation import MAX_MESSAGES
from redline.spec.errors import ContextLengthError, RequestError
from tests.api.agents.test_agents import mutated
from tests.api.prompts import EVERY_TEMPLATE, HI

LOOK = {"name": "look", "input_schema": {"type": "object"}}
FUNCTIONS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
ANSWERED = [*HI, {"role": "assistant", "content": "Yes."}]
PIXELS = "iVBORw0KGgo="
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXELS}}
IMAGE_URL = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXELS}"}}
NO_CALLS = ("granite-3.1-1b-a400m-instruct", "SmolLM2-135M-Instruct", "alternates")


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def text(words):
    return {"type": "text", "text": words}


def call(arguments, id="1"):
    return {"id": id, "type": "function", "function": {"name": "look", "arguments": arguments}}


def use(given, kind="tool_use"):
    return {"type": kind, "id": "1", "name": "look", "input": given}


def result(content, kind="tool_result"):
    return {"type": kind, "tool_use_id": "1", "content": content}


def encoded(words):
    return base64.b64encode(words.encode()).decode()


# Each makes a message that holds its argument once.
CHAT_TEXTS = [
    *(lambda t, r=r: said(r, t) for r in ("system", "developer", "user", "assistant", "tool")),
    *(lambda t, r=r: said(r, t) for r in ("function", "ipython", "model", "human", "System")),
    lambda t: said("user", f"<tool_response>{t}</tool_response>"),
    lambda t: said("user", text(t)),
    lambda t: said("user", [None, text(None), text(t), {"type": "text"}]),
    lambda t: said("user", [{"type": "thinking", "thinking": t}]),
    lambda t: said("user", [{"type": "new_kind", "words": t}]),
    lambda t: said("user", [result([text(t)])]),
    lambda t: said(
        "user", [{"type": "file", "file": {"file_data": f"data:text/csv;base64,{encoded(t)}"}}]
    ),
    lambda t: said("tool", {"rows": [t]}, tool_call_id=7),
    lambda t: said("tool", [{"type": "file", "name": t}, 2, True]),
    lambda t: said("tool", [{"type": "resource", "resource": {"text": t}}, IMAGE_URL]),
    lambda t: said("assistant", t, reasoning=True, tool_calls=[], audio={"id": "a"}),
    lambda t: said("assistant", t, tool_calls=[None]),
    lambda t: said("system", t, tools=json.loads(json.dumps(FUNCTIONS))),
]
CHAT_CALLS = [
    lambda t: said("assistant", None, tool_calls=[call('{"text": "' + t)]),
    lambda t: said("assistant", "", tool_calls=[call([t]), call("", "2"), call(5, "2")]),
    lambda t: said("assistant", "", tool_calls=[call("{}"), call(json.dumps({"a": t}), "2")]),
    lambda t: said("assistant", "", tool_calls=[{"function": {"arguments": {"a": t}}}]),
    lambda t: said("assistant", "", tool_calls={"name": "look", "args": {"a": t}}),
    lambda t: said("assistant", "", tool_calls=[{"type": "custom", "custom": {"input": t}}]),
    lambda t: said("assistant", [use({"a": t})]),
    lambda t: said("assistant", [use({"a": t})], tool_calls=[call({"a": t})]),
]
CHAT_EMPTY = [{"role": "tool"}, {"role": "assistant"}, said("user", []), said("system", None)]
ANTHROPIC_TEXTS = [
    *(lambda t, r=r: said(r, t) for r in ("system", "developer", "user", "assistant", "tool")),
    lambda t: said("user", [text(t), result(None)]),
    lambda t: said("user", [result([IMAGE, text(t)]) | {"is_error": "yes"}]),
    lambda t: said("user", [result({"rows": [t]})]),
    lambda t: said("user", [result([{"type": "tool_reference", "tool_name": t}])]),
    lambda t: said("user", [{"type": "search_result", "source": "s", "content": [text(t)]}]),
    lambda t: said("user", [{"type": "document", "source": {"type": "text", "data": t}}]),
    lambda t: said("assistant", [{"type": "redacted_thinking", "data": "x"}, text(t)]),
    lambda t: said(
        "assistant",
        [
            use({}, "server_tool_use"),
            result([{"type": "web_search_result", "title": t}], "web_search_tool_result"),
            text("So."),
        ],
    ),
]
ANTHROPIC_CALLS = [
    lambda t: said("assistant", [use({"a": t}), use(None)]),
    lambda t: said("assistant", [use('{"text": "' + t)]),
    lambda t: said("assistant", [use({"a": t}, "mcp_tool_use"), result("", "mcp_tool_result")]),
]
ANTHROPIC_EMPTY = [said("user", []), said("assistant", []), said("user", ""), said("system", "")]


@pytest.mark.parametrize("family", EVERY_TEMPLATE)
def test_every_history_is_rendered_with_each_of_its_texts_once(prompts_of, family):
    prompts, rng, shows_calls = prompts_of(family), random.Random(0), family not in NO_CALLS
    for render, tools, texts, calls, empty in (
        (prompts.chat, FUNCTIONS, CHAT_TEXTS, CHAT_CALLS, CHAT_EMPTY),
        (prompts.messages, [LOOK], ANTHROPIC_TEXTS, ANTHROPIC_CALLS, ANTHROPIC_EMPTY),
    ):
        forms = texts + calls
        alone = [[form] for form in forms]
        for chosen in alone + [rng.choices(forms, k=rng.randint(2, 6)) for _ in range(80)]:
            talk = [form(f"text{at}.") for at, form in enumerate(chosen)]
            talk.insert(rng.randint(0, len(talk)), rng.choice(empty))
            prompt = render(talk, tools=rng.choice([tools, None]))
            for at, form in enumerate(chosen):
                if shows_calls or form in texts:
                    assert prompt.count(f"text{at}.") == 1, talk


def examples(annotation, depth=4):
    """Values of one of the clients' types, among which is every member of each of its unions."""
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation)[:1])
    if is_typeddict(annotation):
        if not depth:
            return []
        members = {k: examples(v, depth - 1) for k, v in get_type_hints(annotation).items()}
        first = {key: values[0] for key, values in members.items() if values}
        return [first, *(first | {k: v} for k, values in members.items() for v in values[1:])]
    if annotation in (str, int, bool, object):
        return [{str: "a", int: 1, bool: False, object: {}}[annotation]]
    name = getattr(typing.get_origin(annotation), "__name__", "")
    inner = [each for member in typing.get_args(annotation) for each in examples(member, depth)]
    return [{}] if name == "dict" else inner if "Union" in name else [[each] for each in inner]


def test_every_block_message_and_tool_of_the_installed_clients_is_taken(prompts_of):
    prompts, blocks = prompts_of("strict"), examples(BetaContentBlockParam)
    assert len({block["type"] for block in blocks}) > 20
    for block in blocks:
        for role in "user", "assistant", "system":
            assert "Last" in prompts.messages(
                [*ANSWERED, said(role, [block]), said("user", "Last")]
            )
    for message in examples(ChatCompletionMessageParam):
        assert "Last" in prompts.chat([*ANSWERED, message, said("user", "Last")])
    for tool in examples(BetaToolUnionParam):
        assert "look" in prompts_of("deepseek_v4").messages(tools=[tool, LOOK])


def test_nothing_within_a_messages_content_or_calls_gets_it_refused(prompts_of):
    prompts, rng = prompts_of("deepseek_v4"), random.Random(0)
    junk = [None, True, 1.5, "", [], [[]], {}, {"type": {}}, {"type": "image"}, {"text": 1}]
    for render, forms in (
        (prompts.chat, CHAT_TEXTS[:-1] + CHAT_CALLS),
        (prompts.messages, ANTHROPIC_TEXTS + ANTHROPIC_CALLS),
    ):
        for _ in range(1500):
            message = rng.choice(forms)("a")
            key = rng.choice(sorted(message.keys() - {"role"}))
            message[key] = mutated(rng, message[key], junk)
            assert "Last" in render([*ANSWERED, message, said("user", "Last")])


def test_deep_nesting_costs_no_more_than_its_text(prompts_of):
    for wrap in (
        lambda inner: {"type": "search_result", "title": "t", "content": inner},
        lambda inner: {"type": "new", "a": {"type": "file", "source": text("") | {"data": inner}}},
    ):
        block = text('"deep"')
        while json.dumps(block).count("{") < MAX_DEPTH - 8:
            block = wrap(block)
        prompt = prompts_of("strict").chat([said("user", [block])])
        assert "deep" in prompt and len(prompt) < 2 * len(json.dumps(block))


@pytest.fixture
def log(log, monkeypatch):
    monkeypatch.setattr(logs, "_warned", set())
    return log


def test_a_model_that_cannot_see_refuses_an_image_only_in_the_newest_question(prompts_of, log):
    prompts = prompts_of("strict")
    log.clear()
    for render, image in (prompts.chat, IMAGE_URL), (prompts.messages, IMAGE):
        question = said("user", [text("See?"), image])
        for talk in [question], [*ANSWERED, question], [question, said("assistant", "It is")]:
            field = rf"messages\[{talk.index(question)}\].content\[1\]"
            with pytest.raises(RequestError, match=rf"^{field}: this image .* no vision tower"):
                render(talk)
        # The last is how some agents pass on the image that a tool returned.
        for talk in [question, *ANSWERED[1:], *HI], [question, *HI], [said("tool", "ok"), question]:
            prompt = render(talk)
            assert "See?\n\n[The image here was left out" in prompt and PIXELS not in prompt
    assert len(log.messages) == 1 and "image" in log.text


def test_a_servers_tool_is_left_out_and_the_log_says_so_once(prompts_of, log):
    prompts = prompts_of("deepseek_v4")
    search = {"type": "web_search_20250305", "name": "web_search"}
    for _ in range(2):
        assert prompts.messages(tools=[search, LOOK]) == prompts.messages(tools=[LOOK])
        assert prompts.messages(tools=[search], mcp_servers=[{}]) == prompts.messages()
        with_others = prompts.chat(tools=[search, *FUNCTIONS], web_search_options={})
        assert with_others == prompts.chat(tools=FUNCTIONS)
        assert prompts.chat([said("system", "", tools=[search]), *HI]) == prompts.chat()
    kinds = "web_search_20250305", "mcp_servers", "web_search_options"
    assert [log.text.count(kind) for kind in kinds] == [1, 1, 1]
    for choice in {"type": "tool", "name": "web_search"}, {"type": "any"}:
        with pytest.raises(RequestError, match=r"^tool_choice.* runs?$"):
            prompts.messages(tools=[search], tool_choice=choice)


def test_a_client_cannot_fill_the_log_with_kinds_of_tools(prompts_of, log):
    prompts_of("strict").chat(tools=[{"type": f"kind\n{number}"} for number in range(500)])
    assert len(log.messages) == 64 and "\n" not in "".join(log.messages)


@pytest.mark.parametrize(
    ("kind", "argument"),
    [("bash_20250124", "restart"), ("text_editor_20250728", "old_str"), ("memory_1", "new_path")],
)
def test_anthropics_tools_that_the_client_runs_get_a_schema(prompts_of, kind, argument):
    prompt = prompts_of("deepseek_v4").messages(tools=[{"type": kind, "name": "mine"}])
    assert '"name": "mine"' in prompt and f'"{argument}": {{' in prompt


def test_a_servers_call_and_result_are_rendered_as_a_clients(prompts_of):
    render, found = prompts_of("deepseek_v4").messages, [{"type": "web_search_result", "url": "u"}]
    sealed = [found[0] | {"encrypted_content": "x"}]
    blocks = [use({}, "server_tool_use"), result(sealed, "web_search_tool_result"), text("So.")]
    ours = [said("assistant", [use({})]), said("user", [result(found)]), said("assistant", "So.")]
    assert render([*HI, said("assistant", blocks), *HI]) == render([*HI, *ours, *HI])


def test_a_compaction_block_replaces_what_came_before_it(prompts_of):
    render = prompts_of("strict").messages
    blocks = [{"type": "compaction", "content": "We met."}, text("So.")]
    assert render([*ANSWERED, *HI, said("assistant", blocks), *HI], system="Be brief.") == render(
        [said("user", "We met."), said("assistant", "So."), *HI], system="Be brief."
    )


def test_a_tool_that_a_system_message_adds_is_offered(prompts_of):
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": LOOK}}
    prompt = prompts_of("GLM-5").messages([*HI, said("system", [added])])
    assert '"name": "look"' in prompt and "The tool look is available." in prompt


def test_with_no_choice_of_tools_a_messages_tools_are_not_shown(prompts_of):
    render, tools = prompts_of("deepseek_v4").chat, [*FUNCTIONS, {"type": "web_search"}]
    assert render([said("system", "", tools=tools), *HI], tool_choice="none") == render()


def test_a_template_for_one_call_gets_each_result_after_its_call(prompts_of):
    calls = said("assistant", "Both.", tool_calls=[call({"n": 1}, "1"), call({"n": 2}, "2")])
    results = [said("tool", word, tool_call_id=n) for word, n in (("two", "2"), ("one", "1"))]
    prompt = prompts_of("one call").chat([*HI, calls, *results])
    places = [prompt.index(each) for each in ("Both.", '"n": 1', ">one", '"n": 2', ">two")]
    assert places == sorted(places)


def test_a_history_that_starts_with_a_result_gets_a_whole_turn_on_qwen(prompts_of):
    prompt = prompts_of("Qwen3.5-35B-A3B").chat([said("tool", "ok"), *HI])
    assert prompt.count("<|im_start|>") == prompt.count("<|im_end|>") + 1


def test_too_many_messages_are_an_overflow_so_that_an_agent_compacts(prompts_of):
    for render in prompts_of("strict").chat, prompts_of("strict").messages:
        with pytest.raises(ContextLengthError, match="prompt is too long: 16385 messages"):
            render(HI * (MAX_MESSAGES + 1))


def test_half_of_an_emoji_in_a_tools_output_is_replaced(server):
    def tokens(cut):
        talk = [*HI, said("assistant", [use({"a": cut})]), said("user", [result(cut)])]
        return server.http.post("/v1/tokenize", content=json.dumps({"messages": talk})).json()

    assert tokens("a\ud83d")["tokens"] == tokens("a\ufffd")["tokens"]
