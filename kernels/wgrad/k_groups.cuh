// Groups that share both operands, and differ in their range of K.
#pragma once

#include "gemm/load/tma.cuh"
#include "gemm/scheduler.cuh"

namespace dg {

// Mirrored in dg_aot/families/wgrad/spec.py. `routing` holds each group's end, or is null.
struct WgradParams : GemmParams {
  ptx::TensorMap wide_map;
  int out_is_wide;  // FP32, in whole and aligned cells of 16 bytes; only then is `wide_map` valid
  int k;

  // Whatever the routing holds, it lies inside the operands.
  DG_DEVICE int2 tokens_of(int group) const {
    if (!routing) return make_int2(0, k);
    const int start = group ? min(max(routing_at(group - 1), 0), k) : 0;
    return make_int2(start, min(max(routing_at(group), start), k));
  }
};

template <class G>
class KGroupScheduler : public Scheduler<G> {
 public:
  static constexpr bool kHasEmptyTiles = true;
  static_assert(G::kSplitK == 1, "a tile takes all of its group's K");

  DG_DEVICE KGroupScheduler(const GemmParams& p, const ClusterCoord<G>& cta)
      : Scheduler<G>(p, cta), p(G::all_of(p)) {}

  DG_DEVICE static bool is_static(const GemmParams& p) { return !p.routing; }

  DG_DEVICE bool next() {
    if (!Scheduler<G>::next()) return false;
    const auto [start, end] = p.tokens_of(this->tile.group);
    const int first = ptx::uniform(start / kTileK);
    this->tile.k = {first, ptx::uniform(start < end ? ceil_div(end, kTileK) : first)};
    if (p.accumulate && !p.bias && this->tile.k.blocks() == 0) this->expert = -1;
    return true;
  }

 private:
  const WgradParams& p;
};

template <class G>
class KGroupLoader : public TmaLoader<G> {
  static constexpr int kPrefetchStages = 4, kThreads = 32 * G::kScaleWarps;

 public:
  DG_DEVICE KGroupLoader(const GemmParams& p, const ClusterCoord<G>& cta, SharedStorage<G>& shared)
      : TmaLoader<G>(p, cta, shared) {}

  DG_DEVICE void load_tile(Tile tile, int, bool is_early) {
    tile.group = 0;
    TmaLoader<G>::load_tile(tile, 0, is_early);
  }

  // Brings what the results are added to into L2, late enough that it is still there.
  template <class Scales>
  DG_DEVICE void load_in_scale_warps(Scales&, const Tile& tile, int left) {
    constexpr int kRows = G::kTileM / kPrefetchStages;
    const WgradParams& p = G::all_of(this->p);
    const int stage = (left - 1) / G::kScaleStageBlocks;
    const int cols = min(p.n - tile.n, tile.is_subtile() ? G::kSubtileN : G::kTileN);
    if (!p.accumulate || !p.out_is_wide || stage >= kPrefetchStages || cols <= 0) return;
    const int rows = left == tile.k.blocks() ? G::kTileM : (stage + 1) * kRows;
    const u8* const out = p.out + tile.group * p.out_group_bytes + 4ll * tile.n;
#pragma unroll 1
    for (int i = stage * kRows + threadIdx.x % kThreads; i < rows; i += kThreads) {
      const int row = tile.m + i;
      if (row < tile.m_end) ptx::prefetch_bytes(out + row * p.out_row_bytes, 4 * cols);
    }
  }
};

}  // namespace dg
