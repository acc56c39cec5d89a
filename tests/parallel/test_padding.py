"""What a GPU worker sends for a step's padding, and that the plan counts the same."""

import itertools

import pytest

from redline.kernels.gpu import GpuKernels
from redline.spec.buckets import bucket_of, buckets
from redline.spec.cost.collectives import step_exchanges
from redline.spec.cost.memory import GIB, collective_bytes
from redline.spec.parallel import ParallelConfig
from redline.worker.gpu.input_buffer import BatchKind
from tests.kernels import test_gpu_builds as builds
from tests.kernels.cards import RTX_PRO


@pytest.mark.parametrize("largest", [65, 1000, 8192 + 256, 2**16])
def test_above_64_tokens_no_bucket_is_more_than_an_eighth_padding(largest):
    sizes = [size for size in buckets(largest, fine=True) if size >= 64]
    assert sizes[0] == 64 and sizes[-1] == largest
    assert all(0 <= 8 * (size - (below + 1)) <= size for below, size in itertools.pairwise(sizes))
    assert bucket_of(4097, fine=True) == 4608 and bucket_of(4097) == 8192


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
def test_a_gpu_workers_collectives_and_bytes_are_the_plans(monkeypatch, ranks):
    """The worker runs without a device, and its groups count what they would send."""
    layout, workers, make = ParallelConfig(ranks), [], builds.GpuWorker
    monkeypatch.setattr(builds, "GpuWorker", lambda *given: workers.append(make(*given)))
    kernels = GpuKernels(builds.Recorder(RTX_PRO))
    builds.serve(kernels, builds.SHAPE, "bf16", "bfloat16", layout=layout)
    [worker] = workers
    stats = worker._model.ranks.attention.stats
    for requests in 1, 5, 64, 65, 100, 129, 256:
        calls, sent = stats.calls.total(), stats.sent_bytes
        worker._forwards[BatchKind.DECODE].covering(requests).run()
        worker._sampling.covering(requests).run()
        planned = step_exchanges(builds.SHAPE, layout, requests)
        assert stats.calls.total() - calls == len(planned)
        assert stats.sent_bytes - sent == sum(each.sent_bytes for each in planned)


def test_nccl_gets_memory_for_each_group_and_far_more_over_nvlink():
    def held(layout, has_nvlink=False):
        return collective_bytes(builds.SHAPE, layout, "cuda", 16, has_nvlink) / GIB

    assert held(ParallelConfig(8)) == pytest.approx(0.5, abs=0.01)
    assert held(ParallelConfig(8, dp=2, dp_attention=True)) == pytest.approx(1, abs=0.01)
    assert held(ParallelConfig(8), True) - held(ParallelConfig(8)) == pytest.approx(
        3.3e9 / GIB, 0.01
    )
