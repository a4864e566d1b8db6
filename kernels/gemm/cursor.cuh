// A math warp's place in the two rings, as it walks along a tile's K.
#pragma once

#include "gemm/storage.cuh"

namespace dg {

template <class G>
struct Cursor {
  const ClusterCoord<G>& cta;
  SharedStorage<G>& shared;
  const int warp;
  RingPosition<G::kStages> stage_at;
  RingPosition<G::kScaleStages> scales_at;
  int left;   // the tile's blocks that are still to come
  int block;  // the next one's index in its scale stage

  DG_DEVICE Cursor(const ClusterCoord<G>& cta, SharedStorage<G>& shared, int warp)
      : cta(cta), shared(shared), warp(warp) {}

  DG_DEVICE const ScaleStage<G>& scale_stage() const {
    return shared.scale_stages[scales_at.slot];
  }

  DG_DEVICE void skip_block() {
    release_stage(stage_at.slot);
    stage_at.advance();
    move_on(1);
    shared.stage_ring.wait_full_if(left > 0, stage_at);
  }

  // A tile starts a new scale stage, and so does the end of the work.
  DG_DEVICE void move_on(int blocks) {
    left -= blocks;
    constexpr int kStageBlocks = G::kScaleStageBlocks;
    if constexpr (kStageBlocks >= kAllBlocks) return;
    block = left == 0 || blocks == kStageBlocks ? 0 : u32(block + blocks) % kStageBlocks;
    leave_scale_stage_if(block == 0 && !(G::Scaling::kScalesAtEnd && left == 0));
  }

  DG_DEVICE void leave_scale_stage_if(bool is_spent) {
    shared.scale_ring.empty[scales_at.slot].arrive_if(is_spent);
    scales_at.advance_by(is_spent);
    shared.scale_ring.wait_full(scales_at);
  }

  // Every CTA that multicasts into this stage must hear that it is free.
  DG_DEVICE void release_stage(int slot, bool exists = true) const {
    ptx::Barrier& empty = shared.stage_ring.empty[slot];
    const bool is_elected = exists && (G::kIsPacked || ptx::elect_one());
    if constexpr (G::kMulticast > 1) {
#pragma unroll
      for (int i = 0; i < G::kMulticast; ++i) {
        empty.arrive_at_if(cta.split * G::kMulticast + i, is_elected);
      }
    } else {
      empty.arrive_if(is_elected);
    }
  }
};

}  // namespace dg
