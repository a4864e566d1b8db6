// MXFP4 and NVFP4 weights beside 16-bit tokens. A word is one instruction's four registers.
//
// With its three bits at the foot of a float's exponent, an E2M1 magnitude is that float, times a
// tiny power of two. One multiplication by a huge scale then gives the weight, exactly.
#pragma once

#include "gemm/weights/fragments.cuh"
#include "ptx/pairs.cuh"

namespace dg {

// `scales` has that of row g in its low half, and that of row g + 8 in its high half.
DG_DEVICE void widen_e2m1(FloatType type, u32 word, u32 scales, u32 (&rows)[4]) {
  // Three pairs lie as BF16 has them, but for a shift. A product gathers the bits of the fourth.
  const u32 pairs[4] = {word, word << 3, word << 6, (word >> 7 & 0x00d800d8) * 0x111};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 bf16 = pairs[i] & 0x81c081c0, fp16 = bf16 * 9 & 0x8e008e00;
    const u32 tiny = type == FloatType::kBf16 ? bf16 : fp16;
    rows[i] = ptx::multiply_pairs(type, tiny, ptx::both(scales, i % 2));
  }
}

// A scale's byte is BF16's exponent, and the row's largest is 254.
template <class G>
struct Mxfp4ToFloats : FragmentWeights<G, 544> {
  static constexpr int kScaleStride = 4;
  DG_DEVICE static constexpr float row_factor(int) { return 0.5f; }

  struct Packed {
    uint4 words;
    u32 exponents;
  };

  DG_DEVICE static Packed read(u32 words, u32 scales, u32) {
    return {ptx::read_shared_cell(words), ptx::read_shared_word(scales)};
  }

  DG_DEVICE static void widen(const Packed& packed, int step, u32 (&rows)[4]) {
    u32 scales = (step < 2 ? packed.exponents << 7 : packed.exponents >> 1) & 0x7f807f80;
    if constexpr (G::kTokenType == FloatType::kFp16) {
      const float low = __uint_as_float(scales << 16), high = __uint_as_float(scales & 0xffff0000);
      scales = pack_pair(FloatType::kFp16, low * 0x1p-112f, high * 0x1p-112f);
    }
    widen_e2m1(G::kTokenType, Mxfp4ToFloats::word_of(packed.words, step), scales, rows);
  }
};

// A scale's byte has five bits of exponent, up to 30, and three of mantissa.
template <class G>
struct Nvfp4ToFloats : FragmentWeights<G, 576> {
  static constexpr int kScaleStride = 8;
  DG_DEVICE static constexpr float row_factor(int) { return 128.0f; }

  struct Packed {
    uint4 words;
    uint2 codes;
  };

  DG_DEVICE static Packed read(u32 words, u32 scales, u32) {
    return {ptx::read_shared_cell(words), ptx::read_shared_pair(scales)};
  }

  DG_DEVICE static void widen(const Packed& packed, int step, u32 (&rows)[4]) {
    const u32 codes = step < 2 ? packed.codes.x : packed.codes.y;
    const u32 bf16 = ptx::select_bits(0x0ff00ff0, step % 2 ? codes >> 4 : codes << 4, 0x70007000);
    const u32 fp16 = (step % 2 ? codes >> 1 : codes << 7) & 0x7f807f80;
    const u32 scales = G::kTokenType == FloatType::kBf16 ? bf16 : fp16;
    widen_e2m1(G::kTokenType, Nvfp4ToFloats::word_of(packed.words, step), scales, rows);
  }
};

}  // namespace dg
