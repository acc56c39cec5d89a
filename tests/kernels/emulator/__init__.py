"""Runs the CUDA kernels on a CPU, slowly, so that their logic is tested where there is no GPU."""

import contextlib
import ctypes
import dataclasses
import fcntl
import functools
import hashlib
import subprocess
import tempfile
from pathlib import Path

import torch

from redline.kernels.cuda.compiler import SOURCES
from redline.kernels.cuda.runtime import Card, Runtime

HERE = Path(__file__).parent
# These have few SMs, so that blocks have to take several items even in small tests.
HOPPER = Card("emulated Hopper", (9, 0), 3, 227 * 1024, has_wgmma=True)
WORKSTATION = Card("emulated SM120", (12, 0), 3, 99 * 1024, has_wgmma=False)
FLAGS = """-std=c++17 -Og -fPIC -w -ffp-contract=off -fno-strict-aliasing -fno-gnu-unique
    -fvisibility=hidden -U_FORTIFY_SOURCE"""
# A kernel takes longer to build than to run, so it is barely optimized. These run longest, and are
# the same for all kernels, so they are built once, with -O3.
OBJECTS = "scheduler.o", "mma.o"


def digest(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


@dataclasses.dataclass
class Address:
    value: int

    def data_ptr(self):
        return self.value


class Emulator(Runtime):
    def __init__(self, card, cache):
        super().__init__(torch.device("cpu"), card, has_all_sms=True)
        files = [*SOURCES.rglob("*.cu*"), *HERE.glob("*.cuh"), *HERE.glob("*.cpp")]
        files.append(HERE / "threads.h")
        texts = {"wgmma.cuh": b""} | {path.name: path.read_bytes() for path in files}
        self._folder = folder = Path(cache) / digest((FLAGS, sorted(texts.items())))
        folder.mkdir(exist_ok=True)
        with locked(header := folder / "all.h.gch"):
            if not header.exists():
                for name, text in texts.items():
                    (folder / name).write_bytes(text)
                for path in map(folder.joinpath, OBJECTS):
                    compile_text(f'#include "{path.stem}.cpp"', path, "-xc++", "-O3", "-c")
                compile_text('#include "ptx.cuh"', header, "-xc++-header")

    def _load(self, kernels):
        """A kernel is only built if it is really launched."""
        self._functions.update(zip(kernels, kernels, strict=True))

    def _encode(self, tensor_map):
        address, *sizes = dataclasses.astuple(tensor_map)
        return self._convert((Address(address), *sizes))

    def _start(self, kernel, blocks, threads, shared, values):
        assert shared <= self.card.shared_bytes
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        fault = build(self._folder, kernel)(blocks, threads, shared, addresses, len(values))
        assert fault is None, f"{kernel}: {fault}"


@functools.cache
def build(folder, kernel):
    library = folder / f"{digest(kernel)}.so"
    defines = "".join(f"#define {name} {value}\n" for name, value in kernel.defines)
    program = f"""#include "all.h"
        {defines}#include "{kernel.name}.cu"
        extern "C" __attribute__((visibility("default")))
        const char* run(int blocks, int threads, int shared, void** values, int n) {{
          return emulator::launch<{kernel.name}>({kernel.name}, blocks, threads, shared, values, n);
        }}"""
    with locked(library):
        if not library.exists():
            compile_text(program, library, "-shared", *map(folder.joinpath, OBJECTS), "-xc++")
    function = ctypes.CDLL(library).run
    function.restype = ctypes.c_char_p
    return function


@contextlib.contextmanager
def locked(target):
    """Ranks and test processes may want the same file at the same time."""
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def compile_text(text, target, *options):
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        source, draft = Path(scratch, "source"), Path(scratch, target.name)
        source.write_text(text)
        command = ["g++", *FLAGS.split(), "-I", target.parent, *options, source, "-o", draft]
        subprocess.run(command, check=True)
        draft.replace(target)
