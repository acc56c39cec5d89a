"""An L2 prefetch stays inside the next GEMM's weights."""

import itertools
import weakref

import pytest
import torch

from redline.kernels.ops.gemm.l2_prefetch import Prefetch, PrefetchOrder
from redline.kernels.ops.gemm.packing import PIECE_BYTES, Tiled
from redline.kernels.ops.gemm.tiles import TIMINGS, PrefetchPart


def hollow(rows, k, form="bf16"):
    size = 1, rows // 16, k // 32, PIECE_BYTES[form]
    return Tiled(form, torch.empty(size, dtype=torch.uint8, device="meta"), None, rows, False, None)


@pytest.mark.parametrize("part", PrefetchPart)
def test_no_request_leaves_the_matrix_or_exceeds_its_allowance(part):
    shapes = (32, 256), (3072, 8192), (20480, 3072), (248_320, 3072)
    for shape, form, slices, send in itertools.product(
        shapes, PIECE_BYTES, (1, 4), TIMINGS["send"]
    ):
        weights = hollow(*shape, form)
        _, strips, pitch, size, skip = Prefetch(weakref.ref(weights), slices).to_struct(send, part)
        assert strips * size <= send << 20
        assert not size or skip + (strips - 1) * pitch + size <= weights.pieces.numel()
        assert size % 16 == skip % 16 == pitch % 16 == 0


def test_the_order_is_learned_only_around_large_weights():
    small, other, large = hollow(256, 256), hollow(256, 256), hollow(4096, 4096)
    prefetch_order = PrefetchOrder()
    for weights in small, other, large, small:
        prefetch_order.record_next(weights)
        prefetch_order.record_launch(weights)
    assert [prefetch_order.record_launch(each).weights() for each in (small, other, large)] == [
        None,
        large,
        small,
    ]
