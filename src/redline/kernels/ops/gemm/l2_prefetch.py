"""Decides which weights a GEMM prefetches into L2 as it ends. This affects only speed."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

from redline.kernels.cuda.runtime import Struct
from redline.kernels.ops.gemm.packing import Tiled
from redline.kernels.ops.gemm.tiles import LARGE_BYTES, PrefetchPart


class Prefetch(NamedTuple):
    """The weights of the next GEMM, and its number of split-K slices."""

    weights: Callable[[], Tiled | None] = lambda: None  # a weak reference
    slices: int = 1

    def to_struct(self, mebibytes: int, part: PrefetchPart) -> Struct:
        """`struct Prefetch` in l2_prefetch.cuh, for at most `mebibytes` of the weights."""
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
    """Learns which GEMM follows which, from the launches of start-up's dry run.

    A launcher calls `record_next` and then `record_launch`. Only weak references are kept, so a
    model's weights can still be freed.
    """

    def __init__(self) -> None:
        self.enabled = True
        self._after: weakref.WeakKeyDictionary[Tiled, Prefetch] = weakref.WeakKeyDictionary()
        self._last: Callable[[], Tiled | None] = lambda: None

    def record_next(self, weights: Tiled, slices: int = 1) -> None:
        """Records that `weights` are read next after those of the last `record_launch`."""
        if not self.enabled or (last := self._last()) is None or last is weights:
            return
        # Prefetching pays only before or after a large matrix.
        if max(each.nbytes // each.experts for each in (last, weights)) > LARGE_BYTES:
            self._after.setdefault(last, Prefetch(weakref.ref(weights), slices))

    def upcoming(self) -> Prefetch:
        """The weights that are known to follow those of the last `record_launch`."""
        last = self._last()
        return Prefetch() if last is None else self._after.get(last, Prefetch())

    def record_launch(self, weights: Tiled) -> Prefetch:
        """Records a launch on `weights`, and returns what is known to follow them."""
        self._last = weakref.ref(weights)
        return self._after.get(weights, Prefetch())
