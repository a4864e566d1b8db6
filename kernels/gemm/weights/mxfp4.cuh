// MXFP4 weights beside FP8 tokens. dg_aot/weights/mxfp4.py describes the bytes.
//
// E5M2 holds any E2M1 value times a power of two, over 26 octaves. So each group's scale, relative
// to the largest of its row, goes into the values, and the row's own is applied at the end.
#pragma once

#include "gemm/weights/fragments.cuh"

namespace dg {

template <class G>
struct Mxfp4ToFp8 : FragmentWeights<G, 544> {
  static constexpr int kScaleStride = 4;

  // Word w has eight weights of one row and one group.
  struct Packed {
    uint4 words;
    u32 codes;  // byte w is the E5M2 code of that word's magnitude 0.5
  };

  DG_DEVICE static Packed read(u32 words, u32 scales, u32) {
    return {ptx::read_shared_cell(words), ptx::read_shared_word(scales)};
  }

  // A group's eight magnitudes fit in two registers, in which `prmt` looks four weights up.
  DG_DEVICE static void widen(const Packed& packed, int step, u32 (&rows)[4]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const u32 index = 2 * step + row, word = Mxfp4ToFp8::word_of(packed.words, index);
      u32 low, high;
      if constexpr (G::kTileM <= 64 || !G::Scaling::kPromotes) {
        // Multiplying spares the pipe that permutes and masks.
        const u32 half = __dp4a(packed.codes, 1u << 8 * index, 0u);
        low = half * 0x01010100 + 0x06040000, high = half * 0x01010101 + 0x0e0c0a08;
      } else {  // the promotion needs the multipliers
        const u32 half = ptx::pick_bytes(packed.codes, 0, 0x1111 * index);
        low = half * 256 + 0x06040000, high = half + 0x0e0c0a08;
      }
      const u32 magnitudes = word & 0x77777777;
      rows[row] = ptx::pick_bytes(low, high, magnitudes) | word & 0x80808080;
      rows[row + 2] = ptx::pick_bytes(low, high, magnitudes >> 16) | word << 4 & 0x80808080;
    }
  }
};

}  // namespace dg
