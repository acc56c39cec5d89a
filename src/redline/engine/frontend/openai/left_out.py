"""Logs, once for each kind, what requests hold and the prompt cannot."""

import logging

logger = logging.getLogger(__name__)

_MAX_LINES = 64  # clients choose the kinds, so there could be any number
_logged: set[str] = set()


def log_tool_left_out(kind: str) -> None:
    """`kind` is the `type` of a tool that a provider would run itself, such as `web_search`."""
    _log_once(f"Tools of type {kind[:64]!a} are left out of prompts: this server runs no tools.")


def log_media_left_out(kind: str) -> None:
    _log_once(f"A history's {kind} is left out of its prompt: the model cannot read it there.")


def _log_once(line: str) -> None:
    if line not in _logged and len(_logged) < _MAX_LINES:
        _logged.add(line)
        logger.warning("%s This is logged once.", line)
