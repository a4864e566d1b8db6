// A math warp's main loop over K.
//
// The tensor cores keep only about 14 bits when they add FP8 products, and most recipes' scales
// change along K. So each product starts from zero and is then promoted: scaled, and
// added to the FP32 accumulators by the CUDA cores.
#pragma once

#include "gemm/widening_loop.cuh"

namespace dg {

// A warpgroup's product, its promotion and its next product form one chain, and every cycle added
// to it idles the tensor cores. So all bookkeeping runs while a product does, without branches.
template <class G>
class Mainloop : Cursor<G> {
  using At = Cursor<G>;
  using At::cta, At::shared, At::warp, At::stage_at, At::scales_at, At::left, At::block;
  using At::scale_stage, At::skip_block, At::move_on, At::leave_scale_stage_if, At::release_stage;
  using Scaling = typename G::Scaling;
  using Scales = typename Scaling::Fragment;
  // A step is one product of 64 rows by kWgmmaCols, over one slice of a block.
  static constexpr int kSlices = Scaling::kSlices;
  static constexpr int kTileSteps = G::kRowBlocks * G::kColParts * kSlices;
  // With overlap, a step is promoted while the next one runs. No product stays in flight
  // across a loop's end, where the compiler would serialise them all.
  static constexpr int kLag = G::kOverlap ? 1 : 0;
  static constexpr int kUnroll = G::kUnrollBlocks;
  static constexpr bool kReadsAhead = Scaling::kReadsAhead;
  static constexpr bool kLeavesBlocks = kUnroll > 1 || G::kSubtiles || Scaling::kHasEdges;
  static_assert(G::kScaleStageBlocks % kUnroll == 0, "a scale stage ends with an iteration");

 public:
  DG_DEVICE Mainloop(const GemmParams& p, const ClusterCoord<G>& cta, SharedStorage<G>& shared,
                     int warp)
      : At(cta, shared, warp), multiplier(p, shared.stages[0], warp) {}

  DG_DEVICE OutputTile first_tile() {
    shared.scale_ring.wait_full(scales_at);
    return scale_stage().tile;
  }

  // Frees each stage as it arrives, so that the warps that load come to their end.
  DG_DEVICE void skip_all_tiles() {
#pragma unroll 1
    while (__all_sync(kAllLanes, first_tile().group >= 0)) {
      left = ptx::uniform(scale_stage().tile.k.blocks()), block = 0;
      const bool holds_stage = Scaling::kScalesAtEnd || left == 0;
      shared.stage_ring.wait_full_if(left > 0, stage_at);
#pragma unroll 1
      while (left > 0) skip_block();
      if (holds_stage) leave_scale_stage_if(true);
    }
  }

  // Returns the next tile. Its range of K stays in shared memory until then, to save registers.
  DG_DEVICE OutputTile run(Accumulators<G>& acc, const OutputTile& tile, bool has_bias,
                           bool keep_pace) {
    left = ptx::uniform(scale_stage().tile.k.blocks()), block = 0;
    const bool adds_bias = has_bias && cta.split == 0;
    clear(acc);
    if (!Scaling::kScalesAtEnd && adds_bias) add_bias(acc);
    if (G::Scheduler::kHasEmptyTiles && left == 0) return move_on(0), scale_stage().tile;
    shared.stage_ring.wait_full(stage_at);
    if constexpr (G::kIsPacked) {
      multiply_widened<width_above(0)>(acc, tile.m_end - tile.m);
    } else {
      multiply_blocks(acc, tile, keep_pace);
    }
    if constexpr (Scaling::kScalesAtEnd) {
      if constexpr (Scaling::kPromotes) Scaling::apply(scale_stage().scales, acc, warp);
      if (adds_bias) add_bias(acc);
      leave_scale_stage_if(true);
    }
    return scale_stage().tile;
  }

 private:
  typename G::Weights::Multiplier multiplier;
  Scales ahead = {};

  // An expert's last tile often has no token for the later warpgroups.
  DG_DEVICE bool has_rows(const OutputTile& tile) const {
    if constexpr (G::kSwap || G::kWarpgroups * G::kClusterM == 1) return true;
    if (G::kGated && G::kSubtiles && tile.is_subtile() && warp < 4) return false;
    return tile.m + Accumulators<G>::first_row(warp & ~3, 0) < tile.m_end;
  }

  DG_DEVICE static bool takes_one_product(const OutputTile& tile) {
    if constexpr (G::kRowSubtiles) return tile.m_end - tile.m <= G::kRowBlockStep;
    return G::kSubtiles && !G::kGated && tile.is_subtile();
  }

  // Returns how much of the last block counts, or 0 if all does.
  DG_DEVICE int cut_head() const {
    if constexpr (Scaling::kHasEdges) {
      if (const int head = ptx::uniform(scale_stage().scales.head)) leave_out(0, head);
      return ptx::uniform(scale_stage().scales.tail);
    }
    return 0;
  }

  DG_DEVICE void leave_out(int start, int end) const {
    if constexpr (Scaling::kHasEdges) {
      Scaling::leave_out(shared.stages[stage_at.slot], warp, start, end);
    }
  }

  DG_DEVICE static void clear(Accumulators<G>& acc) {
#pragma unroll
    for (int r = 0; r < G::kRowBlocks; ++r) {
#pragma unroll
      for (int i = 0; i < G::kCols / 2; ++i) acc.values[r][i] = 0.0f;
    }
  }

  DG_DEVICE void add_bias(Accumulators<G>& acc) const {
    const u32 lane = ptx::fresh_lane();
#pragma unroll
    for (int r = 0; r < G::kRowBlocks; ++r) {
#pragma unroll
      for (int i = 0; i < G::kCols / 2; ++i) {
        const int row = acc.first_row(warp, r) + acc.row(i, lane);
        const float bias = scale_stage().bias[G::kSwap ? row ^ 1 : acc.col(i ^ 1, lane)];
        acc.values[r][i] = Scaling::kScalesAtEnd ? acc.values[r][i] + bias : bias;
      }
    }
  }

  DG_DEVICE void multiply_blocks(Accumulators<G>& acc, const OutputTile& tile, bool keep_pace) {
    const int tail = cut_head(), last = Scaling::kHasEdges && tail > 0;
    if (has_rows(tile) || keep_pace) {
      if (kReadsAhead) ahead.load(scale_stage().scales, 0, warp, 0);
      if (takes_one_product(tile)) {
        constexpr int kBlocks = G::kRowSubtiles ? 1 : 2;
#pragma unroll 1
        while (left >= kBlocks + last) multiply<kBlocks, kSlices>(acc);
      } else {
#pragma unroll 1
        while (left >= kUnroll + last) multiply<kUnroll>(acc);
        if constexpr (kUnroll > 4) {
          if (left >= 4 + last) multiply<4>(acc);
        }
      }
    } else {
#pragma unroll 1
      while (left > 0) skip_block();
    }
    // In a subtile this multiplies stale rows too, into values that are never stored.
#pragma unroll 1
    while (kLeavesBlocks && left > 0) {
      if (Scaling::kHasEdges && left == last) leave_out(tail, G::kTileK);
      multiply<1>(acc);
    }
  }

  // Bit i of kWidths says whether the kernel has instructions that are 8 (i + 1) wide.
  DG_DEVICE static constexpr int width_above(int width) {
    do width += 8;
    while (!(u32(G::kWidths) >> (width / 8 - 1) & 1));
    return width;
  }

  // With widened weights, a tile takes the narrowest instruction that covers its tokens.
  template <int kCols>
  DG_DEVICE void multiply_widened(Accumulators<G>& acc, int tokens) {
    if constexpr (kCols < G::kWgmmaCols) {
      if (tokens > kCols) return multiply_widened<width_above(kCols)>(acc, tokens);
    }
    if constexpr (!Scaling::kPromotes) {
      WideningLoop<G, kCols>(*this, multiplier).accumulate(acc);
    } else if constexpr (G::kOverlap) {
      WideningLoop<G, kCols>(*this, multiplier).promote_behind(acc);
    } else {
#pragma unroll 1
      do multiply<1, kTileSteps, kCols>(acc);
      while (left > 0);
    }
  }

  // Expects the first block's stage to be full, and leaves the next one's so.
  template <int kBlocks, int kSteps = kTileSteps, int kCols = G::kWgmmaCols>
  DG_DEVICE void multiply(Accumulators<G>& acc) {
    constexpr int kTotal = kBlocks * kSteps, kStepValues = kCols / 2;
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
      Scales scales = ahead;
      if (!kReadsAhead && i >= kLag) {
        scales.load(scale_stage().scales, block + done / kSteps, warp, step);
        if constexpr (Scaling::kHasEdges) ahead = scales;  // its steps share some
      }
      if (i < kTotal) {
        multiplier.template start<kSlices>(products[i % (kLag + 1)], slots[i / kSteps], i % kSteps);
      }
      if (i < kLag) continue;
      if (!Scaling::kReadsLate && done == kTotal - 1) move_on(kBlocks);
      if (kReadsAhead) {
        const int next = (done + 1) % kTotal;
        ahead.load(scale_stage().scales, block + next / kSteps, warp, next % kSteps);
      }
      float(&product)[kStepValues] = products[done % (kLag + 1)];
      if (i < kTotal) {
        ptx::finish_product<kLag>(product);
      } else {
        ptx::finish_product<0>(product);
      }
      if (step == kSteps - 1) release_stage(slots[done / kSteps]);
      const int part = step / kSlices;
      float* values = &acc.values[part / G::kColParts][part % G::kColParts * kStepValues];
#pragma unroll
      for (int v = 0; v < kStepValues; ++v) {
        values[v] = scales.promote(step, v, product[v], values[v]);
      }
    }
    if (Scaling::kReadsLate) move_on(kBlocks);
    // Last, so that the compiler hides it among the promotion's instructions.
    shared.stage_ring.wait_full_if(left > 0, stage_at);
  }
};

}  // namespace dg
