// A math warp's walk along K.
//
// The tensor cores keep only about 14 bits when they add FP8 products, and the scales change
// every 128 of K. So each block's product starts from zero and is then promoted: scaled, and
// added to FP32 sums by the CUDA cores.
#pragma once

#include "gemm/fragments.cuh"
#include "ptx/wgmma.cuh"

namespace dg {

// wgmma and TMA keep shared memory so busy that any other access takes well over 100 cycles. So
// each one starts before a product does, and its result is used only after that product.
template <class G>
class Mainloop {
  // A step is one product of 64 rows by kWgmmaCols.
  static constexpr int kSteps = G::kRowBlocks * G::kColParts;
  static constexpr int kStepValues = G::kWgmmaCols / 2;
  // With overlap, a step is promoted while the next one runs. No product stays in flight
  // across a loop's end, where the compiler would serialise them all.
  static constexpr int kLag = G::kOverlap ? 1 : 0;
  static constexpr int kBatch = G::kOverlap ? 4 : 1;
  // Rows that serve two steps are read once, into registers, which spares that bandwidth.
#ifdef DG_NOHOLD
  static constexpr bool kHoldRows = false;
#else
  static constexpr bool kHoldRows = G::kHoldRows;
#endif
#ifdef DG_AHEAD
  static constexpr bool kAhead = true;
#else
  static constexpr bool kAhead = false;
#endif
  static_assert(!kHoldRows || (G::kRowBlocks == 1 && !G::kOverlap), "one set of rows is held");

 public:
  DG_DEVICE Mainloop(const Place<G>& place, SharedStorage<G>& shared, int warp)
      : place(place), shared(shared), warp(warp) {
    // Behind the shuffles, the compiler keeps these instead of deriving them again at each step.
    const Stage<G>& stage = shared.stages[0];
    rows_descriptor = ptx::uniform(ptx::descriptor_of(stage.row(warp / 4 * G::kRowBlocks * 64)));
    cols_descriptor = ptx::uniform(ptx::descriptor_of(stage.col(0)));
  }

  DG_DEVICE bool has_tile() {
    shared.slab_ring.wait_full(slab_at);
    return __all_sync(kAllLanes, shared.slabs[slab_at.slot].tile.group >= 0);
  }

  DG_DEVICE Tile run(Sums<G>& sums, bool has_bias) {
    start_sums(sums, has_bias && place.first_block == 0);
    if constexpr (kHoldRows) acquire_stage();
    for (int left = place.end_block - place.first_block;;) {
      const Slab<G>& slab = shared.slabs[slab_at.slot];
      const int blocks = min(left, G::kSlabBlocks);
      int block = 0;
      if constexpr (kAhead) load_ahead(slab, 0);
#pragma unroll 1
      for (; block + kBatch <= blocks; block += kBatch) multiply<kBatch>(sums, slab, block, left);
      if constexpr (kBatch > 1) {
#pragma unroll 1
        for (; block < blocks; ++block) multiply<1>(sums, slab, block, left);
      }
      left -= blocks;
      Tile tile;
      if (left == 0) tile = slab.tile;
      __syncwarp();
      if (ptx::lane() == 0) shared.slab_ring.empty[slab_at.slot].arrive();
      slab_at.advance();
      if (left == 0) return tile;
      shared.slab_ring.wait_full(slab_at);
    }
  }

 private:
  const Place<G>& place;
  SharedStorage<G>& shared;
  const int warp;
  u32 rows_descriptor, cols_descriptor;
  Cursor<G::kStages> stage_at;
  Cursor<2> slab_at;
  u32 seen_full = 0;  // what a peek at the next stage found
  ptx::RowFragments held_rows;
  StepScales<G> ahead[kSteps];

  DG_DEVICE void load_ahead(const Slab<G>& slab, int block) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) ahead[step].load(slab, block, warp, step);
  }

  DG_DEVICE void start_sums(Sums<G>& sums, bool from_bias) const {
    const float* bias = shared.slabs[slab_at.slot].bias;
#pragma unroll
    for (int r = 0; r < G::kRowBlocks; ++r) {
#pragma unroll
      for (int i = 0; i < G::kCols / 2; ++i) sums.values[r][i] = 0.0f;
    }
    if (!from_bias) return;
#pragma unroll
    for (int r = 0; r < G::kRowBlocks; ++r) {
#pragma unroll
      for (int i = 0; i < G::kCols / 2; ++i) {
        sums.values[r][i] =
            bias[G::kSwap ? Sums<G>::first_row(warp, r) + Sums<G>::row(i) : Sums<G>::col(i)];
      }
    }
  }

  // Takes `kBlocks` blocks from the slab, which starts `left` blocks before the tile's end.
  template <int kBlocks>
  DG_DEVICE void multiply(Sums<G>& sums, const Slab<G>& slab, int first_block, int left) {
    constexpr int kTotal = kBlocks * kSteps;
    float products[kLag + 1][kStepValues];
    int slots[kBlocks];
#pragma unroll
    for (int i = 0; i < kTotal + kLag; ++i) {
      const int done = max(i - kLag, 0), step = done % kSteps;
      if (i < kTotal && i % kSteps == 0) {
        if constexpr (!kHoldRows) acquire_stage();
        slots[i / kSteps] = stage_at.slot;
        stage_at.advance();
      }
      if (i < kTotal) start_step(products[i % (kLag + 1)], slots[i / kSteps], i % kSteps);
      if (i < kTotal && i % kSteps == kSteps - 1) seen_full = shared.stage_ring.peek_full(stage_at);
      if (i < kLag) continue;
      StepScales<G> scales;
      if constexpr (kAhead) {
        scales = ahead[step];
        if (step == kSteps - 1) load_ahead(slab, min(first_block + 1, min(left, G::kSlabBlocks) - 1));
      } else {
        scales.load(slab, first_block + done / kSteps, warp, step);
      }
      float(&product)[kStepValues] = products[done % (kLag + 1)];
      if (i < kTotal) {
        ptx::finish_product<kLag>(product);
      } else {
        ptx::finish_product<0>(product);
      }
      if (step == kSteps - 1) {
        release_stage(slots[done / kSteps]);
        if (kHoldRows && first_block + 1 < left) acquire_stage();
      }
      float* values = &sums.values[step / G::kColParts][step % G::kColParts * kStepValues];
#pragma unroll
      for (int v = 0; v < kStepValues; ++v) {
        values[v] = fmaf(product[v], scales.of(step, v), values[v]);
      }
    }
  }

  DG_DEVICE void acquire_stage() {
    shared.stage_ring.wait_full(stage_at, seen_full);
    if constexpr (kHoldRows) {
      held_rows.load(shared.stages[stage_at.slot].row(Sums<G>::first_row(warp, 0)));
    }
  }

  DG_DEVICE void start_step(float (&product)[kStepValues], int slot, int step) const {
    constexpr int kLine = kScaleBlock / 16;  // descriptors count in 16 bytes
    const u32 stage = slot * (sizeof(Stage<G>) / 16);
    const u32 cols = cols_descriptor + stage + step % G::kColParts * G::kWgmmaCols * kLine;
    if constexpr (kHoldRows) {
      ptx::start_product(product, held_rows, cols);
    } else {
      ptx::start_product(product, rows_descriptor + stage + step / G::kColParts * 64 * kLine, cols);
    }
  }

  // Every CTA that multicasts into this stage must hear that it is free.
  DG_DEVICE void release_stage(int slot) const {
    ptx::Barrier& empty = shared.stage_ring.empty[slot];
    if constexpr (G::kMulticast > 1) {
      if (ptx::lane() < G::kMulticast) empty.arrive_at(place.part * G::kMulticast + ptx::lane());
    } else {
      if (ptx::lane() == 0) empty.arrive();
    }
  }
};

}  // namespace dg
