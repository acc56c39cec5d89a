"""An exception as the last message of a process."""

import logging

from redline.spec.errors import CheckpointError, RedlineError, SettingError
from redline.spec.messages import Failed

_log = logging.getLogger(__name__)


def as_failure(error: Exception, who: str) -> Failed:
    """An error that nobody foresaw also gets its traceback in the log."""
    if isinstance(error, RedlineError):
        return Failed(str(error), bad_input=isinstance(error, SettingError | CheckpointError))
    _log.error("%s failed.", who, exc_info=error)
    first_line = str(error).strip().partition("\n")[0]
    return Failed(f"{type(error).__name__}: {first_line}")
