import pytest

from redline.kernels.ops.mla import gpu as mla
from redline.kernels.selftest.inputs import Inputs
from redline.kernels.selftest.results import SHORT, SparseCase
from redline.kernels.selftest.sparse import check_sparse_attention
from tests.kernels.gpu_kernels import open_kernels


@pytest.mark.slow
@pytest.mark.parametrize("name", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "case",
    [
        SparseCase(1, 3, "bf16", 262, 11, tokens=134),  # the last six tokens gather their picks
        SparseCase(4, 20, "fp8_e4m3", 532, 40, tokens=20, window=7),
    ],
    ids=["mla", "compressed"],
)
def test_no_bit_depends_on_which_blocks_take_a_prompts_splits(
    name, case, monkeypatch, pytestconfig
):
    """On the emulator one block takes all the splits of the whole prompt, but not of its pieces."""
    monkeypatch.setattr(mla, "_SPLIT_ENTRIES", 64)
    kernels = open_kernels(name, pytestconfig)
    results = check_sparse_attention(
        kernels, Inputs(kernels.device), SHORT._replace(sparse=(case,))
    )
    assert [result for result in results if not result.passed] == []
