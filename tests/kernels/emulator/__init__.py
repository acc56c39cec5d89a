"""Runs the CUDA kernels on a CPU, slowly, so that their logic is tested where there is no GPU."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from redline.kernels.cuda.compiler import SOURCES
from redline.kernels.cuda.runtime import Card, Runtime

HERE = Path(__file__).parent
# Few processors, so that blocks have to walk over several items even in small tests.
HOPPER = Card("emulated Hopper", (9, 0), 3, 227 * 1024, has_wgmma=True)
WORKSTATION = Card("emulated SM120", (12, 0), 3, 99 * 1024, has_wgmma=False)
FLAGS = "-std=c++17 -O1 -shared -fPIC -w -ffp-contract=off -fno-strict-aliasing -U_FORTIFY_SOURCE"


class Emulator(Runtime):
    def __init__(self, card, cache):
        super().__init__(torch.device("cpu"), card)
        files = [
            *SOURCES.rglob("*.cu"),
            *SOURCES.rglob("*.cuh"),
            HERE / "threads.h",
            HERE / "ptx.cuh",
        ]
        texts = {"wgmma.cuh": b""} | {path.name: path.read_bytes() for path in files}
        self._folder = (
            Path(cache) / hashlib.sha256(repr(sorted(texts.items())).encode()).hexdigest()[:16]
        )
        self._folder.mkdir(exist_ok=True)
        for name, text in texts.items():
            (self._folder / name).write_bytes(text)

    def _load(self, kernels):
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            self._functions.update(zip(kernels, pool.map(self._build, kernels), strict=True))

    def _build(self, kernel):
        library = self._folder / f"{hashlib.sha256(repr(kernel).encode()).hexdigest()[:16]}.so"
        if not library.exists():
            # A define that shadows a constant of the emulator's own headers must come after them.
            program = "".join(f"#define {name} {value}\n" for name, value in kernel.defines)
            program = (
                f'#include "ptx.cuh"\n{program}#include "{kernel.name}.cu"\n'
                'extern "C" const char* run(int blocks, int threads, int shared, void** values, int n)'
                f"{{ return launch({kernel.name}, blocks, threads, shared, values, n); }}"
            )
            draft = tempfile.mkstemp(dir=self._folder)
            os.close(draft[0])
            command = [
                "g++",
                *FLAGS.split(),
                "-fno-gnu-unique",
                "-I",
                self._folder,
                "-x",
                "c++",
                "-",
            ]
            subprocess.run([*command, "-o", draft[1]], input=program.encode(), check=True)
            os.replace(draft[1], library)
        function = ctypes.CDLL(library).run
        function.restype = ctypes.c_char_p
        return function

    def _start(self, function, blocks, threads, shared, values):
        assert shared <= self.card.shared_bytes
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        fault = function(blocks, threads, shared, addresses, len(values))
        assert fault is None, fault
