"""Which weights a product starts for L2 as it ends (l2_prefetch.cuh). This affects only speed."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

from redline.kernels.cuda.runtime import Struct
from redline.kernels.ops.gemm.packing import Tiled
from redline.kernels.ops.gemm.tiles import Part

_LARGE_BYTES = 12_000_000  # it pays only around a matrix too large to wait in shared memory


class Later(NamedTuple):
    weights: Callable[[], Tiled | None] = lambda: None  # a weak reference
    slices: int = 1

    def some(self, mebibytes: int, part: Part) -> Struct:
        """As `struct Later`."""
        if (weights := self.weights()) is None:
            return None, 0, 0, 0, 0
        strips, total = weights.experts * weights.tiles * self.slices, mebibytes << 20
        pitch = weights.pieces.stride(1) // self.slices
        if part == Part.LAST_STRIPS:
            count = min(strips, total // pitch)
            return weights.pieces, count, pitch, count and pitch, (strips - count) * pitch
        size = min(pitch, total // strips // 128 * 128)
        return weights.pieces, strips, pitch, size, pitch - size if part == Part.ENDS else 0


class PrefetchOrder:
    """Learns the order of launches, which start-up rehearses."""

    def __init__(self) -> None:
        self.learns = True
        self._after: weakref.WeakKeyDictionary[Tiled, Later] = weakref.WeakKeyDictionary()
        self._last: Callable[[], Tiled | None] = lambda: None

    def follow(self, weights: Tiled, slices: int = 1) -> None:
        """These come after those that last led."""
        if not self.learns or (last := self._last()) is None or last is weights:
            return
        if max(each.nbytes // each.experts for each in (last, weights)) > _LARGE_BYTES:
            self._after.setdefault(last, Later(weakref.ref(weights), slices))

    def coming(self) -> Later:
        """What will follow the weights that last led."""
        last = self._last()
        return Later() if last is None else self._after.get(last, Later())

    def lead(self, weights: Tiled) -> Later:
        """What followed these before."""
        self._last = weakref.ref(weights)
        return self._after.get(weights, Later())
