"""The text of wgmma.cuh. The instruction names each of its registers, so it is generated."""

_WIDTHS = range(8, 257, 8)

_DECLARATION = """\
// c[64 x N] (+)= a[64 x 16] b[16 x N] by four warps. Each warp holds 16 rows of a and of c, laid
// out as for mma(); `b` describes shared memory, whose rows run along k unless TRANSPOSED.
#pragma once
template <int N, int TRANSPOSED>
DEVICE void wgmma(float* c, const u32* a, u64 b, bool add) {
"""


def wgmma_header() -> str:
    return _DECLARATION + "".join(_instruction(width) for width in _WIDTHS) + "}\n"


def _instruction(width: int) -> str:
    count = width // 2
    c = ", ".join(f"%{i}" for i in range(count))
    a = ", ".join(f"%{count + i}" for i in range(4))
    outputs = ", ".join(f'"+f"(c[{i}])' for i in range(count))
    return (
        f"  if constexpr (N == {width}) asm volatile("
        f'"{{.reg .pred add; setp.ne.b32 add, %{count + 5}, 0; '
        f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.bf16.bf16 "
        f'{{{c}}}, {{{a}}}, %{count + 4}, add, 1, 1, %{count + 6};}}" : {outputs} : '
        '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((int)add), "n"(TRANSPOSED));\n'
    )
