// The recipe with one FP32 scale for each 1x128 block of either operand.
//
// No two values share a factor, so each takes two instructions to promote. A group may start and
// end inside a block, where the other groups' values of `a` are made zeros.
#pragma once

#include "gemm/accumulators.cuh"
#include "gemm/storage.cuh"
#include "wgrad/k_groups.cuh"

namespace dg {

template <class G>
struct TokenScales {
  static_assert(!G::kSwap && G::kWgmmaCols % 16 == 0, "scales are read for 16 columns at a time");
  static constexpr int kSlices = 1;
  static constexpr bool kScalesAtEnd = false, kReadsAhead = false, kHasEdges = true;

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
        shared.head = start % kTileK, shared.tail = end < p.k ? end % kTileK : 0;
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
      const float* const a = p.a_scale.at(0, 0, first + block) + min(tile.m + 4 * thread, p.m - 4);
      const float* const b = p.b_scale.at(0, 0, first + block) + min(tile.n + 2 * thread, p.n - 2);
      float* const pair = &shared.b[block][Accumulators<G>::place_of(2 * thread)];
      if (4 * thread < G::kTileM) ptx::copy_four_words(&shared.a[block][4 * thread], a);
      if (2 * thread < G::kTileN) ptx::copy_two_words(pair, b);
    }

    DG_DEVICE void copy_words(Shared& shared, int block) const {
#pragma unroll 1
      for (int i = thread; i < G::kTileM; i += kThreads) {
        const int row = min(tile.m + i, p.m - 1);
        ptx::copy_word(&shared.a[block][i], p.a_scale.at(0, row, first + block));
      }
#pragma unroll 1
      for (int i = thread; i < G::kTileN; i += kThreads) {
        float* const to = &shared.b[block][Accumulators<G>::place_of(i)];
        ptx::copy_word(to, p.b_scale.at(0, min(tile.n + i, p.n - 1), first + block));
      }
    }
  };

  // By a whole warpgroup: in its rows of `a`, only the values from `start` up to `end` stay.
  DG_DEVICE static void keep_only(Stage<G>& stage, int warp, int start, int end) {
    const u32 lane = ptx::fresh_lane();
#pragma unroll 1
    for (int i = 0; i < 4 * G::kRowBlocks; ++i) {
      const u32 row = Accumulators<G>::first_row(warp, i / 4) + i % 4 * 4 + lane / 8;
      uint4& cell = reinterpret_cast<uint4*>(stage.a[row])[lane % 8 ^ row % 8];  // swizzled
      const auto kept = [&](int word) {
        const auto below = [](int bytes) { return __funnelshift_lc(~0u, 0, max(8 * bytes, 0)); };
        const int at = lane % 8 * 16 + 4 * word;
        return below(end - at) & ~below(start - at);
      };
      const uint4 old = cell;
      cell = make_uint4(old.x & kept(0), old.y & kept(1), old.z & kept(2), old.w & kept(3));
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
