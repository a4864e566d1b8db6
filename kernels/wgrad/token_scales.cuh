// The scaling with one FP32 scale for each 1x128 block of either operand.
//
// No two values share a factor, so each takes two instructions to promote. A group may start and
// end inside a block, where the other groups' values must count for nothing. Scales with a group
// stride give each group its own in such a block.
#pragma once

#include "gemm/accumulators.cuh"
#include "gemm/storage.cuh"
#include "wgrad/k_groups.cuh"

namespace dg {

template <class G>
struct TokenScales : ScalingBase {
  static_assert(!G::kSwap && G::kWgmmaCols % 16 == 0, "scales are read for 16 columns at a time");
  static constexpr bool kHasEdges = true;

  struct Shared {
    alignas(16) float a[G::kScaleStageBlocks][G::kTileM];
    float b[G::kScaleStageBlocks][G::kTileN];
    int head, tail;  // where the group starts in its first block, and ends in its last, or else 0
  };

  // Reads are clamped to the last row, whose copies reach only results that are never stored.
  class Copier {
    static constexpr int kThreads = 32 * G::kScaleWarps;

   public:
    DG_DEVICE Copier(const GemmParams& params, const Tile& tile, int, u32 thread)
        : p(G::all_of(params)), tile(tile), thread(thread), first(tile.k.first) {}

    DG_DEVICE void copy(Shared& shared, int left) const {
      const int blocks = min(left, G::kScaleStageBlocks);
      if (p.scales_are_packed()) {
#pragma unroll
        for (int block = 0; block < G::kScaleStageBlocks; ++block) {
          if (block < blocks) copy_packed(shared, block);
        }
      } else {
#pragma unroll 1
        for (int block = 0; block < blocks; ++block) copy_words(shared, block);
      }
      if (thread == 0 && first == tile.k.first) {
        const auto [start, end] = p.tokens_of(tile.group);
        shared.head = start % G::kTileK, shared.tail = end < p.k ? end % G::kTileK : 0;
      }
    }

    DG_DEVICE void advance() { first += G::kScaleStageBlocks; }

   private:
    static_assert(G::kTileM <= 4 * kThreads && G::kTileN <= 2 * kThreads, "a packed copy each");
    const WgradParams& p;
    const Tile& tile;
    const u32 thread;
    int first;

    DG_DEVICE void copy_packed(Shared& shared, int block) const {
      const int row = min(tile.m + 4 * thread, p.m - 4), col = min(tile.n + 2 * thread, p.n - 2);
      const float* const a = p.a_scale.at(tile.group, 0, first + block) + row;
      const float* const b = p.b_scale.at(tile.group, 0, first + block) + col;
      float* const pair = &shared.b[block][Accumulators<G>::place_of(2 * thread)];
      if (4 * thread < G::kTileM) ptx::copy_four_words(&shared.a[block][4 * thread], a);
      if (2 * thread < G::kTileN) ptx::copy_two_words(pair, b);
    }

    DG_DEVICE void copy_words(Shared& shared, int block) const {
#pragma unroll 1
      for (int i = thread; i < G::kTileM; i += kThreads) {
        const int row = min(tile.m + i, p.m - 1);
        ptx::copy_word(&shared.a[block][i], p.a_scale.at(tile.group, row, first + block));
      }
#pragma unroll 1
      for (int i = thread; i < G::kTileN; i += kThreads) {
        float* const to = &shared.b[block][Accumulators<G>::place_of(i)];
        ptx::copy_word(to, p.b_scale.at(tile.group, min(tile.n + i, p.n - 1), first + block));
      }
    }
  };

  // A whole warpgroup takes the stage's tokens from `start` up to `end` out of its product, with a
  // row of either operand for each thread. Its own rows of `a` get zeros there. That leaves only a
  // NaN in `b` to reach the result, and the warpgroups share `b`, so they clear it atomically.
  DG_DEVICE static void leave_out(Stage<G>& stage, int warp, int start, int end) {
    static_assert(G::kRowBlocks <= 2 && G::kTileN <= 128, "a row for each thread");
    const u32 lane = ptx::fresh_lane(), b_row = (warp % 4 * 32 + lane) % G::kTileN;
    const u32 a_row = Accumulators<G>::first_row(warp, lane / 16 % G::kRowBlocks) + lane % 16;
#pragma unroll 1
    for (int first = start & -16; first < end; first += 16) {
      const u32 offset = first ^ lane % 8 * 16;  // swizzled
      uint4& cell = *reinterpret_cast<uint4*>(stage.a[a_row] + offset);
      u32* const others = reinterpret_cast<u32*>(stage.b[b_row] + offset);
      const uint4 of_b = *reinterpret_cast<uint4*>(others);
      const u32 words[4] = {of_b.x, of_b.y, of_b.z, of_b.w};
      u32 kept[4], nans = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto below = [](int bytes) { return __funnelshift_lc(~0u, 0, max(8 * bytes, 0)); };
        kept[i] = below(start - first - 4 * i) | ~below(end - first - 4 * i);
        nans |= (words[i] & 0x7f7f7f7f & ~kept[i]) + 0x01010101;
      }
      if (lane < 16 * G::kRowBlocks) {
        const uint4 old = cell;
        cell = make_uint4(old.x & kept[0], old.y & kept[1], old.z & kept[2], old.w & kept[3]);
      }
      if (__any_sync(kAllLanes, nans & 0x80808080)) {
#pragma unroll
        for (int i = 0; i < 4; ++i) atomicAnd(others + i, kept[i]);
      }
    }
    ptx::fence_for_async_proxy();
    asm volatile("barrier.sync %0, 128;" ::"r"(2 + warp / 4) : "memory");
  }

  struct Fragment {
    float a[2];
    float4 b[G::kWgmmaCols / 16];

    DG_DEVICE void load(const Shared& shared, int block, int warp, int step) {
      using Acc = Accumulators<G>;
      const int row = Acc::first_row(warp, step / G::kColParts);
      a[0] = shared.a[block][row + Acc::row(0)], a[1] = shared.a[block][row + Acc::row(2)];
      if (G::kColParts == 1 && step > 0) return;  // the same columns again
      const float* const part = &shared.b[block][step % G::kColParts * G::kWgmmaCols];
#pragma unroll
      for (int i = 0; i < G::kWgmmaCols / 16; ++i) {
        b[i] = reinterpret_cast<const float4*>(part)[4 * i + ptx::lane() % 4];
      }
    }

    DG_DEVICE float promote(int, int v, float product, float sum) const {
      const float4 four = b[v / 8];
      const float scale = v / 4 % 2 ? (v % 2 ? four.w : four.z) : (v % 2 ? four.y : four.x);
      return fmaf(multiply_yielding(product, a[v / 2 % 2]), scale, sum);
    }
  };
};

}  // namespace dg
