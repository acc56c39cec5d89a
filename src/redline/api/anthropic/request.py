"""Rewords a request to Anthropic's Messages API as one to OpenAI's chat."""

from redline.api.anthropic.blocks import chat_messages
from redline.api.anthropic.tools import chat_tools
from redline.engine.frontend import fields
from redline.engine.frontend.field_table import CHAT_OPTIONS, check_fields
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.openai.call import Json
from redline.engine.frontend.openai.conversation import MAX_MESSAGES
from redline.engine.frontend.openai.tool_choice import MAX_TOOLS
from redline.spec.errors import RequestError

_CLEAR_THINKING = "clear_thinking_"  # followed by the date of its version


def as_chat(given: Fields) -> Fields:
    check_fields(given, "messages")
    body = dict(given.only(CHAT_OPTIONS).values)
    body["messages"] = messages = chat_messages(given)
    # A last message of the assistant's is a prefill, unless it has ended with a call.
    body.setdefault("continue_final_message", not (messages and messages[-1].get("tool_calls")))
    if (stops := given.get("stop_sequences")) is not None:
        body["stop"] = stops
    body |= chat_tools(given)
    body["output_config"] = _output_config(given)
    if turns := _turns_that_keep_reasoning(given.object("context_management")):
        body.setdefault("preserve_thinking", True)
        _clear_reasoning(body["messages"], turns)
    return Fields(body)


def _output_config(given: Fields) -> Json:
    """`output_format` is the older place of the format. A system message may change the effort."""
    config = {"format": given.get("output_format")}
    holders = [given, *(Fields(m, f"messages[{at}]") for at, m in enumerate(given.get("messages")))]
    for holder in holders:
        config |= fields.without_nulls(holder.object("output_config").values)
    return config


def _turns_that_keep_reasoning(management: Fields) -> int | None:
    """Reads the one kind of context edit that is supported."""
    field, turns = management.path("edits"), None
    for at, entry in enumerate(fields.sequence(field, management.get("edits") or [], MAX_TOOLS)):
        edit = Fields(entry, f"{field}[{at}]")
        if not (kind := edit.string("type")).startswith(_CLEAR_THINKING):
            raise RequestError(edit.path("type"), f"the edit {kind[:40]!r} is not supported")
        everything = edit.get("keep") in ("all", {"type": "all"})
        turns = MAX_MESSAGES if everything else edit.object("keep").integer("value", 1, 1, 2**31)
    return turns


def _clear_reasoning(messages: list[Json], kept_turns: int) -> None:
    """A turn is all that the assistant does between two messages of the user's."""
    for message in reversed(messages):
        kept_turns -= message["role"] == "user"
        if kept_turns <= 0:
            message.pop("reasoning_content", None)
