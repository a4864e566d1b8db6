// A math warp's walk along K.
//
// The tensor cores keep only about 14 bits when they add FP8 products, and the scales change
// every 128 of K. So each block's product starts from zero and is then promoted: scaled, and
// added to FP32 sums by the CUDA cores.
#pragma once

#include "gemm/fragments.cuh"
#include "ptx/wgmma.cuh"

namespace dg {

// A warpgroup's product, its promotion and its next product form one chain, and every cycle added
// to it idles the tensor cores. So all bookkeeping runs while a product does, without branches.
template <class G>
class Mainloop {
  // A step is one product of 64 rows by kWgmmaCols.
  static constexpr int kTileSteps = G::kRowBlocks * G::kColParts;
  static constexpr int kStepValues = G::kWgmmaCols / 2;
  // With overlap, a step is promoted while the next one runs. No product stays in flight
  // across a loop's end, where the compiler would serialise them all.
  static constexpr int kLag = G::kOverlap ? 1 : 0;
  static constexpr int kBatch = G::kBatchBlocks;
  // Scales are read a step early, unless they are a swapped tile's, which take many registers.
  static constexpr bool kReadsAhead = !G::kSwap;
  static_assert(G::kSlabBlocks % kBatch == 0, "a slab ends only where a batch does");

 public:
  DG_DEVICE Mainloop(const Place<G>& place, SharedStorage<G>& shared, int warp)
      : place(place), shared(shared), warp(warp) {
    // Behind the shuffles, the compiler keeps these instead of deriving them again at each step.
    const Stage<G>& stage = shared.stages[0];
    rows_descriptor = ptx::uniform(ptx::descriptor_of(stage.row(warp / 4 * G::kRowBlocks * 64)));
    cols_descriptor = ptx::uniform(ptx::descriptor_of(stage.col(0)));
  }

  DG_DEVICE Tile first_tile() {
    shared.slab_ring.wait_full(slab_at);
    return slab().tile;
  }

  // Returns the next tile.
  DG_DEVICE Tile run(Sums<G>& sums, const Tile& tile, bool has_bias, bool keeps_step) {
    left = place.end_block - place.first_block, block = 0;
    start_sums(sums, has_bias && place.first_block == 0);
    shared.stage_ring.wait_full(stage_at);
    if (has_rows(tile) || keeps_step) {
      if (kReadsAhead) ahead.load(slab(), 0, warp, 0);
      if (G::kHalves && tile.is_half()) {
#pragma unroll 1
        while (left >= 2) multiply<2, 1>(sums);
      } else {
#pragma unroll 1
        while (left >= kBatch) multiply<kBatch>(sums);
        if constexpr (kBatch > 4) {
          if (left >= 4) multiply<4>(sums);
        }
      }
    } else {
#pragma unroll 1
      while (left > 0) pass_over_block();
    }
    // In a half tile this multiplies stale weights too, into sums that are never stored.
#pragma unroll 1
    while (left > 0) multiply<1>(sums);
    return slab().tile;
  }

 private:
  const Place<G>& place;
  SharedStorage<G>& shared;
  const int warp;
  u32 rows_descriptor, cols_descriptor;
  Cursor<G::kStages> stage_at;
  Cursor<G::kSlabs> slab_at;
  int left;   // the tile's blocks that are still to come
  int block;  // the next one's place in its slab
  StepScales<G> ahead = {};

  DG_DEVICE const Slab<G>& slab() const { return shared.slabs[slab_at.slot]; }

  // An expert's last tile often has no token for the later warpgroups.
  DG_DEVICE bool has_rows(const Tile& tile) const {
    if constexpr (G::kSwap || G::kWarpgroups * G::kClusterM == 1) return true;
    return tile.m + Sums<G>::first_row(warp & ~3, 0) < tile.m_end;
  }

  DG_DEVICE void start_sums(Sums<G>& sums, bool from_bias) const {
#pragma unroll
    for (int r = 0; r < G::kRowBlocks; ++r) {
#pragma unroll
      for (int i = 0; i < G::kCols / 2; ++i) sums.values[r][i] = 0.0f;
    }
    if (!from_bias) return;
    const u32 lane = ptx::fresh_lane();
#pragma unroll
    for (int r = 0; r < G::kRowBlocks; ++r) {
#pragma unroll
      for (int i = 0; i < G::kCols / 2; ++i) {
        const int row = Sums<G>::first_row(warp, r) + Sums<G>::row(i, lane);
        sums.values[r][i] = slab().bias[G::kSwap ? row ^ 1 : Sums<G>::col(i ^ 1, lane)];
      }
    }
  }

  // Expects the first block's stage to be full, and leaves the next one's so.
  template <int kBlocks, int kSteps = kTileSteps>
  DG_DEVICE void multiply(Sums<G>& sums) {
    constexpr int kTotal = kBlocks * kSteps;
    float products[kLag + 1][kStepValues];
    int slots[kBlocks];
#pragma unroll
    for (int i = 0; i < kTotal + kLag; ++i) {
      const int done = max(i - kLag, 0), step = done % kSteps;
      if (i < kTotal && i % kSteps == 0) {
        if (i > 0) shared.stage_ring.wait_full(stage_at);
        slots[i / kSteps] = stage_at.slot;
        stage_at.advance();
      }
      StepScales<G> scales = ahead;
      if (!kReadsAhead && i >= kLag) scales.load(slab(), block + done / kSteps, warp, step);
      if (i < kTotal) start_step(products[i % (kLag + 1)], slots[i / kSteps], i % kSteps);
      if (i < kLag) continue;
      if (done == kTotal - 1) move_on(kBlocks);
      if (kReadsAhead) {
        const int next = (done + 1) % kTotal;
        ahead.load(slab(), block + next / kSteps, warp, next % kSteps);
      }
      float(&product)[kStepValues] = products[done % (kLag + 1)];
      if (i < kTotal) {
        ptx::finish_product<kLag>(product);
      } else {
        ptx::finish_product<0>(product);
      }
      if (step == kSteps - 1) release_stage(slots[done / kSteps]);
      float* values = &sums.values[step / G::kColParts][step % G::kColParts * kStepValues];
#pragma unroll
      for (int v = 0; v < kStepValues; ++v) {
        values[v] = fmaf(product[v], scales.of(step, v), values[v]);
      }
    }
    // Last, so that the compiler hides it among the promotion's instructions.
    shared.stage_ring.wait_full_if(left > 0, stage_at);
  }

  DG_DEVICE void pass_over_block() {
    release_stage(stage_at.slot);
    stage_at.advance();
    move_on(1);
    shared.stage_ring.wait_full_if(left > 0, stage_at);
  }

  // A tile starts a new slab, and so does the end of the work.
  DG_DEVICE void move_on(int blocks) {
    left -= blocks;
    block = left == 0 || blocks == G::kSlabBlocks ? 0 : u32(block + blocks) % G::kSlabBlocks;
    const bool is_spent = block == 0;
    shared.slab_ring.empty[slab_at.slot].arrive_if(is_spent);
    slab_at.advance_by(is_spent);
    shared.slab_ring.wait_full(slab_at);
  }

  DG_DEVICE void start_step(float (&product)[kStepValues], int slot, int step) const {
    constexpr int kLine = kScaleBlock / 16;  // descriptors count in 16 bytes
    const u32 stage = slot * (sizeof(Stage<G>) / 16);
    const u32 rows = rows_descriptor + stage + step / G::kColParts * 64 * kLine;
    const u32 cols = cols_descriptor + stage + step % G::kColParts * G::kWgmmaCols * kLine;
    ptx::start_product(product, rows, cols);
  }

  // Every CTA that multicasts into this stage must hear that it is free.
  DG_DEVICE void release_stage(int slot) const {
    ptx::Barrier& empty = shared.stage_ring.empty[slot];
    const bool is_elected = ptx::elect_one();
    if constexpr (G::kMulticast > 1) {
#pragma unroll
      for (int i = 0; i < G::kMulticast; ++i) {
        empty.arrive_at_if(place.part * G::kMulticast + i, is_elected);
      }
    } else {
      empty.arrive_if(is_elected);
    }
  }
};

}  // namespace dg
