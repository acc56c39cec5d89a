"""The sparse models' kernels at full width, under compute-sanitizer's check of every access."""

import os
import shutil
import subprocess
import sys

import pytest

from redline.kernels.cuda.compiler import SOURCES
from redline.kernels.selftest import attention, qwen4, sparse
from redline.kernels.selftest.inputs import Inputs
from redline.kernels.selftest.results import FULL
from tests.kernels.gpu_kernels import open_kernels

PARTS = ["1", "4", "128", "0", "rest"]  # attention at each ratio, and the other kernels


def failed_checks(part):
    cases = tuple(case for case in FULL.sparse if str(case.ratio) == part)
    sizes = FULL._replace(sparse=cases, batches=(1, 13, 64, 300), hidden=4096)
    others = [sparse.check_hyper_connections, sparse.check_moe_variants, attention.check_kda]
    others += qwen4.check_gated_residual, qwen4.check_block_index
    others += qwen4.check_picked_attention, qwen4.check_ngrams
    kernels, checks = (
        open_kernels("cuda", None),
        [sparse.check_sparse_attention] if cases else others,
    )
    results = [each for check in checks for each in check(kernels, Inputs(kernels.device), sizes)]
    print(len(results), "checks")
    return [result for result in results if not result.passed]


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("part", PARTS)
def test_no_kernel_reaches_outside_its_tensors(part, pytestconfig):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    ours = [f"--kernel-name=kne={path.stem}" for path in SOURCES.rglob("*.cu")]
    # cuda-bindings asks the driver for newer calls than it may have, which counts as an API error.
    tool = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no", *ours]
    done = subprocess.run(
        [*tool, sys.executable, "-m", "tests.kernels.test_sanitizer", part],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # each tensor is an allocation
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[:3000] + done.stderr[-3000:]
    assert "ERROR SUMMARY: 0 errors" in done.stdout and " checks\n" in done.stdout


if __name__ == "__main__":
    assert not (failed := failed_checks(sys.argv[1])), failed
