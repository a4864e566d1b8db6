// Quantises and stores a gated kernel's results, where the operands are not swapped.
#pragma once

#include "gemm/accumulators.cuh"
#include "gemm/epilogue/gating.cuh"
#include "gemm/storage.cuh"

namespace dg {

// Where tokens lie along wgmma's rows, four lanes hold a whole block of a token's results.
template <class G>
class QuantizeRows {
  using Acc = Accumulators<G>;
  static constexpr int kCells = kScaleBlock / 16;
  static_assert(G::kSplitK == 1 && G::kStagingBytes >= 16 * kScaleBlock, "it stages 16 tokens");

 public:
  static constexpr int kResults = G::kCols / 4;

  DG_DEVICE static float& gate(Acc& acc, int i) { return acc.values[0][i]; }
  DG_DEVICE static float& up(Acc& acc, int i) { return acc.values[0][kResults + i]; }

  DG_DEVICE static bool lacks(int, const OutputTile&) { return false; }

  DG_DEVICE static bool has_tokens(const OutputTile& tile, int warp) {
    if (G::kSubtiles && tile.is_subtile() && warp < 4) return false;
    return tile.m + Acc::first_row(warp, 0) < tile.m_end;
  }

  DG_DEVICE static void store(const GemmParams& p, SharedStorage<G>& shared, int warp,
                              float (&results)[kResults], float (&largest)[4],
                              const OutputTile& tile, Nothing, RingPosition<2>) {
    const Gating& gating = G::all_of(p).gating;
    const u32 lane = ptx::fresh_lane();
    const int first = tile.m + Acc::first_row(warp, 0), width = (p.n - tile.n) / 2;
    // The second half of the stages' rows was stale.
    if (__builtin_expect(__any_sync(kAllLanes, width < kScaleBlock), false)) {
#pragma unroll
      for (int i = 0; i < kResults / 2; ++i) {
        largest[i % 4] = larger(i < 4 ? 0.0f : largest[i % 4], fabsf(results[i]));
      }
    }
    // Of its two tokens, each lane works out the scale of one.
    const float upper = largest_among<4>(larger(largest[0], largest[1]));
    const float lower = largest_among<4>(larger(largest[2], largest[3]));
    const float scale = scale_for(lane % 2 ? lower : upper, gating.pow2_scales), own = 1.0f / scale;
    const int token = first + Acc::row(2 * (lane % 2), lane);
    if (token < tile.m_end && lane % 4 < 2) gating.scale_at(tile, token) = scale;
    const float inverses[2] = {__shfl_sync(kAllLanes, own, lane & ~1),
                               __shfl_sync(kAllLanes, own, lane | 1)};
    u32 words[kCells][2];
#pragma unroll
    for (int i = 0; i < 2 * kCells; ++i) {
      const float* const v = &results[i / 2 * 8 + i % 2 * 2];
      const float by = inverses[i % 2];
      words[i / 2][i % 2] = fp8_pair(v[0] * by, v[1] * by) | fp8_pair(v[4] * by, v[5] * by) << 16;
    }
    if (__builtin_expect(__any_sync(kAllLanes, own == kTopInverse), false)) {
#pragma unroll
      for (int i = 0; i < 2 * kCells; ++i) {
        u32& word = words[i / 2][i % 2];
        if (inverses[i % 2] == kTopInverse) word = at_most_240(word);
      }
    }
    write(p, shared.staging[warp], words, p.out + tile.n / 2, first, tile.m_end, width);
  }

 private:
  // Through shared memory, so that eight lanes write a token's line.
  DG_DEVICE static void write(const GemmParams& p, u8* staging, const u32 (&words)[kCells][2],
                              u8* out, int first, int end, int width) {
    const u32 lane = ptx::fresh_lane();
    const auto place = [&](u32 row, u32 cell) {
      return staging + 128 * row + 16 * (cell ^ row % 8);
    };
    __syncwarp();
#pragma unroll
    for (int cell = 0; cell < kCells; cell += 2) {
      const u32 four[4] = {words[cell][0], words[cell][1], words[cell + 1][0], words[cell + 1][1]};
      ptx::store_matrices<false>(place(lane % 16, cell + lane / 16), four);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = 4 * i + lane / 8, cell = lane % 8;
      // Each word has two values of the cell's first 8, and two of its second.
      const uint4 v = *reinterpret_cast<const uint4*>(place(row, cell));
      const uint4 ordered = {__byte_perm(v.x, v.y, 0x5410), __byte_perm(v.z, v.w, 0x5410),
                             __byte_perm(v.x, v.y, 0x7632), __byte_perm(v.z, v.w, 0x7632)};
      if (first + row < end && 16 * cell < width) {
        *reinterpret_cast<uint4*>(out + (first + row) * p.out_row_bytes + 16 * cell) = ordered;
      }
    }
  }
};

}  // namespace dg
