import pytest

from redline.kernels.selftest.checks import CHECKS, FULL, Sizes
from redline.kernels.selftest.inputs import Inputs
from tests.kernels.gpu_kernels import EMULATED, REAL, open_kernels

TINY = Sizes((1, 9, 70), 192, 64, 5, 2, ((6, 2, 64), (2, 1, 128)), 330, 4101)


@pytest.fixture(scope="module", params=[*EMULATED, *REAL])
def gpu(request):
    return open_kernels(request.param, request.config)


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_kernels_match_their_references_with_the_same_bits_in_any_batch(gpu, check):
    sizes = FULL if gpu.device.type == "cuda" else TINY
    results = list(check(gpu, Inputs(gpu.device), sizes))
    assert results
    assert [result for result in results if not result.passed] == []
