"""Generates wgmma.cuh. The instruction lists every register, so each width needs its own text."""

_FROM_REGISTERS = """
// c[64 x N] += a[64 x 16] b[16 x N] by four warps. Each warp holds 16 rows of a and of c, laid out
// as for mma(); `b` describes shared memory, whose rows run along k unless TRANSPOSED.
// The operands are bf16 unless FP16. Without `add`, c's old value is ignored.
// Never let a loop reuse `a`: the assembler of CUDA 13.0 may overwrite it after the first round.
template <int N, int TRANSPOSED, bool FP16 = false>
DEVICE void wgmma(float* c, const u32* a, u64 b, bool add = true) {
"""
_FROM_SHARED = """
// The same with `a` in shared memory too.
template <int N, bool FP16 = false>
DEVICE void wgmma_shared(float* c, u64 a, u64 b, bool add) {
"""
_IN_FP8 = """
// The same in e4m3, for 32 columns.
template <int N>
DEVICE void wgmma_e4m3(float* c, u64 a, u64 b, bool add) {
"""


def wgmma_header() -> str:
    registers = _in_both_types(
        range(8, 257, 8),
        "{{{1}, {2}, {3}, {4}}}, {5}, add, 1, 1, {6}",
        '"r"((int)add), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(TRANSPOSED)',
    )
    described = '"r"((int)add), "l"(a), "l"(b)'
    shared = _in_both_types(range(32, 257, 32), "{1}, {2}, add, 1, 1, 0, 0", described)
    fp8 = (
        _instruction(width, "{1}, {2}, add, 1, 1", described, "k32.f32.e4m3.e4m3")
        for width in range(16, 129, 16)
    )
    bodies = (_FROM_REGISTERS, registers), (_FROM_SHARED, shared), (_IN_FP8, *fp8)
    return "#pragma once" + "".join("".join(body) + "}" for body in bodies)


def _in_both_types(widths: range, operands: str, inputs: str) -> str:
    """Only attention multiplies in fp16, and its widths are powers of two."""
    bf16 = [_instruction(width, operands, inputs, "k16.f32.bf16.bf16") for width in widths]
    fp16 = [_instruction(width, operands, inputs, "k16.f32.f16.f16") for width in (64, 128, 256)]
    return "".join(["if constexpr (FP16) {\n", *fp16, "} else {\n", *bf16, "}"])


def _instruction(width: int, operands: str, inputs: str, types: str) -> str:
    """`operands` refers to `inputs` by number; the first input says whether to add."""
    count = width // 2
    sums = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"+f"(c[{i}])' for i in range(count))
    rest = operands.format(*(f"%{count + i}" for i in range(7)))
    return (
        f"  if constexpr (N == {width}) asm volatile("
        f'"{{.reg .pred add; setp.ne.b32 add, %{count}, 0; '
        f'wgmma.mma_async.sync.aligned.m64n{width}{types} {{{sums}}}, {rest};}}"'
        f" : {outputs} : {inputs});\n"
    )
