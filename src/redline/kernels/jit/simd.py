"""Vector arithmetic for CPU kernels, as generic LLVM IR that each target splits into registers.

Every lane takes the same operations in the same order, so a value's bits never depend on where
in a vector it falls. Functions named `emit_*` write IR; the rest are called from kernels.
"""

import math
import platform
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import models, register_model

from redline.kernels.jit.compiler import BYTES, FLOAT, FLOATS, INT, at, cast, primitive, subroutine

_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(
    ","
)
_X86 = platform.machine().lower() in ("x86_64", "amd64")
_HAS_FMA = not _X86 or "+fma" in _FEATURES
_HAS_HALF = not _X86 or "+f16c" in _FEATURES
LANES = 16 if "+avx512bw" in _FEATURES else 8 if "+avx" in _FEATURES else 4  # fp32 per register

WIDTH = 64  # floats in a VECTOR, which spans enough registers to hide an FMA's latency

FP32, BF16, E4M3 = range(3)
STORAGE = {torch.float32: FP32, torch.bfloat16: BF16, torch.float8_e4m3fn: E4M3}
E4M3_UNIT = 2.0**8  # `emit_e4m3` makes a value this many times too small
_E4M3_MAX, _E4M3_LEAST_NORMAL = 448.0, 2.0**-6

F32, I8, I16, I32, I64 = ir.FloatType(), *(ir.IntType(bits) for bits in (8, 16, 32, 64))


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__(name="redline.Vector")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, ir.VectorType(F32, WIDTH))


VECTOR = _Vector()


def like(vector: Any, value: float) -> Any:
    """A constant of the vector's type."""
    return vector.type([value] * vector.type.count)


def _retyped(vector: Any, element: Any) -> Any:
    return ir.VectorType(element, vector.type.count)


def emit_load(b: Any, pointer: Any, element: Any, count: int) -> Any:
    return b.load(b.bitcast(pointer, ir.VectorType(element, count).as_pointer()), align=1)


def volatile(load: Any) -> Any:
    """Keeps a load where it is written. llvmlite has no flag for this."""
    describe = load.descr

    def describe_volatile(text: list[str]) -> None:
        describe(text)
        text[-1] = text[-1].replace("load ", "load volatile ", 1)

    load.descr = describe_volatile
    return load


def emit_store(b: Any, pointer: Any, vector: Any) -> None:
    b.store(vector, b.bitcast(pointer, vector.type.as_pointer()), align=1)


def emit_shuffle(b: Any, first: Any, second: Any, lanes: Any) -> Any:
    return b.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))


def emit_splat(b: Any, scalar: Any, count: int) -> Any:
    single = b.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, I32(0))
    return emit_shuffle(b, single, single, [0] * count)


def emit_fma(b: Any, x: Any, y: Any, z: Any) -> Any:
    if not _HAS_FMA:
        return b.fadd(b.fmul(x, y), z)
    signature = ir.FunctionType(x.type, [x.type] * 3)
    name = f"llvm.fma.v{x.type.count}f32"
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), [x, y, z])


def emit_prefetch(b: Any, address: Any) -> None:
    """Prefetches. It is only a hint, so the address need not be valid."""
    signature = ir.FunctionType(ir.VoidType(), [address.type, I32, I32, I32])
    function = cgutils.get_or_insert_function(b.module, signature, "llvm.prefetch.p0")
    b.call(function, [address, I32(0), I32(3), I32(1)])


def emit_exp(b: Any, x: Any) -> Any:
    """exp(x) within 2 ulp. It is zero below -87 and constant above 88. NaN stays NaN."""
    vanishes = b.fcmp_ordered("<", x, like(x, -87.0))
    x = b.select(b.fcmp_ordered(">", x, like(x, 88.0)), like(x, 88.0), x)
    x = b.select(vanishes, like(x, 0.0), x)
    rounder = like(x, 1.5 * 2**23 + 127)  # leaves the biased exponent in the low bits
    rounded = emit_fma(b, x, like(x, 1 / math.log(2)), rounder)
    n = b.fsub(rounded, rounder)
    short_ln2 = 355 / 512  # its products with n are exact
    r = emit_fma(b, n, like(x, -short_ln2), x)
    r = emit_fma(b, n, like(x, short_ln2 - math.log(2)), r)
    series = like(x, 1 / math.factorial(7))
    for power in reversed(range(7)):
        series = emit_fma(b, series, r, like(x, 1 / math.factorial(power)))
    bits = b.bitcast(rounded, _retyped(x, I32))
    result = b.fmul(series, b.bitcast(b.shl(bits, like(bits, 23)), x.type))
    return b.select(vanishes, like(x, 0.0), result)


def emit_halves(b: Any, words: Any, exponent_bits: int, mantissa_bits: int) -> Any:
    """The small float at the top of each 16-bit word, as fp16 bits with the exponent unchanged.

    Going through fp16 handles subnormals without fp32's slow path for them.
    """
    gap, bits = 5 - exponent_bits, exponent_bits + mantissa_bits
    mask = 0x8000 | ((1 << bits) - 1) << (10 - mantissa_bits)
    return b.and_(b.ashr(words, like(words, gap)), like(words, mask))


def emit_from_halves(b: Any, halves: Any) -> Any:
    if _HAS_HALF:
        return b.fpext(b.bitcast(halves, _retyped(halves, ir.HalfType())), _retyped(halves, F32))
    wide = b.sext(halves, _retyped(halves, I32))
    wide = b.and_(b.shl(wide, like(wide, 13)), like(wide, 0x8FFFE000))
    tiny = b.bitcast(wide, _retyped(halves, F32))
    return b.fmul(tiny, like(tiny, 2.0**112))


def emit_e4m3(b: Any, pointer: Any, count: int) -> Any:
    """Loads e4m3 values as fp32, divided by E4M3_UNIT."""
    words = b.zext(emit_load(b, pointer, I8, count), ir.VectorType(I16, count))
    return emit_from_halves(b, emit_halves(b, b.shl(words, like(words, 8)), 4, 3))


def _emit_fold(b: Any, vector: Any, combine: Any) -> Any:
    while (half := vector.type.count // 2) > 0:
        low, high = (emit_shuffle(b, vector, vector, range(i, i + half)) for i in (0, half))
        vector = combine(low, high)
    return b.extract_element(vector, I32(0))


def _emit_maximum(b: Any, x: Any, y: Any) -> Any:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _emit_head(b: Any, vector: Any, count: Any, rest: Any) -> Any:
    lanes = _retyped(vector, I32)(list(range(WIDTH)))
    kept = b.icmp_signed("<", lanes, emit_splat(b, b.trunc(count, I32), WIDTH))
    return b.select(kept, vector, emit_splat(b, rest, WIDTH))


def _emit_where_above(b: Any, x: Any, limit: Any, vector: Any) -> Any:
    return b.select(b.fcmp_ordered(">", x, limit), vector, like(vector, 0.0))


def _emit_copy(b: Any, target: Any, source: Any, count: Any) -> None:
    cgutils.raw_memcpy(b, target, source, count, 4)


load = primitive(VECTOR, FLOATS)(lambda b, pointer: emit_load(b, pointer, F32, WIDTH))
store = primitive(None, FLOATS, VECTOR)(emit_store)
splat = primitive(VECTOR, FLOAT)(lambda b, scalar: emit_splat(b, scalar, WIDTH))
add = primitive(VECTOR, VECTOR, VECTOR)(lambda b, x, y: b.fadd(x, y))
subtract = primitive(VECTOR, VECTOR, VECTOR)(lambda b, x, y: b.fsub(x, y))
multiply = primitive(VECTOR, VECTOR, VECTOR)(lambda b, x, y: b.fmul(x, y))
divide = primitive(VECTOR, VECTOR, VECTOR)(lambda b, x, y: b.fdiv(x, y))
maximum = primitive(VECTOR, VECTOR, VECTOR)(_emit_maximum)
fma = primitive(VECTOR, VECTOR, VECTOR, VECTOR)(emit_fma)
exp = primitive(VECTOR, VECTOR)(emit_exp)
# Keeps the first `count` lanes, and fills the others with `rest`.
head = primitive(VECTOR, VECTOR, INT, FLOAT)(_emit_head)
# The third argument where the first is above the second, and zero elsewhere.
where_above = primitive(VECTOR, VECTOR, VECTOR, VECTOR)(_emit_where_above)
total = primitive(FLOAT, VECTOR)(lambda b, x: _emit_fold(b, x, b.fadd))
largest = primitive(FLOAT, VECTOR)(
    lambda b, x: _emit_fold(b, x, lambda low, high: _emit_maximum(b, low, high))
)
prefetch = primitive(None, BYTES)(emit_prefetch)
copy = primitive(None, FLOATS, FLOATS, INT)(_emit_copy)


def _widening(count: int) -> Any:
    @primitive(None, FLOATS, BYTES, INT, INT, FLOAT)
    def widen_some(b: Any, target: Any, source: Any, index: Any, storage: Any, scale: Any) -> None:
        def address(size: int) -> Any:
            return b.gep(source, [b.mul(index, I64(size))])

        with b.if_then(b.icmp_signed("==", storage, I64(FP32))):
            emit_store(b, target, emit_load(b, address(4), F32, count))
        with b.if_then(b.icmp_signed("==", storage, I64(BF16))):
            bits = b.zext(emit_load(b, address(2), I16, count), ir.VectorType(I32, count))
            emit_store(b, target, b.shl(bits, like(bits, 16)))
        with b.if_then(b.icmp_signed("==", storage, I64(E4M3))):
            scales = emit_splat(b, b.fmul(scale, F32(E4M3_UNIT)), count)
            values = emit_e4m3(b, address(1), count)
            # e4m3's NaN comes out as 480, which no number in the format reaches.
            wild = b.fcmp_ordered(
                ">", b.fmul(values, values), like(values, (_E4M3_MAX / E4M3_UNIT) ** 2)
            )
            emit_store(b, target, b.fmul(b.select(wild, like(values, math.nan), values), scales))

    return widen_some


_widen_many, _widen_one = _widening(16), _widening(1)


@subroutine
def widen(target: Any, source: Any, first: int, count: int, storage: int, scale: float) -> None:
    """Write elements `first` onwards of `source` as fp32. Only E4M3 uses the scale."""
    for block in range(count >> 4):
        _widen_many(at(target, block * 16), source, first + block * 16, storage, np.float32(scale))
    for i in range(count & ~15, count):
        _widen_one(at(target, i), source, first + i, storage, np.float32(scale))


@subroutine
def _drop_bits(bits: int, count: int) -> int:
    """Rounds to nearest, ties to even."""
    return (bits + (1 << count - 1) - 1 + (bits >> count & 1)) >> count


@subroutine
def narrow(pool: Any, first: int, x: Any, count: int, storage: int, scale: float) -> None:
    """The inverse of `widen`. Uses `x` as scratch."""
    bits = cast(x, np.int32)
    if storage == FP32:
        copy(at(cast(pool, np.float32), first), x, count)
    elif storage == BF16:
        halves = at(cast(pool, np.int16), first)
        for i in range(count):
            halves[i] = _drop_bits(bits[i], 16) if x[i] == x[i] else 0x7FC0
    else:
        for i in range(count):
            sign = 0x80 if bits[i] < 0 else 0
            x[i] = abs(x[i] / np.float32(scale))
            if x[i] < _E4M3_LEAST_NORMAL:
                x[i] += np.float32(2**14)  # fp32's spacing here is that of e4m3's subnormals
                code = bits[i] & 0xF
            elif x[i] < _E4M3_MAX:
                code = _drop_bits(bits[i], 20) - (127 - 7 << 3)
            else:
                code = 0x7E if x[i] == x[i] else 0x7F
            pool[first + i] = sign | code


@subroutine
def rms_norm(target: Any, x: Any, gain: Any, count: int, eps: float) -> None:
    """Writes the RMS norm of `x`, times `gain`, to `target`, which may be `x`."""
    whole = count - count % WIDTH
    squares = splat(0.0)
    for i in range(0, whole, WIDTH):
        squares = fma(load(at(x, i)), load(at(x, i)), squares)
    square_sum = np.float64(total(squares))
    for i in range(whole, count):
        square_sum += x[i] * x[i]
    factor = np.float32(1 / math.sqrt(square_sum / count + eps))
    for i in range(count):
        target[i] = x[i] * factor * gain[i]


@subroutine
def layer_norm(target: Any, x: Any, gain: Any, bias: Any, count: int, eps: float) -> None:
    mean = squares = 0.0
    for i in range(count):
        mean += x[i] / count
    for i in range(count):
        squares += (x[i] - mean) ** 2
    factor = 1 / math.sqrt(squares / count + eps)
    for i in range(count):
        target[i] = np.float32((x[i] - mean) * factor) * gain[i] + bias[i]
