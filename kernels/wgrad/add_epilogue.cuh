// The epilogue that has TMA store FP32 results, or add them to `out` inside L2.
//
// Each value is added once, so the bits are the same on each run.
#pragma once

#include "gemm/epilogue/store.cuh"
#include "wgrad/k_groups.cuh"

namespace dg {

template <class G>
class AddEpilogue : public StoreEpilogue<G> {
  using Acc = Accumulators<G>;
  // A chunk is 16 rows of one swizzled line.
  static constexpr int kCols = 32, kBytes = 16 * 4 * kCols, kPerBlock = G::kCols / kCols;
  static constexpr int kBuffers = G::kStagingBytes / kBytes;
  static_assert(G::kCols % kCols == 0 && G::kStagingBytes % kBytes == 0, "whole chunks");

 public:
  DG_DEVICE AddEpilogue(const GemmParams& p, SharedStorage<G>& shared, int warp)
      : StoreEpilogue<G>(p, shared, warp) {}

  DG_DEVICE void store(const Acc& acc, const OutputTile& tile, Nothing, RingPosition<1> at,
                       bool is_last) const {
    const WgradParams& p = G::all_of(this->p);
    if (!p.out_is_wide) return StoreEpilogue<G>::store(acc, tile, {}, at, is_last);
    const u32 lane = this->lane, row = lane / 4;
    this->template wait_for_staging<0>();
#pragma unroll
    for (int chunk = 0; chunk < G::kRowBlocks * kPerBlock; ++chunk) {
      const int row_block = chunk / kPerBlock, col = chunk % kPerBlock * kCols;
      if (!this->holds(tile, col)) break;
      u8* const buffer = this->staging + chunk % kBuffers * kBytes;
      if (chunk >= kBuffers) this->template wait_for_staging<kBuffers - 1>();
#pragma unroll
      for (int i = 0; i < kCols / 4; i += 2) {
        // Odd rows write the line's second half first, which avoids bank conflicts.
        const float *const left = &acc.values[row_block][col / 2 + i], *const right = left + 8;
        const u32 is_odd = row % 2, cell = (i / 4 * 2 + lane % 4 / 2) ^ row ^ (4 * is_odd);
        const u32 at = Acc::row(i, lane) * 4 * kCols + 16 * cell + lane % 2 * 8;
        const float2 pairs[2] = {{left[0], left[1]}, {right[0], right[1]}};
        *reinterpret_cast<float2*>(buffer + at) = is_odd ? pairs[1] : pairs[0];
        *reinterpret_cast<float2*>(buffer + (at ^ 64)) = is_odd ? pairs[0] : pairs[1];
      }
      ptx::fence_for_async_proxy();
      __syncwarp();
      const int2 first = this->corner(tile, row_block, col);
      if (first.x < tile.m_end && first.y < p.n && ptx::elect_one()) {
        const int2 place = ptx::place(p.out_axes, first.x, tile.group);
        p.accumulate ? ptx::add_box(p.wide_map, buffer, first.y, place)
                     : ptx::store_box(p.wide_map, buffer, first.y, place);
      }
      ptx::commit_stores();
    }
  }
};

}  // namespace dg
