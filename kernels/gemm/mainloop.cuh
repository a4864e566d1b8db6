// A math warp's walk along K.
//
// The tensor cores keep only about 14 bits when they add FP8 products, and the scales change
// every 128 of K. So each block's product starts from zero and is then promoted: scaled, and
// added to FP32 sums by the CUDA cores.
#pragma once

#include "gemm/params.cuh"
#include "gemm/storage.cuh"
#include "ptx/launch.cuh"
#include "ptx/wgmma.cuh"

namespace dg {

// One thread's share of a tile. Within a row block, value i lies in the warp's row
// lane / 4 + 8 * (i / 2 % 2) and in column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
template <class G>
struct Sums {
  float values[G::kRowBlocks][G::kCols / 2];

  // The first of the 16 rows that `warp` holds in a row block.
  DG_DEVICE static int first_row(int warp, int row_block) {
    return (warp / 4 * G::kRowBlocks + row_block) * 64 + warp % 4 * 16;
  }
};

template <class G>
class Mainloop {
  // A step is one product of 64 rows by kWgmmaCols.
  static constexpr int kSteps = G::kRowBlocks * G::kColParts;
  static constexpr int kStepValues = G::kWgmmaCols / 2;
  // With overlap, a step is promoted while the next one runs. No product stays in flight
  // across a loop's end, where the compiler would serialise them all.
  static constexpr int kLag = G::kOverlap ? 1 : 0;
  static constexpr int kBatch = G::kOverlap ? 4 : 1;

 public:
  DG_DEVICE Mainloop(const Place<G>& place, SharedStorage<G>& shared, int warp)
      : place(place), shared(shared), warp(warp) {
    // Behind the shuffles, the compiler keeps these instead of deriving them again at each step.
    const Stage<G>& stage = shared.stages[0];
    const int first_row = warp / 4 * G::kRowBlocks * 64;
    rows_descriptor = ptx::uniform(ptx::descriptor_of(G::kSwap ? stage.b[first_row] : stage.a[first_row]));
    cols_descriptor = ptx::uniform(ptx::descriptor_of(G::kSwap ? stage.a[0] : stage.b[0]));
#ifdef DG_PINGPONG
    if (warp / 4 == G::kWarpgroups - 1) asm volatile("bar.arrive 1, 256;");
#endif
  }

  DG_DEVICE bool has_tile() {
    shared.slab_ring.wait_full(slab_at);
    return __all_sync(kAllLanes, shared.slabs[slab_at.slot].tile.group >= 0);
  }

  DG_DEVICE Tile run(Sums<G>& sums, bool has_bias) {
    start_sums(sums, has_bias && place.first_block == 0);
    for (int left = place.end_block - place.first_block;;) {
      const Slab<G>& slab = shared.slabs[slab_at.slot];
      const int blocks = min(left, G::kSlabBlocks);
      int block = 0;
#pragma unroll 1
      for (; block + kBatch <= blocks; block += kBatch) multiply<kBatch>(sums, slab, block);
      if constexpr (kBatch > 1) {
#pragma unroll 1
        for (; block < blocks; ++block) multiply<1>(sums, slab, block);
      }
      const Tile tile = slab.tile;
      __syncwarp();
      if (ptx::lane() == 0) shared.slab_ring.empty[slab_at.slot].arrive();
      slab_at.advance();
      if ((left -= blocks) == 0) return tile;
      shared.slab_ring.wait_full(slab_at);
    }
  }

 private:
  const Place<G>& place;
  SharedStorage<G>& shared;
  const int warp;
  Cursor<G::kStages> stage_at;
  Cursor<2> slab_at;
  bool next_is_full = false;
  u32 rows_descriptor, cols_descriptor;

  DG_DEVICE int row(int row_block, int i) const {
    return Sums<G>::first_row(warp, row_block) + ptx::lane() / 4 + 8 * (i / 2 % 2);
  }

  DG_DEVICE static int col(int i) { return 8 * (i / 4) + 2 * (ptx::lane() % 4) + i % 2; }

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
      for (int i = 0; i < G::kCols / 2; ++i) sums.values[r][i] = bias[G::kSwap ? row(r, i) : col(i)];
    }
  }

  template <int kBlocks>
  DG_DEVICE void multiply(Sums<G>& sums, const Slab<G>& slab, int first_block) {
    constexpr int kTotal = kBlocks * kSteps;
    float products[kLag + 1][kStepValues];
    int slots[kBlocks];
#pragma unroll
    for (int i = 0; i < kTotal + kLag; ++i) {
      if (i < kTotal) {
        if (i % kSteps == 0) {
#ifdef DG_PEEK
          if (!next_is_full) shared.stage_ring.wait_full(stage_at);
#else
          shared.stage_ring.wait_full(stage_at);
#endif
          slots[i / kSteps] = stage_at.slot;
        }
        start_step(products[i % (kLag + 1)], slots[i / kSteps], i % kSteps);
        if (i % kSteps == 0) stage_at.advance();
#ifdef DG_PEEK
        if (i % kSteps == kSteps - 1) {
          next_is_full = __all_sync(kAllLanes, shared.stage_ring.full[stage_at.slot].peek(stage_at.lap));
        }
#endif
      }
      if (i < kLag) continue;
      const int done = i - kLag, step = done % kSteps;
      float(&product)[kStepValues] = products[done % (kLag + 1)];
      float scales[kStepValues];  // mostly copies of each other, which the compiler merges
      read_scales(scales, slab, first_block + done / kSteps, step);
      if (i < kTotal) {
        ptx::finish_product<kLag>(product);
      } else {
        ptx::finish_product<0>(product);
      }
      if (step == kSteps - 1) release_stage(slots[done / kSteps]);
      float* values = &sums.values[step / G::kColParts][step % G::kColParts * kStepValues];
#pragma unroll
      for (int v = 0; v < kStepValues; ++v) values[v] = fmaf(product[v], scales[v], values[v]);
    }
  }

  DG_DEVICE void start_step(float (&product)[kStepValues], int slot, int step) const {
    const int first_row = step / G::kColParts * 64, first_col = step % G::kColParts * G::kWgmmaCols;
    const u32 offset = slot * (sizeof(Stage<G>) / 16);
#ifdef DG_PINGPONG
    asm volatile("bar.sync %0, 256;" ::"r"(1 + warp / 4) : "memory");
#endif
    ptx::start_product(product, rows_descriptor + first_row * (kScaleBlock / 16) + offset,
                       cols_descriptor + first_col * (kScaleBlock / 16) + offset);
#ifdef DG_PINGPONG
    asm volatile("bar.arrive %0, 256;" ::"r"(1 + (warp / 4 + 1) % G::kWarpgroups) : "memory");
#endif
  }

  DG_DEVICE void read_scales(float (&scales)[kStepValues], const Slab<G>& slab, int block,
                             int step) const {
    const int row_block = step / G::kColParts, first = step % G::kColParts * kStepValues;
#pragma unroll
    for (int v = 0; v < kStepValues; ++v) {
      const int i = first + v;
      if constexpr (G::kSwap) {
        const float2 pair = *reinterpret_cast<const float2*>(&slab.a[block][col(i & ~1)]);
        const int granule = u32(Sums<G>::first_row(warp, row_block)) / G::kGranule;
        scales[v] = (i % 2 ? pair.y : pair.x) * slab.b[block][granule];
      } else {
        scales[v] = slab.a[block][row(row_block, i)] * slab.b[block][8 * (i / 4) / G::kGranule];
      }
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
