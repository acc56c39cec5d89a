"""The `redline` command: picks a subcommand, and turns its errors into one line and a status."""

import contextlib
import difflib
import errno
import importlib
import os
import signal
import sys

from redline import __version__
from redline.lab.errors import UnreachableError
from redline.lab.io.redaction import printable
from redline.spec.errors import EngineError, RedlineError
from redline.spec.signals import TERMINATING, StopSignals

# Each is a module of this package with `main(argv: list[str]) -> int`, imported only when run.
_COMMANDS = {
    "serve": "Serve a model over HTTP, with SGLang's or vLLM's flags.",
    "chat": "Talk to a server in the terminal.",
    "quantize": "Write a copy of a checkpoint in FP8 or NVFP4.",
    "tune": "Time a model's kernel tiles on this GPU, and store the fastest.",
    "selftest": "Check every kernel on this GPU against its reference, or the links between GPUs.",
    "plan": "Show memory, capacity and the speed limit, from a model's config files alone.",
    "explain": "Show each setting of a server, log or launch command, as asked and in effect.",
    "diff": "Show what two servers, logs or commands ask differently, and what follows.",
    "logs": "Sum up a Redline, SGLang or vLLM log, with findings and remedies.",
    "bench": "Measure any OpenAI or SGLang server, with bench_serving's flags.",
    "compare": "Compare servers, record files or launch commands, or search for the best flags.",
    "verify": "Check that a server does not corrupt its output, at every batch size.",
    "quality": "Measure how far one server's predictions are from another's, as a KL divergence.",
    "report": "Write runs, logs and verifications as one HTML page, CSV or Markdown.",
}
# For these, SIGTERM and SIGHUP act as Ctrl-C does: finished work is kept, and the rest cleaned up.
# `quantize` does the same, but only while it writes, so that no download holds up its exit.
_WRITERS = ("bench", "compare", "quality", "report", "tune", "verify")


def main(argv: list[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if argv is None else argv) or [""]
    if command in ("-h", "--help", "help"):
        print(_usage())
        return 0
    if command == "--version":
        print(f"redline {__version__}")
        return 0
    if not command:
        print(_usage(), file=sys.stderr)
        return 2
    if command not in _COMMANDS:
        nearest = difflib.get_close_matches(command, _COMMANDS, n=1)
        hint = f"did you mean {nearest[0]}?" if nearest else "see `redline --help`"
        print(f"redline: unknown command {command!r}; {hint}", file=sys.stderr)
        return 2
    if command == "serve" and argv is None:  # a caller that passes `argv` keeps its own handlers
        _own_process()
    try:
        run = importlib.import_module(f"redline.cli.{command}").main
        stop = StopSignals(*TERMINATING) if command in _WRITERS else StopSignals()
        with stop, stop.interruptible():
            status = run(rest)
        with contextlib.suppress(BrokenPipeError):
            sys.stdout.flush()  # a failure at exit could no longer be reported
        return status
    except RedlineError as error:
        message = printable(" ".join(str(error).splitlines()))
        print(f"redline {command}: {message}", file=sys.stderr)
        if isinstance(error, UnreachableError):
            return 3
        return 1 if isinstance(error, EngineError) else 2
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        what = printable(str(error.filename or "the output"))
        print(f"redline {command}: {what} cannot be written: {error.strerror}", file=sys.stderr)
        if error.filename is None:  # what is still buffered would fail again at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 2
    except KeyboardInterrupt:
        return 130


def _own_process() -> None:
    """Installs the server's signal handlers. Signals are blocked while those are imported."""
    stops = signal.SIGINT, signal.SIGTERM
    signal.pthread_sigmask(signal.SIG_BLOCK, stops)
    from redline.engine.process.lifetime import own_process

    own_process()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, stops)


def _usage() -> str:
    commands = "\n".join(f"  {name:<10}{summary}" for name, summary in _COMMANDS.items())
    return (
        f"usage: redline COMMAND [arguments]\n\ncommands:\n{commands}\n\n"
        "`redline COMMAND --help` describes a command; `redline --version` prints the version."
    )
