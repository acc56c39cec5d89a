"""Tries a client's grammar where it can do no harm, before the core compiles it.

llguidance follows rules and `$ref`s by recursion, so a few thousand in a chain overflow the stack
and end the process. Other grammars take it minutes or gigabytes. So all but the smallest are first
compiled in a process of their own, with less stack than the threads that will compile them later.
"""

import json
import os
import re
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from redline.spec.errors import EngineError

LIMITS = LLParserLimits(verbose_errors=False)
# The first mask follows all the text that a grammar forces, at some 400 bytes of memory for each of
# its bytes. This much fuel follows it past the limit, and builds the lexer of any small grammar.
_MAX_FORCED_BYTES = 2**14
_SMALL_LIMITS = LLParserLimits(verbose_errors=False, initial_lexer_fuel=100_000)

# A grammar up to this size is tried in the caller's process. The deepest chain that fits takes
# 1.3 MB of stack, and the slowest grammar some tenths of a second.
SMALL_CHARACTERS = 2048
_SMALL_EBNF_CHARACTERS = 4096  # the converter is Python, and its time grows with the square of this
_UNCONVERTED = "%ebnf\n"  # starts a longer EBNF text, which its trial converts
_UNLIMITED_STACK_BYTES = 2**21  # what glibc gives a thread under `ulimit -s unlimited`


class Allowance(NamedTuple):
    cpu_seconds: int
    memory_bytes: int
    niceness: int


QUICK = Allowance(2, 192 * 2**20, 0)  # enough for nearly every real schema
FULL = Allowance(30, 512 * 2**20, 10)


class Verdict(NamedTuple):
    """The outcome of a trial. Without a `fault`, `grammar` is what the core may compile."""

    fault: str
    grammar: str = ""
    needs_more: bool = False  # the fault is only that the trial used up its allowance


def to_lark(text: str) -> str:
    """Takes GBNF or Lark, and raises ValueError. A long text is only marked for its trial."""
    if len(text) > _SMALL_EBNF_CHARACTERS:
        return _UNCONVERTED + text
    return _converted(text)


def validate(grammar: str) -> str:
    """Says why the grammar cannot be used, or nothing. It blocks for up to `FULL`'s time."""
    small = len(grammar) <= SMALL_CHARACTERS
    return (try_here(grammar) if small else Trial(FULL).verdict(grammar)).fault


def try_here(grammar: str) -> Verdict:
    """Compiles the grammar and its first mask, for a vocabulary of single bytes."""
    if json.dumps(_UNCONVERTED)[:-1] in grammar:
        document = json.loads(grammar)
        for part in document["grammars"]:
            if (text := part.get("lark_grammar", "")).startswith(_UNCONVERTED):
                try:
                    part["lark_grammar"] = _converted(text.removeprefix(_UNCONVERTED))
                except ValueError as error:
                    return Verdict(f"it is not valid GBNF: {error}")
        grammar = json.dumps(document)
    limits = _SMALL_LIMITS if len(grammar) <= SMALL_CHARACTERS else LIMITS
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=limits)
    if matcher.is_error():
        if not (fault := LLMatcher.validate_grammar(grammar, limits=LIMITS)):
            # That stops before the last stages, whose limits the core would otherwise run into.
            if limits is not LIMITS:
                matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=LIMITS)
            fault = matcher.get_error().strip().partition("\n")[0]
            fault = "" if "token" in fault else fault  # it names one of the model's vocabulary
        return Verdict(_brief(fault), grammar)
    matcher.compute_bitmask()  # it does the work of the next call, but without the GIL
    if len(matcher.compute_ff_bytes()) > _MAX_FORCED_BYTES:
        return Verdict(f"it starts with more than {_MAX_FORCED_BYTES} bytes of fixed text")
    return Verdict("", grammar)


class Trial:
    """A process that tries one grammar within an allowance. Any thread may cancel it."""

    def __init__(self, allowance: Allowance) -> None:
        self._allowance, self._cancelled = allowance, False
        try:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *map(str, allowance)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,
            )
        except OSError as error:
            raise EngineError(f"no process could be started to check a grammar: {error}") from None

    def cancel(self) -> None:
        self._cancelled = True
        self._child.kill()

    def verdict(self, grammar: str) -> Verdict:
        """Blocks, without the GIL, until the process has ended."""
        output, _ = self._child.communicate(grammar.encode(errors="surrogatepass"))
        seconds, memory, _ = self._allowance
        match -self._child.returncode:
            case 0 if output:
                verdict = Verdict(*json.loads(output))
                return verdict._replace(grammar=verdict.grammar or grammar)
            case signal.SIGSEGV | signal.SIGBUS:
                return Verdict("its rules, references or optional properties form too long a chain")
            case signal.SIGXCPU:
                return Verdict(f"compiling it takes more than {seconds} s", needs_more=True)
            case signal.SIGABRT:
                return Verdict(f"compiling it takes more than {memory >> 20} MiB", needs_more=True)
            case signal.SIGKILL if self._cancelled:
                return Verdict("its trial was cancelled")
        status = self._child.returncode
        raise EngineError(f"the process that checks a grammar ended with status {status}")


def _converted(text: str) -> str:
    try:
        return any_to_lark(text)
    except MemoryError:
        raise
    except Exception as error:  # the converter has no error type of its own
        raise ValueError(_brief(str(error)) or type(error).__name__) from None


def _brief(message: str) -> str:
    """Leaves out the lines that quote the grammar, and the middle of what remains too long."""
    lines = [line.strip() for line in message.splitlines() if not re.match(r"\s*(\d+ \||\^)", line)]
    text = " ".join(filter(None, lines))
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"


def _main(allowance: Allowance) -> None:
    os.nice(allowance.niceness)
    for kind, most in (
        (resource.RLIMIT_CPU, allowance.cpu_seconds),
        (resource.RLIMIT_DATA, allowance.memory_bytes),
        (resource.RLIMIT_CORE, 0),
    ):
        with suppress(ValueError, OSError):  # the limit is lower already
            resource.setrlimit(kind, (most, resource.getrlimit(kind)[1]))
    usual = resource.getrlimit(resource.RLIMIT_STACK)[0]
    stack = usual if usual > 0 else _UNLIMITED_STACK_BYTES
    threading.stack_size(min(stack // 4 * 3, allowance.memory_bytes // 4))

    def work() -> None:
        try:
            grammar = sys.stdin.buffer.read().decode(errors="surrogatepass")
            verdict = try_here(grammar)
            changed = "" if verdict.grammar is grammar else verdict.grammar
            json.dump(Verdict(verdict.fault, changed), sys.stdout)
        except MemoryError:
            os.abort()  # as llguidance does when an allocation fails

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


if __name__ == "__main__":
    _main(Allowance(*map(int, sys.argv[1:])))
