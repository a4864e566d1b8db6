// Hands a persistent CTA its tiles. Cluster c takes the work items c, c + clusters, ...
//
// Routing values come from the GPU and are clamped here, so that no value, however wrong, leads
// outside the tensors. Every lane of a warp must make the same calls.
#pragma once

#include "gemm/params.cuh"
#include "gemm/storage.cuh"
#include "ptx/launch.cuh"

namespace dg {

template <class G>
class Scheduler {
  // What one cluster covers.
  static constexpr int kSpanM = G::kTileM * G::kClusterM, kSpanN = G::kTileN * G::kClusterN;

 public:
  Tile tile;
  int expert;  // the group of `b`

  DG_DEVICE Scheduler(const GemmParams& params, const Place<G>& place)
      : p(params), place(place), item(blockIdx.x / G::kClusterSize) {}

  // A batched GEMM finds its first tile while the barriers are set up and the preceding kernel
  // runs. The others must wait to read their routing.
  DG_DEVICE bool first() {
    const bool is_batched = p.layout == Layout::kBatched, found = is_batched && next_batched();
    wait_for_set_up<G>();
    if (is_batched) return found;
    ptx::wait_for_preceding_kernel();
    return next();
  }

  DG_DEVICE bool next() {
    if (p.layout == Layout::kBatched) return next_batched();
    return p.layout == Layout::kContiguous ? next_contiguous() : next_ragged();
  }

  DG_DEVICE bool next_batched() {
    const u32 spans_m = ceil_div(p.m, kSpanM), per_group = spans_m * spans_n();
    // A division delays the first load by 100 ns, so the usual cases go round it.
    expert = tile.group = item < per_group ? 0 : item / per_group;
    if (expert >= p.groups) return false;
    take(item - expert * per_group, spans_m, 0, p.m);
    return true;
  }

 private:
  const GemmParams& p;
  const Place<G>& place;
  u32 item;
  // The ragged layouts look at 32 groups at a time, one in each lane.
  int window = -32, first_row = 0, end_row = 0;
  u32 end_item = 0;

  DG_DEVICE u32 spans_n() const { return ceil_div(p.n, kSpanN); }

  DG_DEVICE i64 routing(int index) const {
    return p.routing_bytes == 8 ? reinterpret_cast<const i64*>(p.routing)[index]
                                : reinterpret_cast<const int*>(p.routing)[index];
  }

  DG_DEVICE int row_bound(int index) const { return int(min(max(routing(index), 0ll), i64(p.m))); }

  // Items run down a band of rows and then across, so that the tiles in flight share operands.
  DG_DEVICE void take(u32 index, u32 spans_m, int m_begin, int m_end) {
    const u32 per_band = p.band * spans_n(), band = index < per_band ? 0 : index / per_band;
    const u32 height = min(u32(p.band), spans_m - band * p.band), inside = index - band * per_band;
    tile.m = m_begin + (band * p.band + inside % height) * kSpanM + place.m * G::kTileM;
    tile.n = inside / height * kSpanN + place.n * G::kTileN;
    tile.m_end = m_end;
    item += p.clusters;
  }

  DG_DEVICE bool next_contiguous() {
    const u32 spans_m = ceil_div(p.m, kSpanM);
    while (item < spans_m * spans_n()) {
      take(item, spans_m, 0, p.m);
      // The whole cluster looks at the same rows, so that it skips or works as one.
      const int first = tile.m - place.m * G::kTileM;
      int named = -1, end = 0;
#pragma unroll
      for (int i = 0; i < ceil_div(min(kSpanM, kScaleBlock), 32); ++i) {
        const int offset = 32 * i + ptx::lane();
        const i64 value = offset < kSpanM && first + offset < p.m ? routing(first + offset) : -1;
        if (u64(value) < p.groups) named = value, end = first + offset + 1;
      }
      expert = __reduce_max_sync(kAllLanes, named);
      if (expert < 0) continue;
      tile.group = 0;
      tile.m_end = __reduce_max_sync(kAllLanes, end);
      return true;
    }
    return false;
  }

  DG_DEVICE bool next_ragged() {
    u32 later;
    while (!(later = __ballot_sync(kAllLanes, item < end_item))) {
      window += 32;
      if (window >= p.groups) return false;
      load_window();
    }
    const int holder = __ffs(later) - 1;
    const int m_begin = __shfl_sync(kAllLanes, first_row, holder);
    const int m_end = __shfl_sync(kAllLanes, end_row, holder);
    const u32 spans_m = ceil_div(m_end - m_begin, kSpanM);
    const u32 first_item = __shfl_sync(kAllLanes, end_item, holder) - spans_m * spans_n();
    expert = window + holder;
    tile.group = p.layout == Layout::kMasked ? expert : 0;
    take(item - first_item, spans_m, m_begin, m_end);
    return true;
  }

  DG_DEVICE void load_window() {
    const int group = window + ptx::lane();
    first_row = end_row = 0;
    if (group < p.groups) {
      if (p.layout == Layout::kGrouped && group > 0) first_row = row_bound(group - 1);
      end_row = max(first_row, row_bound(group));
    }
    u32 items = ceil_div(end_row - first_row, kSpanM) * spans_n();
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const u32 before = __shfl_up_sync(kAllLanes, items, distance);
      if (ptx::lane() >= distance) items += before;
    }
    end_item = __shfl_sync(kAllLanes, end_item, 31) + items;
  }
};

}  // namespace dg
