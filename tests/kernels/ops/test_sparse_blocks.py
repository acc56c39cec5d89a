"""How the GPU's kernels for sparse attention divide their work among blocks changes no bit."""

import pytest

from redline.kernels.gpu import GpuKernels
from redline.kernels.ops.mla import gpu as mla
from redline.kernels.selftest.inputs import Inputs
from redline.kernels.selftest.results import SHORT, SparseCase
from redline.kernels.selftest.sparse import check_sparse_attention
from tests.kernels.gpu_kernels import open_kernels

pytestmark = pytest.mark.slow


def assert_passes(kernels, case):
    sizes = SHORT._replace(sparse=(case,))
    results = check_sparse_attention(kernels, Inputs(kernels.device), sizes)
    assert [result for result in results if not result.passed] == []


@pytest.mark.parametrize("name", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "case",
    [
        SparseCase(1, 3, "bf16", 262, 11, tokens=134),  # the last six tokens gather their picks
        SparseCase(4, 20, "fp8_e4m3", 532, 40, tokens=20, window=7),
    ],
    ids=["mla", "compressed"],
)
def test_blocks_may_share_a_prompts_splits(name, case, monkeypatch, pytestconfig):
    """On the emulator one block takes all the splits of the whole prompt, but not of its pieces."""
    monkeypatch.setattr(mla, "_SPLIT_ENTRIES", 64)
    assert_passes(open_kernels(name, pytestconfig), case)


def test_blocks_may_share_the_channels_of_a_long_entry(pytestconfig):
    """The entry ends among a request's drafts, on a card with SMs to spare."""
    runtime = open_kernels("emulated-sm120", pytestconfig).runtime
    runtime.card = runtime.card._replace(sm_count=40)
    assert_passes(GpuKernels(runtime), SparseCase(128, 9, "bf16", 130, 0, tokens=130, window=3))
