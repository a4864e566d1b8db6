// A CTA's shared memory. dg_aot/matmul/sm90/storage.py plans its division.
#pragma once

#include "gemm/geometry.cuh"

namespace dg {

// One block of K of both operands.
template <class G>
struct alignas(1024) Stage {
  u8 a[G::kTileM][kLineBytes];
  typename G::Weights::Stage b;
};

// The scales of kScaleStageBlocks blocks of K. A tile's first scale stage also describes the tile.
template <class G>
struct alignas(16) ScaleStage {
  Tile tile;
  float bias[G::kTileN];  // the two of each pair are swapped: see `Accumulators`
  typename G::Scaling::Shared scales;
};

// The partial sums that the other splits of K send to one warp.
template <class G>
struct Inbox {
  float4 values[G::kSplitK > 1 ? G::kStoringWarps * (G::kSplitK - 1) * G::kAccumulators * 8 : 1];

  DG_DEVICE float4* slot(int warp, int sender) {
    return &values[(warp / G::kSplitK * (G::kSplitK - 1) + sender) * G::kAccumulators * 8];
  }
};

template <class G>
struct SharedStorage {
  Stage<G> stages[G::kStages];
  u8 staging[G::kStoringWarps][G::kStagingBytes];  // for the epilogue
  union {
    Inbox<G> inbox;
    OutputTile staged;  // whose results `staging` holds for the store warp, which needs K whole
  };
  ScaleStage<G> scale_stages[G::kScaleStages];
  Ring<G::kStages> stage_ring;
  Ring<G::kScaleStages> scale_ring;
  Ring<G::Epilogue::kStagingSlots> staging_ring;
  ptx::Barrier exchange[G::kMathWarps];
};

// Each warp calls it once, as late as it can. After it the barriers are ready, in every CTA of
// the cluster.
template <class G>
DG_DEVICE void wait_for_barrier_init() {
  __syncwarp();
  if constexpr (G::kClusterSize > 1) {
    ptx::cluster_sync();
  } else {
    asm volatile("barrier.sync 1, %0;" ::"n"(G::kThreads) : "memory");
  }
}

}  // namespace dg
