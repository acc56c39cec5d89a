"""Measures this card's memory bandwidth and its peak bf16 and FP8 FLOPs, which set the floor."""

import time

import torch
import triton
import triton.language as tl

from redline.kernels.cuda.timing import GraphTimer
from redline.spec.cost.cards import Ceilings

# The reads are repeated with pauses, since an H200 is an eighth slower just after a large free.
_READ_TRIES, _PAUSE_SECONDS = 6, 0.2


@triton.jit
def _read(source, sums, BLOCK: tl.constexpr):
    block = tl.program_id(0).to(tl.int64)
    tl.store(sums + block, tl.sum(tl.load(source + block * BLOCK + tl.arange(0, BLOCK))))


def measure_ceilings() -> Ceilings:
    """Takes the best of several tries, since a ceiling that is too low would flatter results."""
    timer = GraphTimer()

    def best_seconds(run) -> float:
        run()
        return min(timer.microseconds(run, 3) for _ in range(2)) / 1e6

    data = torch.randint(1 << 20, (1 << 30,), dtype=torch.int32, device="cuda")
    sums = data.new_empty(len(data) // 8192)
    reads = []
    for _ in range(_READ_TRIES):
        time.sleep(_PAUSE_SECONDS)
        reads.append(best_seconds(lambda: _read[(len(sums),)](data, sums, 8192, num_warps=8)))

    size, one = 8192, torch.ones((), device="cuda")
    a, b = torch.randn(2, size, size, dtype=torch.bfloat16, device="cuda")
    a8, b8 = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
    bf16 = best_seconds(lambda: a @ b.T)
    fp8 = best_seconds(lambda: torch._scaled_mm(a8, b8.T, one, one, out_dtype=a.dtype))
    return Ceilings(data.nbytes / min(reads), 2 * size**3 / bf16, 2 * size**3 / fp8)
