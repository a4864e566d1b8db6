// Stores a gated kernel's results as 16-bit floats, where the operands are swapped.
#pragma once

#include "gemm/accumulators.cuh"
#include "gemm/epilogue/gating.cuh"
#include "gemm/epilogue/write_columns.cuh"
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

template <class G>
class StoreColumns : public GatedColumns<G> {
  using Acc = Accumulators<G>;
  using Results = float[GatedColumns<G>::kResults];
  using Writer = ColumnWriter<1, GatedColumns<G>::kResults>;
  static_assert(G::kStagingBytes >= Writer::kStagingBytes, "a run of tokens must fit");

 public:
  template <class Factors>
  DG_DEVICE static void store(const GemmParams& p, SharedStorage<G>& shared, int warp,
                              Results& results, float (&)[4], const OutputTile& tile,
                              Factors factors, RingPosition<2>) {
    const Gating& gating = G::all_of(p).gating;
    const int col = tile.n / 2 + Acc::first_row(warp, 0);
    weigh(gating, tile, col, results, factors);
    u8* const origin = p.out + tile.group * p.out_group_bytes + tile.m * p.out_row_bytes + 2 * col;
    const Writer writer = {shared.staging[warp / G::kSplitK], origin, p.out_row_bytes,
                           tile.m_end - tile.m, p.n / 2 - col};
    writer.write(gating.result_type, &results);
  }

 private:
  // With factors, lane t holds token t's, which becomes its scale. Where that is 0, so is its row.
  DG_DEVICE static void weigh(const Gating&, const OutputTile&, int, Results&, Nothing) {}
  DG_DEVICE static void weigh(const Gating& gating, const OutputTile& tile, int col,
                              Results& results, float factor) {
    if (col == 0 && ptx::lane() < tile.m_end) gating.scale_at(tile, ptx::lane()) = factor;
    const u32 unused = __ballot_sync(kAllLanes, !factor);
#pragma unroll
    for (int i = 0; i < GatedColumns<G>::kResults; ++i) {
      if (unused >> Acc::col(i) & 1) results[i] = 0.0f;
    }
  }
};

}  // namespace dg
