"""Runs the checks, so that one that breaks does not hide the others."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch

from redline.kernels.gpu import GpuKernels
from redline.kernels.selftest.checks import Check
from redline.kernels.selftest.inputs import Inputs
from redline.kernels.selftest.results import Result, Sizes
from redline.spec.errors import EngineError


def compile_checks(kernels: GpuKernels, sizes: Sizes, checks: Sequence[Check]) -> None:
    """Compiles in parallel what `run_checks` would compile one kernel at a time.

    Outputs are garbage in a dry run, so errors are ignored here. A real fault comes up again when
    its check runs.
    """
    with suppress(EngineError), kernels.runtime.dry_run():
        for check in checks:
            with suppress(Exception):
                list(check(kernels, Inputs(kernels.device), sizes))


def run_checks(kernels: GpuKernels, sizes: Sizes, checks: Sequence[Check]) -> Iterator[Result]:
    """A check that raises gives one more result, which fails and has the cause in its name."""
    for check in checks:
        try:
            yield from check(kernels, Inputs(kernels.device), sizes)
        except torch.OutOfMemoryError:
            raise  # this says nothing about the kernel
        except Exception as error:
            cause = " ".join(str(error).strip().splitlines()[:2])
            name = f"{check.__name__.removeprefix('check_')} ({type(error).__name__}: {cause})"
            yield Result(name, math.nan, 0.0, False)
