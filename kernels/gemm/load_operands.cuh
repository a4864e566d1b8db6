// The warp that streams both operands into the stages with TMA.
#pragma once

#include "gemm/scheduler.cuh"

namespace dg {

// The CTAs that share a tile of an operand each fetch a slice of it for all of them.
template <class G>
struct Slices {
  static constexpr int kRowsA = G::kTileM / G::kClusterN, kRowsB = G::kTileN / G::kClusterM;
  int first_a, first_b;
  u16 ranks_a, ranks_b;

  DG_DEVICE explicit Slices(const Place<G>& place)
      : first_a(place.n * kRowsA), first_b(place.m * kRowsB), ranks_a(0) {
    const int base = place.part * G::kMulticast;
#pragma unroll
    for (int n = 0; n < G::kClusterN; ++n) ranks_a |= 1 << (base + n * G::kClusterM + place.m);
    ranks_b = ((1 << G::kClusterM) - 1) << (base + place.n * G::kClusterM);
  }
};

// Keeps DRAM busy while the preceding kernel drains.
template <class G>
DG_DEVICE void prefetch_weights(const GemmParams& p, const Place<G>& place, int first_row) {
  Scheduler<G> scheduler(p, place);
  for (int left = p.prefetch_blocks; left > 0 && scheduler.next_batched();) {
    const int end = min(place.end_block, place.first_block + left);
    left -= place.end_block - place.first_block;
    // Of the clusters that share these weights, the top one fetches them.
    if (scheduler.tile.m >= G::kTileM * G::kClusterM) continue;
#pragma unroll 1
    for (int block = place.first_block; block < end; ++block) {
      if (ptx::elect_one()) {
        ptx::prefetch_box(p.b_map, block * kScaleBlock, scheduler.tile.n + first_row,
                          scheduler.expert);
      }
    }
  }
}

template <class G>
DG_DEVICE void load_operands(const GemmParams& p, const Place<G>& place, SharedStorage<G>& shared) {
  const Slices<G> slices(place);
  Cursor<G::kStages> at;
  int requested = 0;

  if (p.admit_after < 0) ptx::admit_next_kernel();
  prefetch_weights(p, place, slices.first_b);
  Scheduler<G> scheduler(p, place);
  if (p.layout != Layout::kBatched) ptx::wait_for_preceding_kernel();
  while (scheduler.next()) {
    // Last, so that finding the first tile is off the path between two kernels.
    ptx::wait_for_preceding_kernel();
    const Tile& tile = scheduler.tile;
#pragma unroll 1
    for (int block = place.first_block; block < place.end_block; ++block, at.advance()) {
      shared.stage_ring.wait_empty(at);
      if (ptx::elect_one()) {
        Stage<G>& stage = shared.stages[at.slot];
        ptx::Barrier& full = shared.stage_ring.full[at.slot];
        const int k = block * kScaleBlock;
        full.arrive_expecting(p.stage_bytes);
        ptx::load_box<(G::kClusterM > 1)>(stage.b[slices.first_b], full, p.b_map, k,
                                          tile.n + slices.first_b, scheduler.expert,
                                          slices.ranks_b, p.weights_are_read_once);
        ptx::load_box<(G::kClusterN > 1)>(stage.a[slices.first_a], full, p.a_map, k,
                                          tile.m + slices.first_a, tile.group, slices.ranks_a);
      }
      if (requested++ == p.admit_after) ptx::admit_next_kernel();
      // Requests are served in order, and no product can be promoted before its scales come.
      if (requested == p.head_start) shared.first_slab_requested.wait(0);
    }
  }
  ptx::admit_next_kernel();

  // Peers arrive on this CTA's barriers, so it must outlive their last arrival.
  if constexpr (G::kMulticast > 1) {
#pragma unroll 1
    for (int i = 0; i < G::kStages; ++i, at.advance()) shared.stage_ring.wait_empty(at);
  }
}

}  // namespace dg
