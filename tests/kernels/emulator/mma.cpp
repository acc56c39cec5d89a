// The tensor cores' instructions. They are compiled once, and linked into every kernel.
#include <array>

#include "ptx.cuh"

namespace {

// Each lane widens its own operands, and then reads those of the others.
template <int PER_WORD>
struct Operands {
  float a[4][PER_WORD], b[2][PER_WORD];
};

template <int PER_WORD, typename Widen>
const Operands<PER_WORD>* exchange_operands(const u32* a, u32 b0, u32 b1, Widen widen) {
  Operands<PER_WORD> mine;
  for (int i = 0; i < PER_WORD; i++) {
    for (int word = 0; word < 4; word++) mine.a[word][i] = widen(a[word], i);
    mine.b[0][i] = widen(b0, i), mine.b[1][i] = widen(b1, i);
  }
  return emulator::exchange(mine);
}

// Adds one product to this lane's four sums; b(k, column) gives the right operand.
template <int PER_WORD, typename B>
void multiply_lane(float* c, const Operands<PER_WORD>* lanes, B b) {
  constexpr int HALF_K = 4 * PER_WORD;
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  double sums[4] = {c[0], c[1], c[2], c[3]};
  for (int k = 0; k < 2 * HALF_K; k++) {
    const auto& a = lanes[4 * g + k % HALF_K / PER_WORD].a;
    const double right[2] = {b(k, 2 * t), b(k, 2 * t + 1)};
    for (int i = 0; i < 4; i++) sums[i] += a[k / HALF_K * 2 + i / 2][k % PER_WORD] * right[i % 2];
  }
  std::copy(sums, sums + 4, c);
}

template <int PER_WORD, typename Widen>
void multiply(float* c, const u32* a, u32 b0, u32 b1, Widen widen) {
  constexpr int HALF_K = 4 * PER_WORD;
  const auto* lanes = exchange_operands<PER_WORD>(a, b0, b1, widen);
  multiply_lane(c, lanes, [&](int k, int n) {
    return lanes[4 * n + k % HALF_K / PER_WORD].b[k / HALF_K][k % PER_WORD];
  });
}

// An operand in shared memory, as a wgmma descriptor describes it.
struct Described {
  int start, leading, stride;
  bool swizzled, transposed;

  Described(u64 descriptor, bool transposed)
      : start((descriptor & 0x3fff) * 16),
        leading((descriptor >> 16 & 0x3fff) * 16),
        stride((descriptor >> 32 & 0x3fff) * 16),
        swizzled(descriptor >> 62),
        transposed(transposed) {
    emulator::require(swizzled || !transposed, "only a swizzled operand can be transposed here");
    emulator::require(descriptor >> 62 <= 1, "only the 128-byte swizzle is emulated");
  }

  // The 16 bits at `index` along m or n, and at `k`.
  u32 operator()(u32 index, u32 k) const {
    u32 at = start + index / 8 * stride + k / 8 * leading + index % 8 * 16 + k % 8 * 2;
    if (swizzled) {
      at = transposed ? start + index / 64 * leading + k / 8 * stride + k % 8 * 128 + index % 64 * 2
                      : start + index / 8 * stride + index % 8 * 128 + k * 2;
      at ^= (at >> 7 & 7) << 4;
    }
    return *(const u16*)(dynamic_shared + at);
  }
};

template <auto HALF_OF>
void multiply_described(float* c, int columns, const u32* a, const Described b) {
  const auto* lanes = exchange_operands<2>(a, 0, 0, HALF_OF);
  for (int first = 0; first < columns; first += 8)
    multiply_lane(c + first / 2, lanes, [&](int k, int n) { return HALF_OF(b(first + n, k), 0); });
}

const auto e4m3_values = [] {
  std::array<float, 256> values;
  for (int code = 0; code < 256; code++) values[code] = from_e4m3(code);
  return values;
}();

}  // namespace

void mma(float* c, const u32* a, u32 b0, u32 b1) { multiply<2>(c, a, b0, b1, bf16_half); }

void mma_fp16(float* c, const u32* a, u32 b0, u32 b1) { multiply<2>(c, a, b0, b1, fp16_half); }

void mma_e4m3(float* c, const u32* a, u32 b0, u32 b1) {
  multiply<4>(c, a, b0, b1, [](u32 word, int i) { return e4m3_values[word >> 8 * i & 0xff]; });
}

void emulator::wgmma(float* c, int columns, const u32* a, u64 b, bool transposed, bool fp16,
                     bool add) {
  if (!add) std::fill(c, c + columns / 2, 0.f);
  const auto multiply = fp16 ? multiply_described<fp16_half> : multiply_described<bf16_half>;
  multiply(c, columns, a, Described(b, transposed));
}

void emulator::wgmma_shared(float* c, int columns, u64 a, u64 b, bool fp16, bool add) {
  const Described left(a, false);
  u32 registers[4];
  for (int i = 0; i < 4; i++) {
    const int row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + i % 2 * 8;
    const int k = threadIdx.x % 4 * 2 + i / 2 * 8;
    registers[i] = left(row, k) | left(row, k + 1) << 16;
  }
  wgmma(c, columns, registers, b, false, fp16, add);
}

void emulator::wgmma_e4m3(float* c, int columns, u64 a, u64 b, bool add) {
  const Described rows(a, false), others(b, false);
  for (int i = 0; i < columns / 2; i++) {
    const int row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + i / 2 % 2 * 8;
    const int column = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
    double sum = add ? c[i] : 0;
    for (int k = 0; k < 16; k++) {
      const u32 left = rows(row, k), right = others(column, k);
      sum += e4m3_values[left % 256] * e4m3_values[right % 256];
      sum += e4m3_values[left / 256] * e4m3_values[right / 256];
    }
    c[i] = sum;
  }
}
