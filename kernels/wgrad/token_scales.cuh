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
#pragma unroll 1
      for (int block = 0; block < min(left, G::kScaleStageBlocks); ++block) {
#pragma unroll
        for (u32 i = thread; i - thread < G::kTileM; i += kThreads) {
          const int row = min(tile.m + int(i), p.m - 1);
          ptx::copy_word(&shared.a[block][i], p.a_scale.at(0, row, first + block));
        }
#pragma unroll
        for (u32 i = 0; i < G::kTileN; i += kThreads) {
          const int row = min(tile.n + int(i + thread), p.n - 1);
          float* const to = &shared.b[block][i + (Accumulators<G>::place_of(thread) ^ 1)];
          ptx::copy_word(to, p.b_scale.at(0, row, first + block));
        }
      }
      if (thread == 0 && first == tile.k.first) {
        const auto [start, end] = p.tokens_of(tile.group);
        shared.head = start % kTileK, shared.tail = end < p.k ? end % kTileK : 0;
      }
    }

    DG_DEVICE void advance() { first += G::kScaleStageBlocks; }

   private:
    static_assert(G::kTileM % kThreads == 0 && G::kTileN % kThreads == 0, "no thread is idle");
    const WgradParams& p;
    const Tile& tile;
    const u32 thread;
    int first;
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
      const float scale = v / 4 % 2 ? (v % 2 ? four.z : four.w) : (v % 2 ? four.x : four.y);
      return fmaf(__fmul_rn(product, scale), a[v / 2 % 2], sum);
    }
  };
};

}  // namespace dg
