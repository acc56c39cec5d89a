"""How CPU kernels are declared, compiled and cached.

A kernel is a C function `(jobs, task, scratch)`. `jobs[0]` holds its arguments, as a NamedTuple
in which each tensor has become a pointer. `task` says which share of the work to do, and
`scratch` is fp32 memory that belongs to the calling thread.
"""

import functools
import hashlib
import re
import struct
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import numba
import torch
from numba import types
from numba.extending import intrinsic, register_jitable

from redline.kernels.jit import cache

# The types of a job's fields, besides int, float and NamedTuples of the same.
# A tensor field may also be None.
Floats = Annotated[Any, torch.float32]
Ints = Annotated[Any, torch.int32]
Bytes = Annotated[Any, None]  # a tensor of any type

INT, FLOAT = types.int64, types.float32
FLOATS, INTS, BYTES = (types.CPointer(t) for t in (types.float32, types.int32, types.uint8))
_FIELD_TYPES = {int: INT, float: types.float64, Floats: FLOATS, Ints: INTS, Bytes: BYTES}

# Every kernel may inline code or constants from these files.
_SHARED_SOURCES = ("jit/compiler.py", "jit/simd.py", "../spec/step.py", "../spec/sampling.py")
_BORROWED = re.compile(
    r"^from redline\.kernels\.(jit\.\w+|sampling_rows|ops\.\w+\.cpu\w*) import", re.MULTILINE
)
_compiling = threading.Lock()


def subroutine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a function that is compiled into the kernels that call it."""
    return register_jitable(error_model="numpy")(function)


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turns `emit(builder, *values)`, which writes LLVM IR, into a function that kernels call.

    The argument for a `str` parameter must be a constant, and `emit` gets it as a Python string.
    """

    def declare(emit: Callable[..., Any]) -> Callable[..., Any]:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            kinds = zip(signature.args, values, strict=True)
            value = emit(builder, *(getattr(kind, "literal_value", v) for kind, v in kinds))
            return context.get_dummy_value() if result is None else value

        @functools.wraps(emit)
        def resolve(context: Any, *given: Any) -> Any:
            kinds = (g if p is str else p for p, g in zip(parameters, given, strict=True))
            return (types.void if result is None else result)(*kinds), generate

        return intrinsic(prefer_literal=str in parameters)(resolve)

    return declare


@intrinsic
def at(context: Any, pointer: Any, offset: Any) -> Any:
    """`pointer + offset`, in elements."""
    return pointer(pointer, INT), lambda _, builder, __, values: builder.gep(values[0], values[1:])


@intrinsic
def cast(context: Any, pointer: Any, element: Any) -> Any:
    """The same address, as a pointer to the NumPy type `element`."""
    result = types.CPointer(element.instance_type)

    def generate(target: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], target.get_value_type(result))

    return result(pointer, element), generate


@intrinsic
def given(context: Any, pointer: Any) -> Any:
    """Whether a job's field held a tensor rather than None."""

    def generate(target: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.icmp_unsigned("!=", values[0], values[0].type(None))

    return types.boolean(pointer), generate


def _sources(own: Path) -> list[Path]:
    """The files whose code a kernel may inline."""
    root = Path(__file__).parents[1]
    found = [own]
    if own.parent.parent == root / "ops":
        found = sorted(own.parent.glob("cpu*.py"))
    for path in found:  # the loop also visits what it appends
        for module in _BORROWED.findall(path.read_text("utf-8")):
            if (borrowed := root / f"{module.replace('.', '/')}.py") not in found:
                found.append(borrowed)
    return [root / name for name in _SHARED_SOURCES] + found


def compile_function(function: Any, signature: Any, variant: str = "") -> Any:
    """A C function, from the disk cache where possible."""
    # The cache is keyed by the function's name, so the name carries a digest of all its inputs.
    sources = [path.read_bytes() for path in _sources(Path(function.__code__.co_filename))]
    digest = hashlib.sha256(b"".join([numba.__version__.encode(), *sources])).hexdigest()[:12]
    function.__qualname__ = f"{function.__name__}_{variant}_{digest}"
    options = {"error_model": "numpy"}
    compiled = cache.CachedFunction(function, (signature.args, signature.return_type), {}, options)
    compiled.enable_caching()
    compiled.compile()
    return compiled


def _numba_type(kind: Any) -> Any:
    if kind in _FIELD_TYPES:
        return _FIELD_TYPES[kind]
    return types.NamedTuple([_numba_type(each) for each in kind.__annotations__.values()], kind)


def _fields(job: Any) -> Iterator[tuple[str, Any]]:
    for name, kind in job.__annotations__.items():
        yield from [(name, kind)] if kind in _FIELD_TYPES else _fields(kind)


def _words(job: Any) -> list[Any]:
    return [w for value in job for w in (_words(value) if isinstance(value, tuple) else [value])]


class Kernel:
    """One CPU kernel: a Python function, and the NamedTuple type `job` of its arguments.

    `CpuKernels` compiles it, once per process, and a `ThreadTeam` runs it. A `variant` tells apart
    closures of one function in the disk cache.
    """

    def __init__(self, job: Any, function: Callable[..., None], variant: str = "") -> None:
        self._job, self._function, self._variant = job, function, variant
        self._names, kinds = zip(*_fields(job), strict=True)
        self._flatten: Any = list if len(kinds) == len(job._fields) else _words
        self._layout = struct.Struct("".join("d" if kind is float else "q" for kind in kinds))
        self._tensors = [
            (index, kind.__metadata__[0])
            for index, kind in enumerate(kinds)
            if kind not in (int, float)
        ]
        self._compiled: Any = None
        self.address = 0

    def compile(self) -> None:
        with _compiling:
            if self._compiled is None:
                jobs = types.CPointer(_numba_type(self._job))
                signature = types.void(jobs, INT, FLOATS)
                self._compiled = compile_function(self._function, signature, self._variant)
                self.address = self._compiled.address

    def encode(self, job: Any) -> bytes:
        """Packs the job as the compiled function reads it. Its tensors must outlive the call."""
        words = self._flatten(job)
        for index, dtype in self._tensors:
            tensor = words[index]
            if tensor is None:
                words[index] = 0
            elif (dtype is None or tensor.dtype is dtype) and tensor.is_cpu:
                if not tensor.is_contiguous():
                    raise ValueError(f"{self._names[index]} must be contiguous")
                words[index] = tensor.data_ptr()
            else:
                raise TypeError(
                    f"{self._names[index]} must be {dtype or 'a tensor'} on the CPU, "
                    f"not {tensor.dtype} on {tensor.device}"
                )
        return self._layout.pack(*words)


def kernel(job: Any) -> Callable[[Callable[..., None]], Kernel]:
    return functools.partial(Kernel, job)
