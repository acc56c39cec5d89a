import pytest

from redline.text.chat_template import ChatTemplate

SYSTEM, USER, ASSISTANT, TOOL = (
    {"role": role, "content": role[0].upper()} for role in ("system", "user", "assistant", "tool")
)


def showing(condition):
    source = "{% for m in messages %}{% if " + condition + " %}{{ m.role }}({{ m.content }})"
    return ChatTemplate(source + "{% endif %}{% endfor %}", {})


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([SYSTEM, SYSTEM, USER], "system(S\n\nS)user(U)"),
        ([USER, SYSTEM], "user(U\n\n<system-reminder>\nS\n</system-reminder>)"),
        (
            [ASSISTANT, SYSTEM, USER],
            "assistant(A)user(<system-reminder>\nS\n</system-reminder>\n\nU)",
        ),
    ],
)
def test_a_later_system_message_joins_its_neighbour_where_it_would_be_dropped(messages, expected):
    assert showing("m.role != 'system' or loop.first").render(messages) == expected


def test_a_template_with_two_roles_gets_the_others_as_the_users():
    prompt = showing("m.role in ('user', 'assistant')").render([SYSTEM, USER, ASSISTANT, TOOL])
    assert prompt == "user(S\n\nU)assistant(A)user(<tool_response>\nT\n</tool_response>)"


def test_a_template_that_shows_everything_gets_the_messages_as_they_are():
    prompt = showing("true").render([SYSTEM, SYSTEM, TOOL, SYSTEM])
    assert prompt == "system(S)system(S)tool(T)system(S)"


def test_reasoning_goes_under_the_key_that_the_template_reads():
    template = ChatTemplate("{{ messages[0].thinking }}", {})
    assert template.render([ASSISTANT | {"reasoning_content": "Hm."}]) == "Hm."


def test_a_template_that_prints_the_effort_gets_it_unchanged():
    traits = ChatTemplate("{{ reasoning_effort or 'medium' }}", {}).traits
    assert traits.nearest_effort("xhigh") == "xhigh"


@pytest.mark.parametrize(("tag", "parser"), [("tool_calls", "deepseekv4"), (" calls", None)])
def test_deepseek_v4_1s_spaced_tags_are_not_taken_for_v4s(tag, parser):
    source = "{% for m in messages %}{{ m.content }}{% endfor %}<\uff5cDSML\uff5c" + tag + ">"
    assert ChatTemplate(source, {}).tool_call_parser == parser
