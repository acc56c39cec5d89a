"""Sends the log of each of the server's processes to standard error, without repeated warnings."""

import logging
import sys

_MAX_WARNINGS = 64  # clients can vary some of the texts, so there could be any number
_warned: set[str] = set()


class _StandardError(logging.Handler):
    """Looks `sys.stderr` up each time, because progress bars and notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(self.format(record) + "\n")
            sys.stderr.flush()
        except (OSError, ValueError):
            self.handleError(record)


def configure_logging(level: str, rank: str = "") -> None:
    """Sends the package's log to standard error. Other loggers are left alone."""
    logger = logging.getLogger("redline")
    logger.setLevel(level.upper())
    logger.propagate = False
    if not any(isinstance(handler, _StandardError) for handler in logger.handlers):
        handler, form = _StandardError(), "[%(asctime)s%(rank)s] %(message)s"
        handler.setFormatter(
            logging.Formatter(form, "%Y-%m-%d %H:%M:%S", defaults={"rank": f" {rank}".rstrip()})
        )
        logger.addHandler(handler)


def warn_once(text: str) -> None:
    """Logs a warning about requests, unless this process has logged the same one before."""
    if text not in _warned and len(_warned) < _MAX_WARNINGS:
        _warned.add(text)
        logging.getLogger(__name__).warning("%s This is logged once.", text)
