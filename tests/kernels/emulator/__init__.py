"""Runs the CUDA kernels on a CPU, slowly, so that their logic is tested where there is no GPU."""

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
FLAGS = """-std=c++17 -O1 -shared -fPIC -w -ffp-contract=off -fno-strict-aliasing -fno-gnu-unique
    -U_FORTIFY_SOURCE"""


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
        files = [*SOURCES.rglob("*.cu*"), HERE / "threads.h", *HERE.glob("*.cuh")]
        texts = {"wgmma.cuh": b""} | {path.name: path.read_bytes() for path in files}
        self._folder = Path(cache) / digest(sorted(texts.items()))
        if not (self._folder / "all.h.gch").exists():
            self._folder.mkdir(exist_ok=True)
            for name, text in texts.items():
                (self._folder / name).write_bytes(text)
            header = (HERE / "threads.h").read_text().splitlines()
            standard = "\n".join(line for line in header if line.startswith("#include <"))
            compile_text(standard, "c++-header", self._folder / "all.h.gch")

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
    program = (
        f'#include "all.h"\n#include "ptx.cuh"\n{defines}#include "{kernel.name}.cu"\n'
        'extern "C" const char* run(int blocks, int threads, int shared, void** values, int n)'
        f"{{ return launch({kernel.name}, blocks, threads, shared, values, n); }}"
    )
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # ranks want the same kernel at the same time
        if not library.exists():
            compile_text(program, "c++", library)
    function = ctypes.CDLL(library).run
    function.restype = ctypes.c_char_p
    return function


def compile_text(text, language, target):
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        source, draft = Path(scratch, "source"), Path(scratch, target.name)
        source.write_text(text)
        command = ["g++", *FLAGS.split(), "-I", target.parent, "-x", language, source, "-o", draft]
        subprocess.run(command, check=True)
        draft.replace(target)
