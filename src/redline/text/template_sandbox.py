"""Runs a Jinja chat template in the dialect of transformers, within limits of time and size.

A request chooses what a template loops over, and some published templates take quadratic time.
So each template is rewritten as it is compiled: every loop and macro checks the clock, and every
assignment, repetition and join checks the size of its result.

An agent's every turn renders its whole history. So the sandbox has short paths for what templates
do thousands of times, which give the same results as Jinja's general ones.
"""

import json
import time
from collections.abc import Callable, Iterable, Mapping, Sized
from contextvars import ContextVar
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, safe_range
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from redline.spec.cancellation import check_cancelled
from redline.spec.errors import RequestError

MAX_CHARACTERS = 2**25  # in a prompt, and in any string or list that a template builds
BASE_SECONDS = 1.0  # of processor time, for any conversation
MESSAGES_PER_SECOND = 2048  # a long conversation gets one more second for this many messages
_GIL_SECONDS = 0.0005  # a rendering thread lets the event loop run this often

_DICT_ATTRIBUTES = frozenset(dir(dict))  # `message.items` is the method, whatever the keys are
# Attributes that the sandbox always allows, and returns as they are.
_PLAIN_ATTRIBUTES = {
    str: {name for name in dir(str) if not name.startswith(("_", "format"))},
    dict: {"get", "items", "keys", "values"},
    LoopContext: {"index", "index0", "first", "last", "length", "previtem", "nextitem"},
}


class JinjaTemplate:
    """A compiled template. Safe to render from several threads."""

    def __init__(self, source: str) -> None:
        """Raises jinja2.TemplateSyntaxError."""
        sandbox = _Sandbox()
        try:
            tree = sandbox.parse(source)
            constants = {node.value for node in tree.find_all(nodes.Const)}
            # The literals and attribute names, among which are the roles and keys that it knows.
            self.words = frozenset(constants | {n.attr for n in tree.find_all(nodes.Getattr)})
            self.variables = frozenset(meta.find_undeclared_variables(tree))  # changes the tree
            limited = _LimitChecks().visit(sandbox.parse(source)).set_environment(sandbox)
            self._template = sandbox.from_string(limited)
        except (RecursionError, SyntaxError, MemoryError):  # the limits of Python's own compiler
            raise jinja2.TemplateSyntaxError("it is nested too deeply", 1) from None
        except ValueError as error:  # such as a number of thousands of digits
            raise jinja2.TemplateSyntaxError(str(error), 1) from None

    def __call__(self, context: Mapping[str, Any]) -> str:
        _clock.set(_Clock(BASE_SECONDS + len(context["messages"]) / MESSAGES_PER_SECOND))
        return self._template.render(context)


class _Clock:
    """Counts the processor time of this thread only, so that a busy machine refuses nothing."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline = time.thread_time() + seconds
        self.next_check = time.monotonic() + _GIL_SECONDS

    def check(self) -> None:
        if time.thread_time() > self._deadline:
            raise RequestError(
                "messages",
                f"the chat template did not finish within {self._seconds:.1f} s; send fewer "
                "messages, tools or chat_template_kwargs",
            )
        check_cancelled()
        time.sleep(0)  # releases the GIL
        self.next_check = time.monotonic() + _GIL_SECONDS


_clock: ContextVar[_Clock] = ContextVar("clock")


def _check_size(size: int) -> None:
    if size > MAX_CHARACTERS:
        raise RequestError(
            "messages",
            f"the chat template writes more than {MAX_CHARACTERS} characters; send fewer messages, "
            "tools or chat_template_kwargs",
        )


@jinja2.pass_context  # keeps the compiler from evaluating it as a constant
def _timed(context: Context, value: Any) -> Any:
    if time.monotonic() >= (clock := _clock.get()).next_check:
        clock.check()
    return value


@jinja2.pass_context
def _sized(context: Context, value: Any) -> Any:
    if isinstance(value, (str, list)) and len(value) > MAX_CHARACTERS:
        _check_size(len(value))
    return value


def _join(pieces: Iterable[str]) -> str:
    if isinstance(pieces, list):  # a macro's, which are all there already
        _check_size(sum(map(len, pieces)))
        return "".join(pieces)
    kept, size = [], 0
    for piece in pieces:
        if (size := size + len(piece)) > MAX_CHARACTERS:
            _check_size(size)
        kept.append(piece)
    return "".join(kept)


_LOOKUPS = nodes.Const, nodes.Name, nodes.Getattr, nodes.Getitem


class _LimitChecks(NodeTransformer):
    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        node = self.generic_visit(node)
        if isinstance(node, nodes.For | nodes.Macro):
            check = self._filter(nodes.Const(None), "_timed")
            node.body.insert(0, nodes.ExprStmt(check, lineno=node.lineno))
        # Only a variable can keep growing, and only by a value that is newly built.
        elif isinstance(node, nodes.Assign) and not isinstance(node.node, _LOOKUPS):
            node.node = self._filter(node.node, "_sized")
        return node

    @staticmethod
    def _filter(value: nodes.Node, name: str) -> nodes.Filter:
        return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno or 1)


class _GenerationBlocks(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Namespace(Namespace):
    """Keeps its values as ordinary attributes. Jinja's class runs Python code at each access."""

    __getattribute__ = object.__getattribute__

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.__dict__.update(*args, **kwargs)

    def __setitem__(self, name: str, value: Any) -> None:
        self.__dict__[name] = value

    def __repr__(self) -> str:
        return f"<Namespace {self.__dict__!r}>"


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset("*")
    concat = staticmethod(_join)  # joins the output, and each macro's

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlocks]
        )
        self.filters |= {"tojson": _to_json, "_timed": _timed, "_sized": _sized}
        self.filters["sort"] = _unless_single(self.filters["sort"], list)
        self.filters["unique"] = _unless_single(self.filters["unique"], iter)
        self.globals["namespace"] = _Namespace
        self.globals["raise_exception"] = _raise_exception
        self.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind is _Namespace:
            if attribute[0] != "_" and attribute in (values := obj.__dict__):
                return values[attribute]
        elif attribute in _PLAIN_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        elif kind is str and not hasattr(obj, attribute):
            return self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(callee) not in (Macro, BuiltinMethodType) and not (
            callee is _Namespace or callee is safe_range
        ):
            return super().call(context, callee, *args, **kwargs)
        # The compiler adds these for functions that take the context.
        kwargs.pop("_loop_vars", None)
        kwargs.pop("_block_vars", None)
        if type(callee) is Macro:
            return callee(context.eval_ctx, *args, **kwargs)
        return callee(*args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for repeated, times in (left, right), (right, left):
            if isinstance(repeated, Sized) and isinstance(times, int):
                _check_size(len(repeated) * times)
        return left * right


def _unless_single(general: Callable[..., Any], result: Callable[[Any], Any]) -> Callable[..., Any]:
    """GLM-5.3 sorts each turn's calls and results several times, and there is usually one."""

    @jinja2.pass_environment
    def shortened(environment: jinja2.Environment, value: Any, *args: Any, **kwargs: Any) -> Any:
        if type(value) is list and len(value) == 1:
            return result(value)
        return general(environment, value, *args, **kwargs)

    return shortened


@jinja2.pass_context
def _to_json(
    context: Context,
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if indent is None:
        return encoder.encode(value)
    # Indentation makes deeply nested JSON hundreds of times larger.
    return _join(_timed(context, piece) for piece in encoder.iterencode(value))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
