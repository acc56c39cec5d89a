"""Which weights a product starts for L2 as it ends (l2_prefetch.cuh). This affects only speed."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

from redline.kernels.cuda.runtime import Struct
from redline.kernels.ops.gemm.packing import Tiled
from redline.kernels.ops.gemm.tiles import PrefetchPart

_LARGE_BYTES = 12_000_000  # it pays only around a matrix too large to wait in shared memory


class Prefetch(NamedTuple):
    weights: Callable[[], Tiled | None] = lambda: None  # a weak reference
    slices: int = 1

    def to_struct(self, mebibytes: int, part: PrefetchPart) -> Struct:
        """As `struct Later`."""
        if (weights := self.weights()) is None:
            return None, 0, 0, 0, 0
        strips, total = weights.experts * weights.tiles * self.slices, mebibytes << 20
        pitch = weights.pieces.stride(1) // self.slices
        if part == PrefetchPart.LAST_STRIPS:
            count = min(strips, total // pitch)
            return weights.pieces, count, pitch, count and pitch, (strips - count) * pitch
        size = min(pitch, total // strips // 128 * 128)
        return weights.pieces, strips, pitch, size, pitch - size if part == PrefetchPart.ENDS else 0


class PrefetchOrder:
    """Learns the order of launches, which start-up rehearses."""

    def __init__(self) -> None:
        self.enabled = True
        self._after: weakref.WeakKeyDictionary[Tiled, Prefetch] = weakref.WeakKeyDictionary()
        self._last: Callable[[], Tiled | None] = lambda: None

    def record_next(self, weights: Tiled, slices: int = 1) -> None:
        """These come after those that last led."""
        if not self.enabled or (last := self._last()) is None or last is weights:
            return
        if max(each.nbytes // each.experts for each in (last, weights)) > _LARGE_BYTES:
            self._after.setdefault(last, Prefetch(weakref.ref(weights), slices))

    def upcoming(self) -> Prefetch:
        """What will follow the weights that last led."""
        last = self._last()
        return Prefetch() if last is None else self._after.get(last, Prefetch())

    def record_launch(self, weights: Tiled) -> Prefetch:
        """What followed these before."""
        self._last = weakref.ref(weights)
        return self._after.get(weights, Prefetch())
