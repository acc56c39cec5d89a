"""Sends the log of each of the server's processes to standard error."""

import logging
import sys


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
