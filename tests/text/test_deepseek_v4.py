import json

import pytest

from redline.engine.frontend.openai.conversation import read_messages
from redline.spec.errors import RequestError
from redline.text.chat_template import ENCODERS, ChatTemplate, load_chat_template
from redline.text.tokenizer import Tokenizer

START, END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"  # noqa: RUF001
USER, ASSISTANT, DSML = "<｜User｜>", "<｜Assistant｜>", "｜DSML｜"  # noqa: RUF001
HELLO = {"role": "user", "content": "Hello"}


@pytest.fixture
def render(tiny_model, tmp_path):
    (tmp_path / "tokenizer.json").write_bytes((tiny_model("llama") / "tokenizer.json").read_bytes())
    (tmp_path / "config.json").write_text('{"model_type": "deepseek_v4"}')
    template = load_chat_template(tmp_path, Tokenizer(tmp_path))

    def render(*messages, options=None, **variables):
        messages = read_messages(list(messages), template.traits)
        variables = {"reasoning_effort": "low"} | variables
        return template.render(messages, variables=variables, **options or {})

    return render


@pytest.mark.parametrize(("number", "thinking"), [(1, True), (2, True), (3, True), (4, False)])
def test_the_published_examples_come_out_to_the_letter(shared_configs, render, number, thinking):
    folder = shared_configs / "DeepSeek-V4-Flash" / "encoding_examples"
    given = json.loads((folder / f"test_input_{number}.json").read_bytes())
    given = given if isinstance(given, dict) else {"messages": given}
    variables = {"tools": given.get("tools"), "thinking": thinking, "reasoning_effort": "low"}
    text = render(*given["messages"], options={"add_generation_prompt": False}, **variables)
    assert text == (folder / f"test_output_{number}.txt").read_text("utf-8")


def test_its_parsers_are_found_without_a_template():
    template = ChatTemplate(ENCODERS["deepseek_v4"], {})
    assert (template.tool_call_parser, template.reasons) == ("deepseekv4", True)


def test_the_prompt_ends_by_opening_or_closing_the_reasoning(render):
    turn = f"{START}{USER}Hello"
    assert render(HELLO) == f"{turn}{ASSISTANT}<think>"
    assert render(HELLO, thinking=False) == f"{turn}{ASSISTANT}</think>"
    assert render(HELLO, enable_thinking=False) == f"{turn}{ASSISTANT}</think>"
    assert render(HELLO, options={"add_generation_prompt": False}) == turn
    begun = {"role": "assistant", "content": "Hi, "}
    continued = render(HELLO, begun, options={"continue_final_message": True})
    assert continued == f"{turn}{ASSISTANT}<think></think>Hi, "


def test_earlier_reasoning_is_kept_only_when_asked(render):
    chat = HELLO, {"role": "assistant", "content": "Hi", "reasoning_content": "Hm"}, HELLO
    assert f"{ASSISTANT}</think>Hi{END}" in render(*chat, thinking=True)
    assert f"{ASSISTANT}<think>Hm</think>Hi" in render(*chat, thinking=True, drop_thinking=False)


def test_results_share_a_turn_in_the_order_of_their_calls(render):
    calls = [
        {"id": "a", "function": {"name": "f", "arguments": '{"n": [1], "s": "é"}'}},
        {"id": "b", "function": {"name": "g", "arguments": "null"}},
    ]
    results = [{"role": "tool", "tool_call_id": id, "content": id.upper()} for id in "ba"]
    text = render(
        HELLO, {"role": "assistant", "content": None, "tool_calls": calls}, *results, HELLO
    )
    assert text.partition("</think>")[2] == (
        f'\n\n<{DSML}tool_calls>\n<{DSML}invoke name="f">\n'
        f'<{DSML}parameter name="n" string="false">[1]</{DSML}parameter>\n'
        f'<{DSML}parameter name="s" string="true">é</{DSML}parameter>\n</{DSML}invoke>\n'
        f'<{DSML}invoke name="g">\n</{DSML}invoke>\n</{DSML}tool_calls>{END}{USER}'
        f"<tool_result>A</tool_result>\n\n<tool_result>B</tool_result>\n\nHello{ASSISTANT}<think>"
    )


@pytest.mark.parametrize(
    ("message", "variables", "cause"),
    [
        (HELLO, {"thinking": "yes"}, "thinking: must be true or false"),
        (HELLO, {"tools": [{"name": "f"}]}, "tools: must be a list"),
        (HELLO, {"reasoning_effort": 5}, "reasoning_effort: must be one of"),
        (HELLO | {"task": "sing"}, {}, "a task must be one of"),
    ],
)
def test_what_cannot_be_encoded_is_refused_by_name(render, message, variables, cause):
    with pytest.raises(RequestError, match=cause):
        render(message, **variables)
