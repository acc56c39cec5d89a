"""Reports unexpected exceptions: those that end a process, and those that cost one request."""

import logging
import traceback

from redline.spec.errors import CheckpointError, RedlineError, SettingError
from redline.spec.messages import Failed

_log = logging.getLogger(__name__)


def as_failure(error: Exception, who: str) -> Failed:
    """The message for an error that ends a process. An unexpected one is logged in full."""
    if isinstance(error, RedlineError):
        return Failed(str(error), bad_input=isinstance(error, SettingError | CheckpointError))
    _log.error("%s failed.", who, exc_info=error)
    first_line = str(error).strip().partition("\n")[0]
    return Failed(f"{type(error).__name__}: {first_line}")


def log_fault(logger: logging.Logger, what: str, error: BaseException) -> None:
    """An exception's message may quote a prompt, so only its type and its frames are shown."""
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    logger.error("%s, because of %s in:\n%s", what, type(error).__name__, frames)
