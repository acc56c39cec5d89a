"""Logs a fault of our own that has cost one request, without that request's text."""

import logging
import traceback


def log_fault(logger: logging.Logger, what: str, error: BaseException) -> None:
    """An exception's message may quote a prompt, so only its type and its frames are shown."""
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    logger.error("%s, because of %s in:\n%s", what, type(error).__name__, frames)
