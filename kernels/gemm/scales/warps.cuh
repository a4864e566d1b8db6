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
    if (is_early) wait_for_barrier_init<G>();
    ptx::wait_for_preceding_kernel();
#pragma unroll 1
    for (int left = blocks; left > 0 || (G::Scheduler::kHasEmptyTiles && left == blocks);
         left -= G::kScaleStageBlocks) {
      ScaleStage<G>& stage = acquire();
      copier.copy(stage.scales, left);
      if (left == blocks) describe_tile(stage, tile);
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

  DG_DEVICE static u32 thread() { return threadIdx.x % kThreads; }

  DG_DEVICE void describe_tile(ScaleStage<G>& stage, const Tile& tile) const {
    if (thread() == 0) stage.tile = tile;
    if (!p.bias) return;
#pragma unroll 1
    for (int i = thread(); i < G::kTileN; i += kThreads) {
      const i64 n = min(tile.n + i, p.n - 1);
      stage.bias[i ^ 1] = load_one(p.bias_type, p.bias + n * size_of(p.bias_type));
    }
  }

  DG_DEVICE ScaleStage<G>& acquire() {
    shared.scale_ring.wait_empty(at);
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
