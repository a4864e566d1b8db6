// Hands a persistent CTA its tiles, in an order that keeps their operands in L2. Every lane of a
// warp must make the same calls.
#pragma once

#include "gemm/geometry.cuh"
#include "gemm/row_layouts.cuh"

namespace dg {

template <class G>
class Scheduler : public SchedulerBase {
  static constexpr int kClusterTileM = G::kClusterTileM, kClusterTileN = G::kClusterTileN;

 public:
  Tile tile;
  int expert;  // the group of `b`; negative for a tile of padding

  DG_DEVICE Scheduler(const GemmParams& params, const ClusterCoord<G>& cta)
      : p(params), cta(cta), work{blockIdx.x / G::kClusterSize, params.first_subtile} {
    tile.k = cta.share_of(p.k_blocks);  // no row layout varies K from tile to tile
  }

  DG_DEVICE static bool is_static(const GemmParams& p) { return !is_routed<G>(p); }

  DG_DEVICE static bool has_bounds(const GemmParams& p) { return !G::kGated && p.has_bounds; }
  DG_DEVICE static Bounds bounds(const GemmParams& p) { return p.bounds(p.m); }

  DG_DEVICE bool is_at_first_tile() const { return work.index < 2 * p.clusters; }

  // Call it from one place only: it is long, and each call site gets a copy.
  DG_DEVICE bool next() {
    // A fast path without divisions, which would delay the first load by 0.25 microseconds.
    if (work.index < p.direct_work) {
      const u32 column = work.index * p.band_inverse >> 20;
      tile.group = expert = 0, tile.m_end = p.m;
      take((work.index - column * p.band) * kClusterTileM, column * kClusterTileN);
      return true;
    }
    return __all_sync(kAllLanes, find());
  }

 private:
  const GemmParams& p;
  const ClusterCoord<G>& cta;
  Work<G> work;
  Rows<G> rows;

  DG_DEVICE bool find() {
    GroupTile found;
    if (!rows.find(p, work, found, tile.group, expert)) return false;
    take(found);
    rows.complete(p, tile, tile.m - cta.m * G::kTileM, expert);
    return true;
  }

  // Tiles run down a band of rows and then across, so that those in flight share operands.
  DG_DEVICE void take(GroupTile found) {
    const auto [index, m_begin, m_end] = found;
    const u32 tiles_m = work.tiles_m(m_end - m_begin);
    const u32 per_band = p.band * work.tiles_n(p), band = index < per_band ? 0 : index / per_band;
    const u32 height = min(u32(p.band), tiles_m - band * p.band), inside = index - band * per_band;
    const bool is_subtile = work.is_subtile();
    const int side = is_subtile ? (work.index - work.first_subtile) % 2 : 0;
    const int offset = G::kGated || G::kRowSubtiles ? 0 : side * G::kSubtileN;
    tile.m_end = m_end;
    // With a short last tile, every other wave runs upwards. Otherwise some CTAs would get all the
    // short tiles, and run ahead of those that they share weights with.
    const u32 step = inside % height;
    const bool is_short =
        evens_out<G>(p) || u32(m_end - m_begin - 1) % kClusterTileM < kClusterTileM / 2;
    const bool upwards = is_short && (work.cluster_tile() - step) / p.clusters % 2;
    const u32 row = band * p.band + (upwards ? height - 1 - step : step);
    const u32 rows = tile_rows(m_end - m_begin, tiles_m);
    take(m_begin + row * rows, inside / height * kClusterTileN + offset);
    if (evens_out<G>(p)) tile.m_end = min(m_end, tile.m + rows);
    if (G::kGated && is_subtile) {
      tile.flags = side ? Tile::kSubtile : 0;
      if (!side) tile.m_end = min(m_end, tile.m + 64);
    }
    if (G::kRowSubtiles && is_subtile) {
      tile.m += side * G::kTileM / 2;
      tile.m_end = min(m_end, tile.m + G::kTileM / 2);
    }
  }

  // The rows of each of a group's tiles but the last.
  DG_DEVICE u32 tile_rows(u32 rows, u32 tiles) const {
    if (!evens_out<G>(p)) return kClusterTileM;
    constexpr u32 kStep = G::kEvenStep ? G::kEvenStep : 1;
    return min((rows - 1) / (tiles * kStep) * kStep + kStep, kClusterTileM);
  }

  // Takes this CTA's part of the cluster tile that starts at `m` and `n`.
  DG_DEVICE void take(int m, int n) {
    tile.m = m + cta.m * G::kTileM;
    tile.n = n + cta.n * G::kTileN;
    const bool is_subtile = work.is_subtile() || tile.n + G::kSubtileN >= p.n;
    tile.flags = G::kSubtiles && !G::kGated && is_subtile ? Tile::kSubtile : 0;
    work.index += p.clusters;
  }
};

}  // namespace dg
