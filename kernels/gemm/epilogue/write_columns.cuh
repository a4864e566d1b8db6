// Writes a warp's results as 16-bit floats, where tokens lie along wgmma's columns. It needs no TMA,
// so a tile may end with any token.
#pragma once

#include "ptx/copy.cuh"
#include "ptx/launch.cuh"

namespace dg {

// The warp has kBlocks times 16 neighbouring weights. It transposes 32 tokens at a time in its
// `staging`, so that neighbouring lanes get neighbouring cells of 16 bytes.
template <int kBlocks, int kValues>
struct ColumnWriter {
  static constexpr u32 kCells = 2 * kBlocks, kTokensAtOnce = 32 / kCells;
  static constexpr int kStagingBytes = 32 * kCells * 16;
  static_assert((kValues % 8 == 0 || kValues == 4) && kBlocks <= 2,
                "it takes squares of 16 weights by 16 tokens, or by the only 8");
  static constexpr int kUpper = kValues > 4 ? 4 : 0;  // where the values of tokens 8 to 15 start

  u8* staging;
  u8* origin;  // of the first token's first result
  i64 row_bytes;
  int tokens, weights;  // from there to the end, which may lie past the tile's

  DG_DEVICE void write(FloatType type, const float (*values)[kValues]) const {
    type == FloatType::kBf16 ? write_as<FloatType::kBf16>(values)
                             : write_as<FloatType::kFp16>(values);
  }

 private:
  // Free of bank conflicts for one cell of eight tokens, and for eight neighbouring cells.
  DG_DEVICE uint4* place_of(u32 token, u32 cell) const {
    return reinterpret_cast<uint4*>(staging) + 32 * cell + (token ^ 8 / kCells * cell);
  }

  template <FloatType kType>
  DG_DEVICE void write_as(const float (*values)[kValues]) const {
    const u32 lane = ptx::fresh_lane(), token = lane / kCells, cell = lane % kCells;
    const int own_tokens = int(8 * cell) < weights ? min(tokens, 2 * kValues) - int(token) : 0;
    const uint4* const read = place_of(token, cell);
    u8* out = origin + token * row_bytes + 16 * cell;
#pragma unroll
    for (int first = 0; first < 2 * kValues; first += 32) {
      if (first > 0 && tokens <= first) break;
      const int count = smaller(32, 2 * kValues - first + 8) / 16 * 16;
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kBlocks * count / 16; ++i) {
        const float* const v = &values[i % kBlocks][first / 2 + i / kBlocks * 8];
        const u32 pairs[4] = {pack_pair(kType, v[0], v[1]),
                              pack_pair(kType, v[kUpper], v[kUpper + 1]),
                              pack_pair(kType, v[2], v[3]),
                              pack_pair(kType, v[kUpper + 2], v[kUpper + 3])};
        uint4* const place = place_of(lane % 16, 2 * (i % kBlocks) + lane / 16);
        ptx::store_matrices<true>(place + i / kBlocks * 16, pairs);
      }
      __syncwarp();
      uint4 cells[kCells];
#pragma unroll
      for (int i = 0; i < count / kTokensAtOnce; ++i) cells[i] = read[i * kTokensAtOnce];
#pragma unroll
      for (int i = 0; i < count / kTokensAtOnce; ++i, out += kTokensAtOnce * row_bytes) {
        const int at = first + i * kTokensAtOnce;
        if (at < own_tokens) *reinterpret_cast<uint4*>(out) = cells[i];
      }
    }
  }
};

}  // namespace dg
