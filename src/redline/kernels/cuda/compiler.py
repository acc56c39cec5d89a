"""Compiles CUDA C++ to machine code with NVRTC, and caches it on disk. It needs no GPU."""

import functools
import hashlib
import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from redline.kernels.cuda.wgmma import wgmma_header
from redline.kernels.disk_cache import cache_folder, read_cached, write_cached
from redline.spec.errors import EngineError

SOURCES = Path(__file__).parent.parent


class Kernel(NamedTuple):
    """One variant of a source file. The file's entry point must have the file's name."""

    source: str  # the path, relative to kernels/
    defines: tuple[tuple[str, int], ...]
    threads: int

    @property
    def name(self) -> str:
        return Path(self.source).stem


def kernel(source: str, threads: int, **defines: int) -> Kernel:
    return Kernel(source, tuple((name, int(value)) for name, value in defines.items()), threads)


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a cuda.bindings call, which returns its status first."""
    status, *values = result
    if int(status):
        raise EngineError(f"a CUDA call failed: {status!r}")
    return values[0] if len(values) == 1 else values


def compile_all(kernels: Iterable[Kernel], capability: tuple[int, int]) -> list[bytes]:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda kernel: compile_cached(kernel, capability), kernels))


def compile_cached(kernel: Kernel, capability: tuple[int, int]) -> bytes:
    inputs = kernel, capability, _OPTIONS, checked(nvrtc.nvrtcVersion()), _digest(kernel.source)
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
    path = cache_folder() / "kernels" / f"{kernel.name}-{digest}.cubin"
    if not (cubin := read_cached(path)):
        cubin, _ = compile_kernel(kernel, capability)
        write_cached(path, cubin)
    return cubin


_OWN_TARGETS = 9, 12  # only their card-specific targets have wgmma or setmaxnreg
_OPTIONS = ("-std=c++17", "--fmad=false", "--ptxas-options=-v", "-default-device")


def compile_kernel(kernel: Kernel, capability: tuple[int, int]) -> tuple[bytes, str]:
    """The machine code, and the compiler's report on registers and memory."""
    major, minor = capability
    options = [f"-arch=sm_{major}{minor}" + "a" * (major in _OWN_TARGETS), *_OPTIONS]
    options += [f"-D{name}={value}" for name, value in kernel.defines]
    names, texts = map(list, zip(*_headers(), strict=True))
    program = checked(
        nvrtc.nvrtcCreateProgram(
            _text(kernel.source), kernel.source.encode(), len(names), texts, names
        )
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        report = log.decode().rstrip("\0")
        if int(status):
            raise EngineError(f"could not compile {kernel}:\n{report}")
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin), report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def _text(source: str) -> bytes:
    return (SOURCES / source).read_bytes()


@functools.cache
def _digest(source: str) -> str:
    """A hash of a source file and all the headers that it includes."""
    headers, texts = dict(_headers()), [_text(source)]
    for text in texts:
        texts += [headers.pop(n) for n in re.findall(rb'#include "(.+)"', text) if n in headers]
    return hashlib.sha256(b"".join(texts)).hexdigest()


@functools.cache
def _headers() -> tuple[tuple[bytes, bytes], ...]:
    files = [(path.name.encode(), path.read_bytes()) for path in sorted(SOURCES.rglob("*.cuh"))]
    return (*files, (b"wgmma.cuh", wgmma_header().encode()))
