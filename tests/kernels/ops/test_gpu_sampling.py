import pytest

from tests.kernels.ops.test_sampling import check_masked_draws
from tests.kernels.test_gpu import gpu  # noqa: F401


@pytest.mark.slow
def test_a_masked_draw_is_the_same_whether_or_not_the_summaries_decide_it(gpu):  # noqa: F811
    check_masked_draws(gpu, *(600, 49156) if gpu.device.type == "cuda" else (48, 4100))
