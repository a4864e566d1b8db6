// INT4 weights beside 16-bit tokens. A word is one instruction's four registers. A weight is its
// nibble less 8, times its scale, rounded once to the tokens' type.
//
// A scale's code is its BF16 bits, relative to the row's largest. The top three bits of that
// exponent are always ones, so their place holds the three more bits of an FP16 mantissa.
#pragma once

#include "gemm/weights/fragments.cuh"
#include "ptx/pairs.cuh"

namespace dg {

// With groups of 64 or more, a unit is shorter: it has one scale for each row, and not two.
template <class G>
struct Int4ToFloats : FragmentWeights<G, 576, true> {
  static constexpr int kScaleStride = 4;
  static constexpr bool kIsBf16 = G::kTokenType == FloatType::kBf16;
  DG_DEVICE static constexpr float row_factor(int half) {
    return !kIsBf16 ? 0x1p-12f : half ? 8.0f : 128.0f;
  }

  struct Packed {
    uint4 words;
    u32 codes[2];
  };

  DG_DEVICE static Packed read(u32 words, u32 scales, u32 unit_bytes) {
    return {ptx::read_shared_cell(words),
            {ptx::read_shared_word(scales), ptx::read_shared_word(scales + unit_bytes - 544)}};
  }

  DG_DEVICE static void widen(const Packed& packed, int step, u32 (&rows)[4]) {
    const u32 word = Int4ToFloats::word_of(packed.words, step), codes = packed.codes[step / 2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 nibbles = (i < 2 ? word : word >> 8) & 0x000f000f << 4 * (i % 2);
      rows[i] = kIsBf16 ? to_bf16(nibbles, codes, i % 2) : to_fp16(nibbles, codes, i % 2);
    }
  }

 private:
  // As it lies, a nibble is a subnormal number: so many times 2^-133, or 2^-129 in the upper place.
  DG_DEVICE static u32 to_bf16(u32 nibbles, u32 codes, int half) {
    constexpr FloatType kType = FloatType::kBf16;
    constexpr u32 kMinusEights = 0x80808008;
    const u32 scales = codes | 0x70007000, offsets = ptx::multiply_pairs(kType, scales, kMinusEights);
    return ptx::fma_pairs(kType, nibbles, ptx::both(scales, half), ptx::both(offsets, half));
  }

  // FP16 lacks the range for that. Here a nibble becomes the last digits of 1024, or of 64.
  DG_DEVICE static u32 to_fp16(u32 nibbles, u32 codes, int half) {
    constexpr FloatType kType = FloatType::kFp16;
    constexpr u32 kOnes = 0x3c003c00, kQuarters = 0x34003400;
    const u32 sizes = ((codes & 0x0fff0fff) << 3 | codes >> 12 & 0x00070007) - 0x00040004;
    const u32 scales = ptx::multiply_pairs(kType, sizes | codes & 0x80008000, kQuarters);
    const u32 values = half ? ptx::fma_pairs(kType, nibbles | 0x54005400, kOnes, 0xd480d480)
                            : ptx::fma_pairs(kType, nibbles | 0x64006400, kOnes, 0xe408e408);
    return ptx::multiply_pairs(kType, values, ptx::both(scales, half));
  }
};

}  // namespace dg
