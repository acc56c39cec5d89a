"""Logs, once for each kind, what requests hold and the prompt cannot."""

from redline.engine.logs import warn_once


def log_tool_left_out(kind: str) -> None:
    """`kind` is the `type` of a tool that a provider would run itself, such as `web_search`."""
    warn_once(f"Tools of type {kind[:64]!a} are left out of prompts: this server runs no tools.")


def log_media_left_out(kind: str) -> None:
    warn_once(f"A history's {kind} is left out of its prompt: the model cannot read it there.")
