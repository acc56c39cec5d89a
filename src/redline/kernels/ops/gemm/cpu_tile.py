"""The innermost loops of the CPU's GEMM, written as LLVM IR.

Each output is one chain of fp32 FMAs along K, on the weight that `Matrix.dequantize` gives. So the
bits do not depend on the tile's height, on the format, or on whether a panel was first expanded to
fp32. Loads are volatile because LLVM would otherwise hoist them, and push the sums out of
registers.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from redline.kernels.jit.compiler import BYTES, FLOAT, FLOATS, INT, primitive
from redline.kernels.jit.simd import (
    E4M3_UNIT,
    F32,
    I8,
    I16,
    I32,
    I64,
    LANES,
    emit_e4m3,
    emit_exp,
    emit_fma,
    emit_from_halves,
    emit_halves,
    emit_load,
    emit_prefetch,
    emit_shuffle,
    emit_splat,
    emit_store,
    like,
    volatile,
)
from redline.kernels.ops.gemm.cpu_pack import DECODE_AHEAD, GROUP, PANEL, WEIGHT_BITS, WORD_BITS
from redline.spec.weight_formats import DTYPE_BYTES, FORMATS

# Tokens per tile. Six tokens on one panel fill 12 of AVX2's 16 registers with sums; the quantized
# formats need more registers for decoding.
TILE_TOKENS = {form: 6 if bits >= 16 else 4 for form, bits in WEIGHT_BITS.items()}
# With this few tokens, one panel has too few sums to hide the FMA latency, so both panels of a pair
# run at once.
_PAIRED_TOKENS = 2
_E2M1_UNIT = 2.0**14  # `emit_halves` makes a 4-bit code this many times too small
# Exponent bits and mantissa bits.
_MINIFLOATS = {"fp8": (4, 3), "fp8_channel": (4, 3), "nvfp4": (2, 1), "mxfp4": (2, 1)}
_SCALE_BLOCKS: dict[str, tuple[int, int]] = {  # columns and bytes of a scale
    name: (spec.block_columns, 4 if spec.is_integer else DTYPE_BYTES[spec.scale_dtypes[0]])
    for name, spec in FORMATS.items()
    if spec.is_quantized
}
_SUMS = ir.VectorType(F32, PANEL)
_CACHE_LINE = 64
_SCALE_PREFETCH_BYTES = 512  # the prefetch distance for scales


def _offset(b: Any, pointer: Any, index: Any, stride: int, extra: int = 0) -> Any:
    return b.gep(pointer, [b.add(b.mul(index, I64(stride)), I64(extra))])


class _Panel:
    """Writes the IR that reads panel `side` of a pair in fp32 or bf16, which need only a shift."""

    def __init__(self, b: Any, form: str, pair: tuple[Any, ...], side: Any) -> None:
        values, *_, groups = pair
        self._b, self._bits, self._word_bits = b, WEIGHT_BITS[form], WORD_BITS[form]
        self._values = _offset(b, values, b.mul(side, groups), GROUP * PANEL * self._bits // 8)

    def _shifted(self, group: Any, k: int) -> Any:
        """The words that hold column GROUP * group + k, with that weight at the top."""
        b, bits, word_bits = self._b, self._bits, self._word_bits
        word, shift = divmod(k * bits, word_bits)
        group_bytes, word_bytes = GROUP * PANEL * bits // 8, PANEL * word_bits // 8
        address = _offset(b, self._values, group, group_bytes, word * word_bytes)
        words = volatile(emit_load(b, address, ir.IntType(word_bits), PANEL))
        return b.shl(words, like(words, word_bits - bits - shift))

    def weights(self, group: Any, k: int) -> Any:
        """Column GROUP * group + k in fp32. Columns must be asked for in order."""
        words = self._shifted(group, k)
        return self._b.bitcast(self._b.and_(words, like(words, -1 << 32 - self._bits)), _SUMS)


class _ScaledPanel(_Panel):
    """A panel that has a scale for each output in each block of columns."""

    def __init__(self, b: Any, form: str, pair: tuple[Any, ...], side: Any) -> None:
        super().__init__(b, form, pair, side)
        _, scales, _, groups = pair
        self._columns, scale_bytes = _SCALE_BLOCKS[form]
        self._block_bytes = PANEL * scale_bytes
        blocks = b.add(self._block(b.sub(groups, I64(1))), I64(1))
        self._scales = _offset(b, scales, b.mul(side, blocks), self._block_bytes)

    def _block(self, group: Any) -> Any:
        return self._b.udiv(group, I64(self._columns // GROUP))

    def _scales_of(self, group: Any) -> Any:
        """The address of this group's scales. It also prefetches later ones."""
        address = _offset(self._b, self._scales, self._block(group), self._block_bytes)
        emit_prefetch(self._b, self._b.gep(address, [I64(_SCALE_PREFETCH_BYTES)]))
        return address


class _Int4Panel(_ScaledPanel):
    """Reads an INT4 panel."""

    def weights(self, group: Any, k: int) -> Any:
        b = self._b
        if k == 0:
            both = emit_load(b, self._scales_of(group), I32, PANEL)
            self._scale = b.bitcast(b.and_(both, like(both, ~15)), _SUMS)
            self._zero_point = b.sitofp(b.and_(both, like(both, 15)), _SUMS)
        words = self._shifted(group, k)
        codes = b.sitofp(b.lshr(words, like(words, 28)), _SUMS)
        return b.fmul(b.fsub(codes, self._zero_point), self._scale)


class _MinifloatPanel(_ScaledPanel):
    """Reads a panel of small floats, through a small ring of fp16 values in memory.

    x86 widens fp16 twice as fast from memory as from a register. The ring is written DECODE_AHEAD
    columns early, which hides the latency of the store and the load.
    """

    def __init__(self, b: Any, form: str, pair: tuple[Any, ...], side: Any) -> None:
        super().__init__(b, form, pair, side)
        self._form = form
        if form == "nvfp4":
            factor = emit_load(b, _offset(b, pair[2], side, PANEL * 4), F32, PANEL)
            self._global = b.fmul(factor, like(factor, E4M3_UNIT * _E2M1_UNIT))
        self._ring = [cgutils.alloca_once(b, ir.VectorType(I16, PANEL)) for _ in range(GROUP)]
        for k in range(DECODE_AHEAD):
            self._stage(I64(0), k)

    def _stage(self, group: Any, k: int) -> None:
        halves = emit_halves(self._b, self._shifted(group, k), *_MINIFLOATS[self._form])
        self._b.store(halves, self._ring[k % GROUP])

    def _load_scale(self, group: Any) -> Any:
        b, address = self._b, self._scales_of(group)
        if self._form == "nvfp4":
            return b.fmul(emit_e4m3(b, address, PANEL), self._global)
        if self._form == "mxfp4":
            exponents = b.zext(emit_load(b, address, I8, PANEL), ir.VectorType(I32, PANEL))
            scale = b.bitcast(b.shl(exponents, like(exponents, 23)), _SUMS)
            return b.fmul(scale, like(scale, _E2M1_UNIT))
        scale = emit_load(b, address, F32, PANEL)
        return b.fmul(scale, like(scale, E4M3_UNIT))

    def weights(self, group: Any, k: int) -> Any:
        b = self._b
        if k == 0:
            self._scale = self._load_scale(group)
        self._stage(group, k + DECODE_AHEAD)
        slot = b.bitcast(self._ring[k], I16.as_pointer())
        low, high = (
            emit_from_halves(b, volatile(emit_load(b, b.gep(slot, [I64(start)]), I16, LANES)))
            for start in (0, LANES)
        )
        return b.fmul(emit_shuffle(b, low, high, range(PANEL)), self._scale)


def _open_panel(b: Any, form: str, pair: tuple[Any, ...], side: Any) -> _Panel:
    kind = _MinifloatPanel if form in _MINIFLOATS else _Int4Panel
    return (kind if form in _SCALE_BLOCKS else _Panel)(b, form, pair, side)


def _emit_tile(
    b: Any,
    form: str,
    tokens: int,
    sides: list[Any],
    sums: Any,
    x: Any,
    pair: tuple[Any, ...],
    prefetch_from: tuple[Any, ...],
) -> None:
    address, side_bytes, pace = prefetch_from
    panels = [_open_panel(b, form, pair, side) for side in sides]
    chains = [[cgutils.alloca_once_value(b, _SUMS(None)) for _ in panels] for _ in range(tokens)]
    with cgutils.for_range(b, pair[-1]) as loop:
        group = loop.index
        inputs = _offset(b, x, group, tokens * GROUP)
        starts = [b.gep(address, [b.add(b.mul(s, side_bytes), b.mul(group, pace))]) for s in sides]
        for k in range(GROUP):
            if (offset := k * PANEL * WEIGHT_BITS[form] // 8) % _CACHE_LINE == 0:
                for start in starts:
                    emit_prefetch(b, b.gep(start, [I64(offset)]))
            weights = [panel.weights(group, k) for panel in panels]
            for token in range(tokens):
                value = volatile(b.load(b.gep(inputs, [I64(token * GROUP + k)])))
                value = emit_splat(b, value, PANEL)
                for column, chain in zip(weights, chains[token], strict=True):
                    b.store(emit_fma(b, value, column, b.load(chain)), chain)
    for token in range(tokens):
        for side, chain in zip(sides, chains[token], strict=True):
            emit_store(b, _offset(b, sums, side, PANEL, token * 2 * PANEL), b.load(chain))


@primitive(None, str, FLOATS, FLOATS, INT, BYTES, BYTES, BYTES, INT, BYTES, INT, INT)
def multiply_tile(
    b: Any,
    form: str,
    sums: Any,
    x: Any,
    tokens: Any,
    values: Any,
    scales: Any,
    global_scales: Any,
    groups: Any,
    prefetch_from: Any,
    side_bytes: Any,
    pace: Any,
) -> None:
    """`sums` [tokens, 2 * PANEL] becomes `x` [groups, tokens, GROUP] times a pair of panels.

    Meanwhile it prefetches from `prefetch_from`, moving on by `pace` bytes for each group and by
    `side_bytes` for the second panel.
    """
    operands = sums, x, (values, scales, global_scales, groups), (prefetch_from, side_bytes, pace)
    for height in range(1, TILE_TOKENS[form] + 1):
        with b.if_then(b.icmp_signed("==", tokens, I64(height))):
            if height <= _PAIRED_TOKENS:
                _emit_tile(b, form, height, [I64(0), I64(1)], *operands)
            else:
                with cgutils.for_range(b, I64(2)) as side:
                    _emit_tile(b, form, height, [side.index], *operands)


@primitive(None, str, FLOATS, BYTES, BYTES, BYTES, INT)
def expand_pair(
    b: Any, form: str, target: Any, values: Any, scales: Any, global_scales: Any, groups: Any
) -> None:
    """`target` becomes the same pair of panels in fp32."""
    with cgutils.for_range(b, I64(2)) as side:
        panel = _open_panel(b, form, (values, scales, global_scales, groups), side.index)
        start = _offset(b, target, b.mul(side.index, groups), GROUP * PANEL)
        with cgutils.for_range(b, groups) as group:
            for k in range(GROUP):
                address = _offset(b, start, group.index, GROUP * PANEL, k * PANEL)
                emit_store(b, address, panel.weights(group.index, k))


@primitive(None, FLOATS, FLOAT)
def apply_gate(b: Any, sums: Any, limit: Any) -> None:
    """Replace the first panel's sums by silu(first) * second, within the limit. NaN stays NaN."""
    gate, up = (emit_load(b, b.gep(sums, [I64(start)]), F32, PANEL) for start in (0, PANEL))
    high = emit_splat(b, limit, PANEL)
    gate, up = (b.select(b.fcmp_ordered(">", x, high), high, x) for x in (gate, up))
    up = b.select(b.fcmp_ordered("<", up, b.fneg(high)), b.fneg(high), up)
    silu = b.fdiv(gate, b.fadd(like(gate, 1.0), emit_exp(b, b.fneg(gate))))
    emit_store(b, sums, b.fmul(silu, up))
