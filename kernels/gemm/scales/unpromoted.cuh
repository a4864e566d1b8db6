// The scaling with no promotion: the tensor cores sum all of K. Each row of `b` has one FP32 scale,
// and so has each token that is FP8. An FP16 token has one if it was widened from FP8, and else
// `a_scale` is null. They are applied after the main loop.
#pragma once

#include "gemm/accumulators.cuh"
#include "gemm/storage.cuh"

namespace dg {

template <class G>
struct UnpromotedScales : ScalingBase {
  static_assert(G::kSwap, "a thread holds two rows of weights");
  static constexpr bool kPromotes = false, kScalesAtEnd = true;
  static constexpr bool kIsFp8 = G::kTokenBytes == 1;
  static constexpr bool kScalesTokens = kIsFp8 || (G::kHasFp16Tokens && !G::kGated);

  struct Shared {
    alignas(16) float rows[G::kTileN + kScalesTokens * G::kTileM];  // and then the tokens

    DG_DEVICE const float* tokens() const { return rows + G::kTileN; }
  };

  // Tokens past the end keep stale scales, which reach only results that are never stored.
  class Copier {
    static constexpr int kThreads = 32 * G::kScaleWarps;

   public:
    DG_DEVICE Copier(const GemmParams& params, const Tile& tile, int expert, u32 thread)
        : p(params), tile(tile), expert(expert), first(thread) {
      if (16 * first < G::kTileN) ptx::prefetch_line(scale_of(16 * first));
    }

    DG_DEVICE void copy(Shared& shared, int) const {
#pragma unroll 1
      for (int i = first; i < G::kTileN; i += kThreads) ptx::copy_word(shared.rows + i, scale_of(i));
      const int tokens = kScalesTokens * min(G::kTileM, tile.m_end - tile.m);
#pragma unroll 1
      for (int i = first; i < tokens; i += kThreads) {
        int row = tile.m + i;
        if constexpr (G::Loader::kGathers) row = G::Loader::token_of(p, row);
        if (G::kHasFp16Tokens && !p.a_scale.data) {
          shared.rows[G::kTileN + i] = 1.0f;
        } else {
          ptx::copy_word(shared.rows + G::kTileN + i, p.a_scale.at(tile.group, row, 0));
        }
      }
    }

    DG_DEVICE void advance() {}

   private:
    const GemmParams& p;
    const Tile& tile;
    const int expert, first;

    DG_DEVICE const float* scale_of(int offset) const {
      return p.b_scale.at(expert, G::clamped_row(p, tile.n, offset), 0);
    }
  };

  using Fragment = Nothing;

  template <int kValues>
  DG_DEVICE static void apply(const Shared& shared, const float (&sums)[G::kRowBlocks][kValues],
                              Accumulators<G>& acc, int warp) {
    const u32 lane = ptx::fresh_lane();
    float of_rows[G::kRowBlocks][2];
#pragma unroll
    for (int i = 0; i < 2 * G::kRowBlocks; ++i) {
      const int row = acc.first_row(warp, i / 2) + acc.row(2 * (i % 2), lane);
      of_rows[i / 2][i % 2] = shared.rows[row] * G::Weights::row_factor(i % 2);
    }
#pragma unroll
    for (int i = 0; i < kValues; i += 4) {
      const float* const of_tokens = shared.tokens() + acc.col(i, lane);
      const float2 pair = kScalesTokens ? *reinterpret_cast<const float2*>(of_tokens) : float2{};
#pragma unroll
      for (int v = 0; v < 4 * G::kRowBlocks; ++v) {
        const float of_token = v % 2 ? pair.y : pair.x, of_row = of_rows[v / 4][v / 2 % 2];
        // FP16's sums are the largest, so there the row's small scale comes first.
        const float value = __fmul_rn(sums[v / 4][i + v % 4], kIsFp8 ? of_token : of_row);
        acc.values[v / 4][i + v % 4] =
            kScalesTokens ? __fmul_rn(value, kIsFp8 ? of_row : of_token) : value;
      }
    }
  }
};

}  // namespace dg
