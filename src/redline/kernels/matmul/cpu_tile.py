"""The innermost loops of the CPU's matrix product, written as LLVM IR.

Each output is one chain of fp32 FMAs along K, on the weight that `Matrix.dequantize` gives.
Tile height, format and expansion therefore change no bit.
"""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from redline.kernels.cpu_jit import BYTES, FLOATS, INT, primitive
from redline.kernels.cpu_simd import (
    E4M3_UNIT,
    F32,
    I64,
    emit_e4m3,
    emit_exp,
    emit_fma,
    emit_load,
    emit_minifloat,
    emit_prefetch,
    emit_splat,
    emit_store,
    like,
)
from redline.kernels.formats import FP8_BLOCK
from redline.kernels.matmul.cpu_pack import GROUP, PANEL, WEIGHT_BITS, WORD_BITS

# Tokens per tile. Six tokens on one panel fill 12 of AVX2's 16 registers with sums; the quantized
# formats need more registers for decoding.
TILE_TOKENS = {"fp32": 6, "bf16": 6, "fp8": 4, "nvfp4": 4}
STEP = 4  # values of k per loop iteration
_PAIRED_TOKENS = 2  # up to here one panel has too few sums to hide latency, so both run at once
_E2M1_UNIT = 2.0**14  # what `emit_minifloat` leaves out of an NVFP4 code
_CACHE_LINE = 64
_SCALES_AHEAD = 512  # bytes


def _offset(b: Any, pointer: Any, index: Any, stride: int, extra: int = 0) -> Any:
    return b.gep(pointer, [b.add(b.mul(index, I64(stride)), I64(extra))])


def _ordered(load: Any) -> Any:
    """Keep a load where it is written. Hoisted or shared, loads push the sums out of registers."""
    describe = load.descr

    def describe_volatile(text: list[str]) -> None:
        describe(text)
        text[-1] = text[-1].replace("load ", "load volatile ", 1)

    load.descr = describe_volatile
    return load


class _Panel:
    """Writes the IR that reads panel `side` of a pair."""

    def __init__(self, b: Any, form: str, pair: tuple[Any, ...], side: Any) -> None:
        values, scales, global_scales, groups = pair
        self._b, self._form = b, form
        self.step_bytes = STEP * PANEL * WEIGHT_BITS[form] // 8
        self._values = _offset(b, values, b.mul(side, groups), GROUP // STEP * self.step_bytes)
        if form == "fp8":
            blocks = b.add(self._block(b.sub(groups, I64(1))), I64(1))
            self._scales = _offset(b, scales, b.mul(side, blocks), PANEL * 4)
        elif form == "nvfp4":
            self._scales = _offset(b, scales, b.mul(side, groups), PANEL)
            factor = emit_load(b, _offset(b, global_scales, side, PANEL * 4), F32, PANEL)
            self._global = b.fmul(factor, like(factor, E4M3_UNIT * _E2M1_UNIT))

    def _block(self, group: Any) -> Any:
        return self._b.udiv(group, I64(FP8_BLOCK // GROUP))

    def enter(self, group: Any) -> None:
        b = self._b
        if self._form == "fp8":
            address = _offset(b, self._scales, self._block(group), PANEL * 4)
            scale = emit_load(b, address, F32, PANEL)
            self._scale = b.fmul(scale, like(scale, E4M3_UNIT))
        elif self._form == "nvfp4":
            address = _offset(b, self._scales, group, PANEL)
            self._scale = b.fmul(emit_e4m3(b, address, PANEL), self._global)
        else:
            return
        emit_prefetch(b, b.gep(address, [I64(_SCALES_AHEAD)]))

    def weights(self, step: Any, k: int) -> Any:
        """The fp32 weights of column STEP * step + k."""
        b, bits, word_bits = self._b, WEIGHT_BITS[self._form], WORD_BITS[self._form]
        word, shift = divmod(k * bits, word_bits)
        address = _offset(b, self._values, step, self.step_bytes, word * PANEL * word_bits // 8)
        words = _ordered(emit_load(b, address, ir.IntType(word_bits), PANEL))
        words = b.shl(words, like(words, word_bits - bits - shift))
        if word_bits == 32:
            words = b.and_(words, like(words, -1 << 32 - bits))
            return b.bitcast(words, ir.VectorType(F32, PANEL))
        exponent_bits, mantissa_bits = (4, 3) if self._form == "fp8" else (2, 1)
        return b.fmul(emit_minifloat(b, words, exponent_bits, mantissa_bits), self._scale)


def _steps(b: Any, panels: list[_Panel], groups: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Yields once, inside the loops along K: the group, the step in it and the step overall."""
    with cgutils.for_range(b, groups) as outer:
        for panel in panels:
            panel.enter(outer.index)
        with cgutils.for_range(b, I64(GROUP // STEP)) as inner:
            step = b.add(b.mul(outer.index, I64(GROUP // STEP)), inner.index)
            yield outer.index, inner.index, step


def _emit_tile(
    b: Any,
    form: str,
    tokens: int,
    sides: list[Any],
    sums: Any,
    x: Any,
    pair: tuple[Any, ...],
    ahead: tuple[Any, ...],
) -> None:
    address, side_bytes, step_bytes = ahead
    panels = [_Panel(b, form, pair, side) for side in sides]
    zero = ir.VectorType(F32, PANEL)(None)
    chains = [[cgutils.alloca_once_value(b, zero) for _ in panels] for _ in range(tokens)]
    lines = -(-panels[0].step_bytes // _CACHE_LINE)
    for group, inner, step in _steps(b, panels, pair[-1]):
        for side in sides:
            start = b.gep(address, [b.add(b.mul(side, side_bytes), b.mul(step, step_bytes))])
            for line in range(lines):
                emit_prefetch(b, b.gep(start, [I64(line * _CACHE_LINE)]))
        inputs = _offset(b, _offset(b, x, group, tokens * GROUP), inner, STEP)
        for k in range(STEP):
            for index, panel in enumerate(panels):
                weights = panel.weights(step, k)
                for token in range(tokens):
                    value = _ordered(b.load(b.gep(inputs, [I64(token * GROUP + k)])))
                    chain = chains[token][index]
                    b.store(emit_fma(b, emit_splat(b, value, PANEL), weights, b.load(chain)), chain)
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
    ahead: Any,
    side_bytes: Any,
    step_bytes: Any,
) -> None:
    """`sums` [tokens, 2 * PANEL] becomes `x` [groups, tokens, GROUP] times a pair of panels.

    Meanwhile it prefetches from `ahead`, moving on by `step_bytes` for each STEP along K and by
    `side_bytes` for the second panel.
    """
    operands = sums, x, (values, scales, global_scales, groups), (ahead, side_bytes, step_bytes)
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
        panel = _Panel(b, form, (values, scales, global_scales, groups), side.index)
        start = _offset(b, target, b.mul(side.index, groups), GROUP * PANEL)
        for _, _, step in _steps(b, [panel], groups):
            for k in range(STEP):
                address = _offset(b, start, step, STEP * PANEL, k * PANEL)
                emit_store(b, address, panel.weights(step, k))


@primitive(None, FLOATS)
def apply_gate(b: Any, sums: Any) -> None:
    """Replace the first panel's sums by silu(first) * second."""
    gate, up = (emit_load(b, b.gep(sums, [I64(start)]), F32, PANEL) for start in (0, PANEL))
    silu = b.fdiv(gate, b.fadd(like(gate, 1.0), emit_exp(b, b.fneg(gate))))
    emit_store(b, sums, b.fmul(silu, up))
