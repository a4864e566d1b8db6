// Stores a gated kernel's results as 16-bit floats, where the operands are swapped.
#pragma once

#include "gemm/accumulators.cuh"
#include "gemm/epilogue/gating.cuh"
#include "gemm/storage.cuh"

namespace dg {

// Which accumulators make a result, where tokens lie along wgmma's columns.
template <class G>
struct GatedColumns {
  using Acc = Accumulators<G>;
  static constexpr int kResults = G::kCols / 2;

  DG_DEVICE static float& gate(Acc& acc, int i) { return acc.values[0][i]; }
  DG_DEVICE static float& up(Acc& acc, int i) { return acc.values[1][i]; }
  DG_DEVICE static bool has_tokens(const OutputTile&, int) { return true; }

  // Whether the run that starts with result i has no token.
  DG_DEVICE static bool lacks(int i, const OutputTile& tile) {
    return G::kSplitK == 1 && i > 0 && tile.m_end - tile.m <= 2 * i;
  }
};

// A warp transposes 16 tokens at a time, so that each lane gets half of a token's 16 results.
template <class G>
class StoreColumns : public GatedColumns<G> {
  using Base = GatedColumns<G>;
  static_assert(G::kTileM % 16 == 0 && G::kStagingBytes >= 1024, "two squares take turns");

 public:
  template <class Factors>
  DG_DEVICE static void store(const GemmParams& p, SharedStorage<G>& shared, int warp,
                              float (&results)[Base::kResults], float (&)[4],
                              const OutputTile& tile, Factors factors, RingPosition<2>) {
    const Gating& gating = G::all_of(p).gating;
    const u32 lane = ptx::fresh_lane(), token = lane / 2, half = lane % 2;
    const int col = tile.n / 2 + Accumulators<G>::first_row(warp, 0);
    const int tokens = col < p.n / 2 ? tile.m_end - tile.m - int(token) : 0;
    const bool is_unused = keep_factors(gating, tile, col, factors) >> token & 1;
    u8* const staging = shared.staging[warp / G::kSplitK];
    u8* const out = p.out + tile.group * p.out_group_bytes + (tile.m + token) * p.out_row_bytes +
                    2 * col + 16 * half;
    __syncwarp();
#pragma unroll
    for (int first = 0; first < G::kTileM; first += 16) {
      if (Base::lacks(first / 32 * 16, tile)) continue;
      const float* const v = &results[first / 2];
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int at = i % 2 * 4 + i / 2 * 2;  // the upper tokens come before the lower rows
        pairs[i] = pack_pair(gating.result_type, v[at], v[at + 1]);
      }
      uint4* const square = reinterpret_cast<uint4*>(staging) + first % 32 * 2;
      ptx::store_matrices<true>(square + cell_of(lane % 16, lane / 16), pairs);
      __syncwarp();
      const uint4 cell = is_unused ? uint4{} : square[cell_of(token, half)];
      if (first < tokens) *reinterpret_cast<uint4*>(out + first * p.out_row_bytes) = cell;
    }
  }

 private:
  // Free of bank conflicts for eight tokens' halves, and for four whole tokens.
  DG_DEVICE static u32 cell_of(u32 token, u32 half) { return 16 * half + (token ^ 4 * half); }

  // With factors, lane t holds token t's, which becomes its scale. Returns the tokens whose is 0.
  DG_DEVICE static u32 keep_factors(const Gating&, const OutputTile&, int, Nothing) { return 0; }
  DG_DEVICE static u32 keep_factors(const Gating& gating, const OutputTile& tile, int col,
                                    float factor) {
    if (col == 0 && ptx::lane() < tile.m_end) gating.scale_at(tile, ptx::lane()) = factor;
    return __ballot_sync(kAllLanes, !factor);
  }
};

}  // namespace dg
