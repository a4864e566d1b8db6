// The scaling with one FP32 scale for each 1x128 block of `a`, and one for each row of `b`.
//
// The main loop promotes with the tokens' scales alone. The weights' are applied after it.
#pragma once

#include "gemm/scales/token_blocks.cuh"

namespace dg {

template <class G>
struct BlockAndRowScales : ScalingBase {
  using Acc = Accumulators<G>;
  static constexpr bool kScalesAtEnd = true, kReadsAhead = !G::kSwap;
  // A thread's tokens in one product, and those whose scales it reads before the product ends.
  static constexpr int kTokens = G::kSwap ? G::kWgmmaCols / 4 : 2;
  static constexpr int kEarly = smaller(kTokens, G::kEarlyScales);
  static constexpr bool kReadsLate = kEarly < kTokens;

  struct Shared : TokenBlocks<G> {
    float b[G::kTileN];  // the two of each pair are swapped, as the bias is
  };

  class Copier : TokenBlockCopier<G> {
    static constexpr int kThreads = 32 * G::kScaleWarps;
    using Base = TokenBlockCopier<G>;
    using Base::p;

   public:
    DG_DEVICE Copier(const GemmParams& p, const Tile& tile, int expert, u32 thread)
        : Base(p, tile, thread), n(tile.n), expert(expert) {
      // The weights' scales are as cold as the weights.
      if (16 * thread < G::kTileN) ptx::prefetch_line(scale_of(16 * thread));
    }

    DG_DEVICE void copy(Shared& shared, int left) const {
      if (this->block < left) this->copy_tokens(shared);
      if (left > G::kScaleStageBlocks) return;
#pragma unroll 1
      for (int i = threadIdx.x % kThreads; i < G::kTileN; i += kThreads) {
        ptx::copy_word(&shared.b[i ^ 1], scale_of(i));
      }
    }

    DG_DEVICE void advance() { this->advance_tokens(); }

   private:
    const int n, expert;

    DG_DEVICE const float* scale_of(int offset) const {
      return p.b_scale.at(expert, G::clamped_row(p, n, offset), 0);
    }
  };

  struct Fragment {
    float a[kEarly + 1];
    const float* first;  // of the tokens, where they are wgmma's columns

    DG_DEVICE void load(const Shared& shared, int block, int warp, int step) {
      if constexpr (G::kSwap) {
        first = &shared.a()[block][step % G::kColParts * G::kWgmmaCols + Acc::col(0)];
#pragma unroll
        for (int i = 0; i < kEarly; i += 2) {
          const float2 pair = pair_at(i);
          a[i] = pair.x, a[i + 1] = pair.y;
        }
      } else {
        const float* const row = &shared.a()[block][Acc::first_row(warp, step / G::kColParts)];
        a[0] = row[Acc::row(0)], a[1] = row[Acc::row(2)];
      }
    }

    DG_DEVICE float promote(int, int v, float product, float sum) const {
      const int i = G::kSwap ? v / 4 * 2 + v % 2 : v / 2 % 2;
      const float scale = i < kEarly ? a[i] : i % 2 ? pair_at(i - 1).y : pair_at(i).x;
      return fmaf(product, scale, sum);
    }

    DG_DEVICE float2 pair_at(int i) const {
      return *reinterpret_cast<const float2*>(first + 4 * i);
    }
  };

  DG_DEVICE static void apply(const Shared& shared, Acc& acc, int warp) {
    const u32 lane = ptx::fresh_lane();
#pragma unroll
    for (int r = 0; r < G::kRowBlocks; ++r) {
#pragma unroll
      for (int i = 0; i < G::kCols / 2; ++i) {
        const int row = acc.first_row(warp, r) + acc.row(i, lane);
        const float scale = shared.b[G::kSwap ? row ^ 1 : acc.col(i ^ 1, lane)];
        acc.values[r][i] = __fmul_rn(acc.values[r][i], scale);
      }
    }
  }
};

}  // namespace dg
