"""The GPU kernels on a real card and on the emulator, each with and without Hopper's features."""

import shutil

import pytest
import torch

from redline.kernels.cuda.runtime import Runtime
from redline.kernels.gpu import GpuKernels
from tests.kernels import emulator

EMULATED = {"emulated": emulator.HOPPER, "emulated-sm120": emulator.WORKSTATION}
REAL = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda-as-sm120")]


def open_kernels(name, config):
    if name in EMULATED:
        if not shutil.which("g++"):
            pytest.skip("the emulator needs g++")
        return GpuKernels(emulator.Emulator(EMULATED[name], config.cache.mkdir("emulator")))
    runtime = Runtime.open(torch.device("cuda:0"))
    if name == "cuda-as-sm120":  # the tiles and instructions that an RTX PRO 6000 would get
        limits = emulator.WORKSTATION
        runtime.card = runtime.card._replace(shared_bytes=limits.shared_bytes, has_wgmma=False)
    return GpuKernels(runtime)
