// Groups that share both operands, and differ in their range of K.
#pragma once

#include "gemm/load/tma.cuh"
#include "gemm/scheduler.cuh"

namespace dg {

// Mirrored in dg_aot/ops/wgrad/spec.py. `routing` holds each group's end, or is null.
struct WgradParams : GemmParams {
  ptx::TensorMap wide_map;
  int out_is_wide;  // FP32, in whole and aligned cells of 16 bytes; only then is `wide_map` valid
  int k;
  int scales_fill_cells;  // M is a multiple of 4, and a block's scales of `b` are whole pairs
  u32 stagger_cycles;     // how much later each cluster starts than the one before it

  // Whether those of `a` can be copied 16 bytes at a time, and those of `b` 8.
  DG_DEVICE bool scales_are_packed() const {
    return scales_fill_cells && a_scale_is_packed && u64(b_scale.data) % 8 == 0;
  }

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
  DG_DEVICE static bool has_bounds(const GemmParams& p) { return p.routing; }
  DG_DEVICE static Bounds bounds(const GemmParams& p) { return p.bounds(G::all_of(p).k); }

  DG_DEVICE bool next() {
    if (!Scheduler<G>::next()) return false;
    const auto [start, end] = p.tokens_of(this->tile.group);
    const int first = ptx::uniform(start / G::kTileK);
    this->tile.k = {first, ptx::uniform(start < end ? ceil_div(end, G::kTileK) : first)};
    if (p.accumulate && !p.bias && this->tile.k.blocks() == 0) this->expert = -1;
    return true;
  }

 private:
  const WgradParams& p;
};

// It holds back its CTA's start by the stagger. It also brings what the results are added to into
// L2, over the last part of a tile's blocks. Any sooner, and the lines would be evicted before the
// results come.
template <class G>
class KGroupLoader : public TmaLoader<G> {
  static constexpr int kLineCols = 32, kRowLines = G::kTileN / kLineCols;

 public:
  DG_DEVICE KGroupLoader(const GemmParams& p, const ClusterCoord<G>& cta, SharedStorage<G>& shared)
      : TmaLoader<G>(p, cta, shared) {
    if (const u32 delay = G::all_of(p).stagger_cycles * (blockIdx.x / G::kClusterSize)) {
      ptx::wait_for_preceding_kernel();
      for (const u32 start = clock(); __all_sync(kAllLanes, u32(clock()) - start < delay);) {}
    }
  }

  DG_DEVICE void load_tile(const Tile& tile, int, bool is_early) {
    Tile operands = tile;
    operands.group = 0, current = &tile;
    TmaLoader<G>::load_tile(operands, 0, is_early);
  }

  DG_DEVICE void load_beside_tma(u32, ptx::Barrier&, int k) const {
    const WgradParams& p = G::all_of(this->p);
    const Tile& tile = *current;
    const int blocks = tile.k.blocks(), left = tile.k.end - 1 - k / G::kTileK;
    const int halvings = (blocks >= 8) + (blocks >= 16) + (blocks >= 32);
    if (left >> halvings || !p.accumulate || !p.out_is_wide) return;
    const int rows = G::kTileM >> halvings, first = tile.m + left * rows;
    const u32 lane = ptx::fresh_lane();
    const int col = min(tile.n + int(lane % kRowLines) * kLineCols, p.n - 1);
    const u8* const out = p.out + tile.group * p.out_group_bytes + 4ll * col;
    const int end = min(first + rows, tile.m_end);
#pragma unroll 1
    for (int row = first + lane / kRowLines; row < end; row += 32 / kRowLines) {
      ptx::prefetch_line(out + row * p.out_row_bytes);
    }
    __syncwarp();
  }

 private:
  const Tile* current = nullptr;
};

}  // namespace dg
