"""The prompts that requests to /v1/messages become."""

import pytest

from redline.spec.errors import RequestError
from tests.api.prompts import HI, reasons

TOOLS = [{"name": "look", "input_schema": {"type": "object"}}]
REMINDER = {"role": "system", "content": "Mind the time."}


def step(thought):
    use = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    return [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": thought}, use]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "ok"}]},
    ]


def test_thinking_is_switched_on_every_family(prompts):
    for kind, expected in {"enabled": True, "adaptive": True, "disabled": False}.items():
        prompt = prompts.messages(thinking={"type": kind}, output_config={"effort": "high"})
        assert reasons(prompt) == expected


def test_a_system_message_in_a_tool_loop_keeps_the_reasoning_and_the_prefix(prompts):
    def prompt(*messages):
        return prompts.messages([*HI, *messages], tools=TOOLS, system="Be brief.")

    before, during = prompt(*step("First.")), prompt(*step("First."), REMINDER)
    after = prompt(*step("First."), REMINDER, *step("Second."))
    assert during.startswith(before[: before.rindex("ok")])
    assert after.startswith(during.rstrip().removesuffix("<think>"))
    assert all(text in after for text in ("First.", "Mind the time.", "Second."))


def test_a_system_message_may_expire_or_change_the_effort(prompts_of):
    prompts, brief = prompts_of("always reasons"), REMINDER | {"clear_at": "next_user_message"}
    assert "Mind" in prompts.messages([*HI, brief])
    assert "Mind" not in prompts.messages([*HI, brief, *step("First.")])
    lower = {"role": "system", "output_config": {"effort": "low"}}
    assert prompts.messages([*HI, lower], output_config={"effort": "max"}).startswith("low")


@pytest.mark.parametrize(("keep", "kept"), [("all", "AB"), ({"value": 2}, "B"), (None, "")])
def test_context_management_says_how_many_turns_keep_their_reasoning(prompts_of, keep, kept):
    users = [{"role": "user", "content": text} for text in "123"]
    talk = [users[0], *step("A"), users[1], *step("B"), users[2]]
    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
    prompt = prompts_of("strict").messages(talk, context_management=edits)
    assert "".join(thought for thought in "AB" if thought in prompt) == kept


def test_an_edit_that_is_not_made_is_refused(prompts_of):
    with pytest.raises(RequestError, match=r"context_management.edits\[0\].type"):
        prompts_of("strict").messages(context_management={"edits": [{"type": "compact_20260112"}]})


def test_blocks_of_text_and_examples_of_inputs_reach_the_prompt(prompts_of):
    found = {"type": "search_result", "source": "t1", "title": "t2", "content": [{"text": "t3"}]}
    result = {"type": "tool_result", "status": "failed", "content": [found]}
    document = {"type": "document", "context": "t4", "source": {"type": "text", "data": "t5"}}
    blocks = [result, document, {"type": "tool_reference", "tool_name": "t6"}]
    prompt = prompts_of("deepseek_v4").messages(
        [{"role": "user", "content": blocks}], tools=[TOOLS[0] | {"input_examples": [{"t7": 1}]}]
    )
    assert all(f"t{number}" in prompt for number in range(1, 8)) and "Error: " in prompt


def test_only_the_billing_line_leaves_the_system_prompt(prompts_of):
    prompts = prompts_of("strict")
    billed = prompts.messages(system="x-anthropic-billing-header: cch=1;\nBe brief.")
    assert billed == prompts.messages(system="Be brief.") != prompts.messages()
