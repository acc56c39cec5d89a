"""Tries a client's grammar where it can do no harm.

llguidance follows rules and `$ref`s by recursion, so a few thousand in a chain overflow the stack
and end the process. Other grammars take it minutes or gigabytes. So all but the smallest are first
compiled in a process of their own, with less stack than the threads that will compile them later.
"""

import hashlib
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from llguidance import LLMatcher, LLParserLimits
from llguidance.gbnf_to_lark import any_to_lark

from redline.spec.errors import EngineError

LIMITS = LLParserLimits(verbose_errors=False)
MAX_CPU_SECONDS = 30
MAX_MEMORY_BYTES = 2**32

# The deepest chain of 2,048 takes 1.3 MB of stack. The converter is Python, and can only be slow;
# it takes here whatever fits a body that is small enough to be read on the event loop.
_HARMLESS_CHARACTERS = {"validate": 2048, "convert": 4096}
_UNLIMITED_STACK_BYTES = 2**21  # what glibc gives a thread under `ulimit -s unlimited`
_KEPT_CHARACTERS, _ENTRY_CHARACTERS = 2**24, 4096

_processes = threading.BoundedSemaphore(max(4, (os.cpu_count() or 1) // 4))
_lock = threading.Lock()
_outcomes: dict[bytes, tuple[bool, str]] = {}  # an agent sends the same tools with every turn


def validate(grammar: str) -> str:
    """Why the grammar does not compile, or nothing. It can take seconds, without the GIL."""
    return _outcome("validate", grammar)[1]


def to_lark(text: str) -> str:
    """Takes GBNF or Lark. Raises ValueError."""
    converted, result = _outcome("convert", text)
    if not converted:
        raise ValueError(result)
    return result


_TASKS: dict[str, Callable[[str], str]] = {
    "validate": lambda grammar: LLMatcher.validate_grammar(grammar, limits=LIMITS),
    "convert": any_to_lark,
}


def _outcome(task: str, text: str) -> tuple[bool, str]:
    """Whether the task ran to its end; and its result, or else why not."""
    data = text.encode(errors="surrogatepass")
    key = hashlib.blake2b(data, person=task.encode()).digest()
    if known := _outcomes.get(key):
        return known
    if len(text) <= _HARMLESS_CHARACTERS[task]:
        outcome = _run_here(task, text)
    else:
        with _processes:
            outcome = _outcomes.get(key) or _run_apart(task, data)
    with _lock:
        kept = sum(len(result) + _ENTRY_CHARACTERS for _, result in _outcomes.values())
        if kept > _KEPT_CHARACTERS:
            _outcomes.clear()
        _outcomes[key] = outcome
    return outcome


def _run_here(task: str, text: str) -> tuple[bool, str]:
    try:
        return True, _TASKS[task](text)
    except Exception as error:  # the converter has no error type of its own
        return False, str(error) or type(error).__name__


def _run_apart(task: str, data: bytes) -> tuple[bool, str]:
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__, task, str(MAX_CPU_SECONDS)],
            input=data,
            capture_output=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,
        )
    except OSError as error:
        raise EngineError(f"no process could be started to check a grammar: {error}") from None
    match -child.returncode:
        case 0 if child.stdout:
            return child.stdout.startswith(b"+"), child.stdout[1:].decode(errors="replace")
        case signal.SIGSEGV | signal.SIGBUS:
            return False, "its rules, references or optional properties form too long a chain"
        case signal.SIGXCPU:
            return False, f"compiling it takes more than {MAX_CPU_SECONDS} s"
        case signal.SIGABRT:
            return False, f"compiling it takes more than {MAX_MEMORY_BYTES >> 30} GiB"
    raise EngineError(f"the process that checks a grammar ended with status {child.returncode}")


def _main(task: str, seconds: str) -> None:
    for kind, most in (
        (resource.RLIMIT_CPU, int(seconds)),
        (resource.RLIMIT_AS, MAX_MEMORY_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        with suppress(ValueError, OSError):  # the limit is lower already
            resource.setrlimit(kind, (most, resource.getrlimit(kind)[1]))
    usual = resource.getrlimit(resource.RLIMIT_STACK)[0]
    threading.stack_size((usual if usual > 0 else _UNLIMITED_STACK_BYTES) // 4 * 3)

    def work() -> None:
        finished, result = _run_here(task, sys.stdin.buffer.read().decode(errors="surrogatepass"))
        sys.stdout.buffer.write(f"{'+' if finished else '-'}{result}".encode(errors="replace"))

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


if __name__ == "__main__":
    _main(*sys.argv[1:])
