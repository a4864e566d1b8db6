// Hands a persistent CTA its tiles. Cluster c has the turns c, c + clusters, ..., and each turn
// takes one item of work, or in the last wave perhaps half of one.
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
  static constexpr int kSpanM = G::kSpanM, kSpanN = G::kSpanN;

 public:
  Tile tile;
  int expert;  // the group of `b`; negative for a tile of padding

  DG_DEVICE Scheduler(const GemmParams& params, const Place<G>& place)
      : p(params), place(place), turn(blockIdx.x / G::kClusterSize),
        halved_from(params.halved_from) {}

  DG_DEVICE bool is_at_first_tile() const { return turn < 2 * p.clusters; }

  // Call it from one place only: it is long, and so is each copy.
  //
  // A batched GEMM finds its first tile while the barriers are set up and the preceding kernel
  // runs. The others must wait to read their routing.
  DG_DEVICE bool next() {
    // Dividing would delay the first load by a quarter of a microsecond.
    if (turn < p.direct_turns) {
      const u32 column = turn * p.band_inverse >> 20;
      tile.group = expert = 0, tile.m_end = p.m;
      take((turn - column * p.band) * kSpanM, column * kSpanN);
      wait_for_set_up<G>();
      return true;
    }
    const bool is_batched = p.layout == Layout::kBatched, is_first = turn < p.clusters;
    if (is_first && !is_batched) wait_for_set_up<G>(), ptx::wait_for_preceding_kernel();
    const bool found = __all_sync(kAllLanes, find());
    if (is_first && is_batched) wait_for_set_up<G>();
    return found;
  }

 private:
  // A group's rows, and an item's number among that group's.
  struct Item {
    u32 index;
    int m_begin, m_end;
  };

  const GemmParams& p;
  const Place<G>& place;
  u32 turn, halved_from;
  // The ragged layouts look at 32 groups at a time, one in each lane.
  int window = -32, first_row = 0, end_row = 0;
  u32 end_item = 0;

  DG_DEVICE bool is_halved() const { return G::kHalves && turn >= halved_from; }
  DG_DEVICE u32 item() const { return is_halved() ? (turn + halved_from) / 2 : turn; }

  DG_DEVICE u32 spans_n() const { return (u32(p.n) + kSpanN - 1) / kSpanN; }
  DG_DEVICE static u32 spans_of(u32 rows) { return (rows + kSpanM - 1) / kSpanM; }

  DG_DEVICE int row_bound(u32 index) const { return min(max(p.routing_at(index), 0), p.m); }

  DG_DEVICE bool find() {
    Item found;
    const bool has_item = p.layout == Layout::kBatched      ? find_batched(found)
                          : p.layout == Layout::kContiguous ? find_contiguous(found)
                                                            : find_ragged(found);
    if (!has_item) return false;
    take(found);
    if (p.layout == Layout::kContiguous) read_expert();
    return true;
  }

  DG_DEVICE bool find_batched(Item& found) {
    const u32 per_group = spans_of(p.m) * spans_n();
    tile.group = expert = item() / per_group;
    found = {item() - expert * per_group, 0, p.m};
    return expert < p.groups;
  }

  // Takes a run of spans that name one expert as a group, so that its weights leave DRAM once.
  // Each lane looks at one span, so runs are also cut at every 32nd.
  DG_DEVICE bool find_contiguous(Item& found) {
    const u32 span = item() / spans_n(), own = span % 32, first = span - own;
    if (span >= spans_of(p.m)) return false;
    const int named = p.routing_at(min((first + ptx::lane()) * kSpanM, p.m - 1));
    const u32 starts = __ballot_sync(kAllLanes, named != __shfl_up_sync(kAllLanes, named, 1)) | 1;
    const u32 begin = span - __clz(starts << (31 - own));
    const u32 end = span + __ffs((starts >> 1 | 1u << 31) >> own);
    found = {item() - begin * spans_n(), int(begin * kSpanM), int(min(end * kSpanM, p.m))};
    tile.group = 0;
    return true;
  }

  DG_DEVICE bool find_ragged(Item& found) {
    u32 later;
    while (!(later = __ballot_sync(kAllLanes, item() < end_item))) {
      window += 32;
      if (window >= p.groups) return false;
      load_window();
    }
    const int holder = __ffs(later) - 1;
    found.m_begin = __shfl_sync(kAllLanes, first_row, holder);
    found.m_end = __shfl_sync(kAllLanes, end_row, holder);
    const u32 items = spans_of(found.m_end - found.m_begin) * spans_n();
    found.index = item() + items - __shfl_sync(kAllLanes, end_item, holder);
    expert = window + holder;
    tile.group = p.layout == Layout::kMasked ? expert : 0;
    return true;
  }

  // Items run down a band of rows and then across, so that the tiles in flight share operands.
  DG_DEVICE void take(Item found) {
    const auto [index, m_begin, m_end] = found;
    const u32 spans_m = spans_of(m_end - m_begin);
    const u32 per_band = p.band * spans_n(), band = index < per_band ? 0 : index / per_band;
    const u32 height = min(u32(p.band), spans_m - band * p.band), inside = index - band * per_band;
    const int half = is_halved() ? (turn - halved_from) % 2 * G::kHalfN : 0;
    tile.m_end = m_end;
    // With a short last tile, every other wave runs upwards. Otherwise some CTAs would get all the
    // short tiles, and run ahead of those that they share weights with.
    const u32 step = inside % height;
    const bool is_short = u32(m_end - m_begin - 1) % kSpanM < kSpanM / 2;
    const bool upwards = is_short && (item() - step) / p.clusters % 2;
    const u32 row = band * p.band + (upwards ? height - 1 - step : step);
    take(m_begin + row * kSpanM, inside / height * kSpanN + half);
  }

  // Takes this CTA's part of the span that starts at `m` and `n`.
  DG_DEVICE void take(int m, int n) {
    tile.m = m + place.m * G::kTileM;
    tile.n = n + place.n * G::kTileN;
    tile.flags = G::kHalves && (is_halved() || tile.n + G::kHalfN >= p.n) ? Tile::kHalf : 0;
    turn += p.clusters;
  }

  // The whole cluster looks at the same rows, and so acts as one.
  DG_DEVICE void read_expert() {
    const int first = tile.m - place.m * G::kTileM;
    int named = -1, end = 0, first_padding = p.m;
#pragma unroll
    for (int i = 0; i < ceil_div(min(kSpanM, kScaleBlock), 32); ++i) {
      const int row = min(first + min(32 * i + ptx::lane(), kSpanM - 1), p.m - 1);
      if (const int value = p.routing_at(row); u32(value) < p.groups) {
        named = value, end = row + 1;
      } else {
        first_padding = min(first_padding, row);
      }
    }
    expert = __reduce_max_sync(kAllLanes, named);
    tile.m_end = __reduce_max_sync(kAllLanes, end);
    if (__any_sync(kAllLanes, first_padding < tile.m_end)) tile.flags |= Tile::kHoles;
  }

  DG_DEVICE void load_window() {
    const int group = min(window + ptx::lane(), p.groups - 1);
    const int before = row_bound(max(group - 1, 0)), bound = row_bound(group);
    first_row = p.layout == Layout::kGrouped && group > 0 ? before : 0;
    end_row = max(first_row, group == window + ptx::lane() ? bound : 0);
    u32 items = spans_of(end_row - first_row) * spans_n();
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const u32 earlier = __shfl_up_sync(kAllLanes, items, distance);
      if (ptx::lane() >= distance) items += earlier;
    }
    const u32 first_item = __shfl_sync(kAllLanes, end_item, 31);
    end_item = first_item + items;
    if (G::kHalves && window + 32 >= p.groups) {
      // All clusters must agree, so the last wave is halved only if it lies in the last window.
      const u32 total = __shfl_sync(kAllLanes, end_item, 31), rest = total % p.clusters;
      if (2 * rest <= p.clusters && total - rest >= first_item) halved_from = total - rest;
    }
  }
};

}  // namespace dg
