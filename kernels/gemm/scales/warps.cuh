// The warps that fill the scale stages. That is also how the math warps learn of each tile.
#pragma once

#include "gemm/params.cuh"
#include "gemm/storage.cuh"

namespace dg {

template <class G>
class ScaleWarps {
  static constexpr int kThreads = 32 * G::kScaleWarps;

 public:
  // Each thread arrives twice on a full barrier: for its asynchronous copies, and for its stores.
  static constexpr int kArrivals = 2 * kThreads;

  DG_DEVICE ScaleWarps(const GemmParams& params, SharedStorage<G>& shared)
      : p(params), shared(shared) {}

  DG_DEVICE void load_tile(const Tile& tile, int expert, bool is_early,
                           typename G::Loader& loader) {
    const int blocks = tile.k.blocks();
    typename G::Scaling::Copier copier(p, tile, expert, thread());
    if (G::kGated && p.bias && thread() < G::kTileN / 32) {
      ptx::prefetch_line(bias_of(tile, expert, 32 * thread()));
    }
    if (is_early) wait_for_barrier_init<G>();
    ptx::wait_for_preceding_kernel();
#pragma unroll 1
    for (int left = blocks; left > 0 || (G::Scheduler::kHasEmptyTiles && left == blocks);
         left -= G::kScaleStageBlocks) {
      ScaleStage<G>& stage = acquire();
      copier.copy(stage.scales, left);
      if (left == blocks && thread() == 0) stage.tile = tile;
      const bool is_due = G::Scaling::kScalesAtEnd ? left <= G::kScaleStageBlocks : left == blocks;
      if (is_due && p.bias) copy_bias(stage, tile, expert);
      publish();
      copier.advance();
      loader.load_in_scale_warps(stage.scales, tile, left);
    }
  }

  DG_DEVICE void finish() {
    ScaleStage<G>& last = acquire();
    if (thread() == 0) last.tile.group = -1;
    publish();
    ptx::wait_words();
  }

 private:
  const GemmParams& p;
  SharedStorage<G>& shared;
  RingPosition<G::kScaleStages> at;

  DG_DEVICE static u32 thread() {
    return (G::Scaling::kPromotes ? threadIdx.x : ptx::fresh_thread()) % kThreads;
  }

  DG_DEVICE const u8* bias_of(const Tile& tile, int expert, int offset) const {
    const i64 row = G::clamped_row(p, tile.n, offset);
    return p.bias + expert * p.bias_group_bytes + row * size_of(p.bias_type);
  }

  DG_DEVICE void copy_bias(ScaleStage<G>& stage, const Tile& tile, int expert) const {
    // Where a tile is quickly done, the loads must not wait for each other.
    constexpr int kAtOnce = G::kSwap && G::kTileN % kThreads == 0 ? G::kTileN / kThreads : 1;
#pragma unroll 1
    for (int first = thread(); first < G::kTileN; first += kAtOnce * kThreads) {
      float values[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        values[i] = load_one(p.bias_type, bias_of(tile, expert, first + i * kThreads));
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) stage.bias[(first ^ 1) + i * kThreads] = values[i];
    }
  }

  DG_DEVICE ScaleStage<G>& acquire() {
    if constexpr (G::Scaling::kPromotes) {
      shared.scale_ring.wait_empty(at);
    } else {  // they are whole tiles ahead
      shared.scale_ring.empty[at.slot].wait_asleep(at.phase ^ 1);
    }
    return shared.scale_stages[at.slot];
  }

  DG_DEVICE void publish() {
    ptx::Barrier& full = shared.scale_ring.full[at.slot];
    full.arrive_after_copies();
    full.arrive();
    at.advance();
  }
};

}  // namespace dg
