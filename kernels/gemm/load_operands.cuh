// The warp that streams both operands into the stages with TMA.
#pragma once

#include "gemm/scheduler.cuh"

namespace dg {

// The CTAs that share a tile of an operand each fetch a slice of it for all of them.
template <class G>
struct Slices {
  static constexpr int kRowsA = G::kTileM / G::kClusterN, kRowsB = G::kTileN / G::kClusterM;
  // A box of weights is at most half a tile where tiles can be halved.
  static constexpr int kBoxesB = G::kHalves ? 2 / G::kClusterM : 1, kBoxRowsB = kRowsB / kBoxesB;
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
DG_DEVICE void prefetch_weights(const GemmParams& p, const Place<G>& place, int expert, int row) {
  if (expert < p.groups && ptx::elect_one()) {
    const int end = min(place.end_block, place.first_block + p.prefetch_blocks);
#pragma unroll 1
    for (int block = place.first_block; block < end; ++block) {
#pragma unroll
      for (int box = 0; box < Slices<G>::kBoxesB; ++box) {
        ptx::prefetch_box(p.b_map, block * kScaleBlock, row + box * Slices<G>::kBoxRowsB, expert);
      }
    }
  }
  __syncwarp();
}

// This sets the pace for small tiles, so it holds nothing else. The whole warp runs it, because
// the compiler gives up uniform registers after a loop that one lane runs.
template <bool kReadOnce, class G>
DG_DEVICE void request_blocks(const GemmParams& p, SharedStorage<G>& shared,
                              const Slices<G>& slices, const Scheduler<G>& work,
                              Cursor<G::kStages>& at, int first, int end, int stage_bytes) {
  const Tile& tile = work.tile;
  if (tile.is_half) stage_bytes -= G::kHalfN * kScaleBlock;
#pragma unroll 1
  for (int k = first * kScaleBlock; k != end * kScaleBlock; k += kScaleBlock, at.advance()) {
    Stage<G>& stage = shared.stages[at.slot];
    ptx::Barrier& full = shared.stage_ring.full[at.slot];
    shared.stage_ring.wait_empty(at);
    // As late as can be, so that nothing is left to fetch or compute when it returns.
    if (k == first * kScaleBlock) ptx::wait_for_preceding_kernel();
    if (!ptx::elect_one()) continue;
#pragma unroll
    for (int box = 0; box < Slices<G>::kBoxesB; ++box) {
      const int row = slices.first_b + box * Slices<G>::kBoxRowsB;
      if (tile.is_half && row > 0) continue;
      ptx::load_box<(G::kClusterM > 1), kReadOnce>(stage.b[row], full, p.b_map, k, tile.n + row,
                                                   work.expert, slices.ranks_b);
    }
    ptx::load_box<(G::kClusterN > 1), false>(stage.a[slices.first_a], full, p.a_map, k,
                                             tile.m + slices.first_a, tile.group, slices.ranks_a);
    full.arrive_expecting(stage_bytes);
  }
}

template <class G>
DG_DEVICE void load_operands(const GemmParams& p, const Place<G>& place, SharedStorage<G>& shared) {
  const Slices<G> slices(place);
  const int stage_bytes = ptx::uniform(p.stage_bytes);
  Cursor<G::kStages> at;
  u32 until_admission = p.admit_after;

  Scheduler<G> scheduler(p, place);
  const bool is_routed = p.layout != Layout::kBatched;
  if (is_routed && p.prefetch_blocks) {
    // The routing cannot be read yet, so this guesses that the first experts all have rows.
    const u32 cluster = blockIdx.x / G::kClusterSize, spans_n = ceil_div(p.n, G::kSpanN);
    const int n = cluster % spans_n * G::kSpanN + place.n * G::kTileN;
    prefetch_weights(p, place, cluster / spans_n, n + slices.first_b);
  }
#pragma unroll 1
  for (bool is_first = true; scheduler.next(); is_first = false) {
    // Of the clusters that share weights, the top one fetches them.
    if (is_first && !is_routed && scheduler.tile.m < G::kSpanM) {
      prefetch_weights(p, place, scheduler.expert, scheduler.tile.n + slices.first_b);
    }
#pragma unroll 1
    for (int first = place.first_block; first < place.end_block;) {
      const int count = min(u32(place.end_block - first), until_admission), end = first + count;
      p.weights_are_read_once
          ? request_blocks<true>(p, shared, slices, scheduler, at, first, end, stage_bytes)
          : request_blocks<false>(p, shared, slices, scheduler, at, first, end, stage_bytes);
      first = end;
      if ((until_admission -= count) == 0) ptx::admit_next_kernel(), until_admission = ~0u;
    }
  }
  if (p.admit_after > 0) ptx::admit_next_kernel();

  // Peers arrive on this CTA's barriers, so it must outlive their last arrival.
  if constexpr (G::kMulticast > 1) {
#pragma unroll 1
    for (int i = 0; i < G::kStages; ++i, at.advance()) shared.stage_ring.wait_empty(at);
  }
}

}  // namespace dg
