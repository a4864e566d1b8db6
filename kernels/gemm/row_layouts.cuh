// The row layouts: how the rows of `a` are shared out among the groups of `b`. Each one turns the
// number of a cluster tile into its group's rows.
//
// Routing values come from the GPU and are clamped here, so that no value, however wrong, leads
// outside the tensors. gemm/audit.cuh reports the wrong ones. Every lane of a warp must make the
// same calls.
#pragma once

#include "gemm/params.cuh"
#include "gemm/tile.cuh"

namespace dg {

// A gated kernel has only one.
template <class G>
DG_DEVICE RowLayout layout_of(const GemmParams& p) {
  if constexpr (G::kGated) return G::Loader::kGathers ? RowLayout::kGrouped : RowLayout::kBatched;
  return p.layout;
}

template <class G>
DG_DEVICE bool is_routed(const GemmParams& p) {
  return layout_of<G>(p) != RowLayout::kBatched;
}

template <class G>
DG_DEVICE bool has_padding(const GemmParams& p) {
  return layout_of<G>(p) == RowLayout::kContiguous;
}

// Widening takes as long for a few tokens as for many, so an expert's tiles share them out evenly.
template <class G>
DG_DEVICE bool evens_out(const GemmParams& p) {
  return G::kEvenStep > 0 && layout_of<G>(p) == RowLayout::kGrouped;
}

DG_DEVICE bool is_padding(const GemmParams& p, int row) {
  return u32(p.routing_at(row)) >= p.groups;
}

// Cluster c takes the work indices c, c + clusters, and so on. Each stands for one cluster tile,
// or from `first_subtile` on for one of a cluster tile's two subtiles.
template <class G>
struct Work {
  u32 index, first_subtile;

  DG_DEVICE bool is_subtile() const {
    return (G::kSubtiles || G::kRowSubtiles) && index >= first_subtile;
  }
  DG_DEVICE u32 cluster_tile() const { return is_subtile() ? (index + first_subtile) / 2 : index; }

  // The cluster tiles that cover `rows` rows along M, and all of N.
  DG_DEVICE static u32 tiles_m(u32 rows) {
    return (rows + G::kClusterTileM - 1) / G::kClusterTileM;
  }
  DG_DEVICE static u32 tiles_n(const GemmParams& p) {
    return (u32(p.n) + G::kClusterTileN - 1) / G::kClusterTileN;
  }
};

// Where a cluster tile lies: its group's rows, and its number among that group's cluster tiles.
struct GroupTile {
  u32 index;
  int m_begin, m_end;
};

// Each group has `m` rows of its own. A dense GEMM is one group.
template <class G>
struct BatchedRows {
  using W = Work<G>;

  DG_DEVICE static bool find(const GemmParams& p, const W& work, GroupTile& found, short& group,
                             int& expert) {
    const u32 per_group = W::tiles_m(p.m) * W::tiles_n(p);
    group = expert = work.cluster_tile() / per_group;
    found = {work.cluster_tile() - expert * per_group, 0, p.m};
    return expert < p.groups;
  }
};

// One matrix of rows. routing[row] is the row's expert, or -1 for padding, and aligned blocks of
// kBlockRows rows have one expert at most.
template <class G>
struct ContiguousRows {
  using W = Work<G>;
  static constexpr int kBlockRows = 128, kTileM = G::kClusterTileM;

  // Takes a run of tiles that name one expert as a group, so that its weights leave DRAM once.
  // Each lane looks at one row of tiles, so runs are also cut at every 32nd.
  DG_DEVICE static bool find(const GemmParams& p, const W& work, GroupTile& found, short& group) {
    const u32 row = work.cluster_tile() / W::tiles_n(p), own = row % 32, first = row - own;
    if (row >= W::tiles_m(p.m)) return false;
    const int named = p.routing_at(min((first + ptx::lane()) * kTileM, p.m - 1));
    const u32 starts = __ballot_sync(kAllLanes, named != __shfl_up_sync(kAllLanes, named, 1)) | 1;
    const u32 begin = row - __clz(starts << (31 - own));
    const u32 end = row + __ffs((starts >> 1 | 1u << 31) >> own);
    const u32 index = work.cluster_tile() - begin * W::tiles_n(p);
    found = {index, int(begin * kTileM), int(min(end * kTileM, p.m))};
    group = 0;
    return true;
  }

  // Ends the tile with its last row that is no padding, and returns its expert, or -1. The whole
  // cluster looks at the same rows, from `first` on, and so acts as one. A block that breaks the
  // layout's rules spoils all its tiles.
  DG_DEVICE static int read_expert(const GemmParams& p, Tile& tile, int first) {
    u32 lowest = ~0u, highest = 0;  // the second counts from 1, so that padding changes neither
    int end = 0, first_padding = p.m;
#pragma unroll
    for (int i = 0; i < kBlockRows; i += 32) {
      const int row = min((first & -kBlockRows) + i + ptx::lane(), p.m - 1);
      const u32 value = p.routing_at(row);
      lowest = min(lowest, value), highest = max(highest, value + 1);
      if (kTileM < kBlockRows && u32(row - first) >= kTileM) continue;
      value == ~0u ? first_padding = min(first_padding, row) : end = row + 1;
    }
    highest = __reduce_max_sync(kAllLanes, highest);
    const bool is_bad = __any_sync(kAllLanes, lowest < highest - 1 || highest > p.groups);
    tile.m_end = __reduce_max_sync(kAllLanes, is_bad ? 0 : end);
    if (__any_sync(kAllLanes, first_padding < tile.m_end)) tile.flags |= Tile::kHoles;
    if (is_bad) tile.flags |= Tile::kSpoiled;
    return tile.m_end ? int(highest) - 1 : -1;
  }

  // For a warp that has met a spoiled tile. `low` is the expert that the block already had.
  DG_DEVICE static void report(const GemmParams& p) {
    BadEntry entry = {-1, -1, -1, p.groups - 1};
    bool goes_on = p.reporter.is_free();
#pragma unroll 1
    while (__all_sync(kAllLanes, goes_on && ++entry.index < p.m)) {
      entry.low = entry.index % kBlockRows ? max(entry.low, entry.value) : -1;
      entry.value = p.routing_at(entry.index);
      const bool is_other = entry.low >= 0 && entry.value != entry.low;
      goes_on = entry.value == -1 || (u32(entry.value) < p.groups && !is_other);
    }
    if (entry.index >= 0 && ptx::elect_one()) p.reporter.post(entry);
  }
};

// The two layouts whose groups differ in size:
//   masked:  each group has room for `m` rows, of which the first routing[g] count;
//   grouped: one matrix of rows, in which group g ends at routing[g].
// It scans a window of 32 groups at a time, one in each lane.
template <class G>
class RaggedRows {
  using W = Work<G>;

 public:
  DG_DEVICE bool find(const GemmParams& p, W& work, GroupTile& found, short& group, int& expert) {
    u32 later;
    while (!(later = __ballot_sync(kAllLanes, work.cluster_tile() < end_tile))) {
      window += 32;
      if (window >= p.groups) return false;
      load_window(p, work);
    }
    const int holder = __ffs(later) - 1;
    found.m_begin = __shfl_sync(kAllLanes, first_row, holder);
    found.m_end = __shfl_sync(kAllLanes, end_row, holder);
    const u32 tiles = W::tiles_m(found.m_end - found.m_begin) * W::tiles_n(p);
    found.index = work.cluster_tile() + tiles - __shfl_sync(kAllLanes, end_tile, holder);
    expert = window + holder;
    group = layout_of<G>(p) == RowLayout::kMasked ? expert : 0;
    return true;
  }

 private:
  int window = -32, first_row = 0, end_row = 0;
  u32 end_tile = 0;  // the cluster tiles of this lane's group and of all before it

  DG_DEVICE static int row_bound(const GemmParams& p, u32 group) {
    return min(max(p.routing_at(group), 0), p.m);
  }

  DG_DEVICE void load_window(const GemmParams& p, W& work) {
    const int group = min(window + ptx::lane(), p.groups - 1);
    const int before = row_bound(p, max(group - 1, 0)), bound = row_bound(p, group);
    first_row = layout_of<G>(p) == RowLayout::kGrouped && group > 0 ? before : 0;
    end_row = max(first_row, group == window + ptx::lane() ? bound : 0);
    const u32 tiles = ptx::sum_through_lane(W::tiles_m(end_row - first_row) * W::tiles_n(p));
    const u32 first_tile = __shfl_sync(kAllLanes, end_tile, 31);
    end_tile = first_tile + tiles;
    if (G::kSubtiles && window + 32 >= p.groups) {
      // All clusters must agree, so subtiles need the whole last wave in the last window.
      const u32 total = __shfl_sync(kAllLanes, end_tile, 31), rest = total % p.clusters;
      if (2 * rest <= p.clusters && total - rest >= first_tile) work.first_subtile = total - rest;
    }
  }
};

// The launch's layout, whichever it is.
template <class G>
class Rows {
 public:
  // Sets the group of `a` and `out`, and the expert, that of `b`. False past the last tile.
  DG_DEVICE bool find(const GemmParams& p, Work<G>& work, GroupTile& found, short& group,
                      int& expert) {
    return !is_routed<G>(p)    ? BatchedRows<G>::find(p, work, found, group, expert)
           : has_padding<G>(p) ? ContiguousRows<G>::find(p, work, found, group)
                               : ragged.find(p, work, found, group, expert);
  }

  // Adds what is known only once the cluster tile's first row is.
  DG_DEVICE static void complete(const GemmParams& p, Tile& tile, int first_row, int& expert) {
    if (has_padding<G>(p)) expert = ContiguousRows<G>::read_expert(p, tile, first_row);
  }

 private:
  RaggedRows<G> ragged;
};

}  // namespace dg
