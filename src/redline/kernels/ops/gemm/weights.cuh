// Dequantizes packed weights into bf16 tensor-core operands. packing.py describes the layout.
#pragma once
#include "common.cuh"

enum { BF16, FP8, NVFP4, MXFP4, FP8_CHANNEL, INT4_G32, INT4_G64, INT4_G128 };
template <int FORM>
constexpr bool IS_INT4 = FORM >= INT4_G32;
// The pieces that share an INT4 group's scales.
template <int FORM>
constexpr int GROUP_PIECES = FORM == INT4_G128  ? 4
                             : FORM == INT4_G64 ? 2
                                                : 1;
// A piece is 16 rows by 32 columns of weights, which make two mma operands.
template <int FORM>
constexpr int PIECE_BYTES_OF = FORM == BF16                         ? 1024
                               : FORM == FP8 || FORM == FP8_CHANNEL ? 512
                               : FORM == MXFP4                      ? 272
                                                                    : 256 + 32 / GROUP_PIECES<FORM>;

// Whether the sums are multiplied by fp32 scales: one for each half of a tile, or in FP8_CHANNEL one
// for each row.
template <int FORM>
constexpr bool SCALES_SUMS = FORM >= NVFP4;

// The low half of `scales` is for an operand's top eight rows, the high half for the others.
DEVICE void scale_operand(u32* a, u32 scales) {
#pragma unroll
  for (int i = 0; i < 4; i += 2)
    a[i] = mul_bf16x2_by<0>(a[i], scales), a[i + 1] = mul_bf16x2_by<1>(a[i + 1], scales);
}

// Expands four e4m3 numbers to two pairs of bf16 numbers, which are 2^120 times too small.
DEVICE void spread_e4m3(u32& first, u32& second, u32 v) {
  first = sign_extend_bytes<0>(v) << 4 & 0x87f087f0;
  second = sign_extend_bytes<1>(v) << 4 & 0x87f087f0;
}

// Expands eight e2m1 numbers to four pairs of bf16 numbers, which are 2^126 times too small.
DEVICE void spread_e2m1(u32* a, u32 v) {
  a[0] = v & 0x81c081c0;
  a[1] = v << 4 & 0x81c081c0;
  a[2] = __funnelshift_r(v, v, 6) & 0x81c081c0;
  a[3] = (v << 6 & 0x80c080c0) | (v >> 2 & 0x01000100);
}

// Expands eight 4-bit codes to four pairs of bf16 numbers, less their zero points, which are the top
// four bits of each half of `groups`. A code in the low bits of 128.0 adds itself to that number.
DEVICE void spread_int4(u32* a, u32 v, u32 groups) {
  const u32 zero_points = mask_or(groups >> 12, 0x000f000f, 0x43004300);
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const u32 codes = mask_or(v >> 4 * i, 0x000f000f, 0x43004300);
    a[i] = i % 2 ? sub_bf16x2_by<1>(codes, zero_points) : sub_bf16x2_by<0>(codes, zero_points);
  }
}

// One lane's share of a piece.
template <int FORM>
struct PieceOf {
  u32 words[4], scales;
  // bf16 stays in shared memory: it needs no decoding, and would take twice the registers.
  const u8* operand_row;

  // `block_scales` is read only for FP8. `index` counts pieces from the start of any INT4 group.
  DEVICE void load(const u8* piece, const u32* block_scales, int index) {
    const int lane = threadIdx.x % 32;
    if constexpr (IS_INT4<FORM>) {
      constexpr int ROWS = 8 / GROUP_PIECES<FORM>;  // a piece ends with the scales of so many rows
      const uint2 v = ((const uint2*)piece)[lane];
      const u8* group = piece - index % GROUP_PIECES<FORM> * PIECE_BYTES_OF<FORM>;
      words[0] = v.x, words[1] = v.y;
      scales = ((const u32*)(group + lane / 4 / ROWS * PIECE_BYTES_OF<FORM> + 256))[lane / 4 % ROWS];
    } else if constexpr (FORM == NVFP4 || FORM == MXFP4) {
      const uint2 v = ((const uint2*)piece)[lane];
      words[0] = v.x, words[1] = v.y;
      if constexpr (FORM == NVFP4)
        scales = ((const u32*)(piece + 256))[lane / 4];
      else
        scales = __byte_perm(((const u16*)(piece + 256))[lane / 4], 0, 0x4140) << 7;
    } else if constexpr (FORM == FP8 || FORM == FP8_CHANNEL) {
      load_matrices(words, piece + lane * 16);
      scales = FORM == FP8 ? *block_scales : 0x7b807b80;  // which is 2^120 twice
    } else {
      operand_row = piece + lane / 8 % 2 * 512 + lane / 16 * 128 + lane % 8 * 16;
    }
  }

  // Returns a word for Ring::release_after that depends on everything that `load` read.
  DEVICE u32 loaded() const { return FORM == BF16 ? 0 : words[0] | scales; }

  // Writes the mma operand for the piece's first or second 16 columns.
  DEVICE void decode(u32* a, int half) const {
    if constexpr (FORM == BF16) {
      load_matrices(a, operand_row + 256 * half);
    } else if constexpr (FORM == FP8 || FORM == FP8_CHANNEL) {
      spread_e4m3(a[0], a[2], words[half]), spread_e4m3(a[1], a[3], words[2 + half]);
      scale_operand(a, scales);
    } else if constexpr (IS_INT4<FORM>) {
      spread_int4(a, words[half], scales);
      scale_operand(a, mask_or(scales, 0x0fff0fff, 0x30003000));
    } else {
      spread_e2m1(a, words[half]);
      if constexpr (FORM == MXFP4)
        scale_operand(a, scales);
      else
        scale_operand(a, mask_or(half ? scales >> 4 : scales << 4, 0x0ff00ff0, 0x70007000));
    }
  }
};

typedef PieceOf<FORMAT> Piece;
constexpr int PIECE_BYTES = PIECE_BYTES_OF<FORMAT>;
