// The scaling with one FP32 scale for each row of either operand. One scale for a whole tensor is a
// row stride of 0.
//
// No scale changes along K, so a tile has one scale stage, which is applied after its main loop.
#pragma once

#include "gemm/accumulators.cuh"
#include "gemm/params.cuh"
#include "gemm/storage.cuh"

namespace dg {

template <class G>
struct RowScales : ScalingBase {
  static constexpr bool kScalesAtEnd = true;

  struct Shared {
    alignas(16) float a[G::kTileM];
    float b[G::kTileN];
  };

  // Rows past an operand's end keep stale scales, which reach only results that are never stored.
  class Copier {
    static constexpr int kThreads = 32 * G::kScaleWarps;

   public:
    DG_DEVICE Copier(const GemmParams& params, const Tile& tile, int expert, u32 thread)
        : p(params), first(thread), tokens(min(G::kTileM, tile.m_end - tile.m)),
          weights(min(G::kTileN, p.n - tile.n)), a(p.a_scale.at(tile.group, tile.m, 0)),
          b(p.b_scale.at(expert, tile.n, 0)) {
      if (first < weights) ptx::prefetch_line(b + first * p.b_scale.row_stride);
    }

    DG_DEVICE void copy(Shared& shared, int) const {
      copy_rows(shared.a, a, p.a_scale.row_stride, tokens);
      copy_rows(shared.b, b, p.b_scale.row_stride, weights);
    }

    DG_DEVICE void advance() {}

   private:
    const GemmParams& p;
    const int first, tokens, weights;
    const float *const a, *const b;

    DG_DEVICE void copy_rows(float* to, const float* from, i64 stride, int rows) const {
#pragma unroll 1
      for (int row = first; row < rows; row += kThreads) {
        ptx::copy_word(to + row, from + row * stride);
      }
    }
  };

  struct Fragment {
    DG_DEVICE void load(const Shared&, int, int, int) {}
    DG_DEVICE float promote(int, int, float product, float sum) const { return sum + product; }
  };

  DG_DEVICE static void apply(const Shared& shared, Accumulators<G>& acc, int warp) {
    const u32 lane = ptx::fresh_lane();
    const float* const rows = G::kSwap ? shared.b : shared.a;
    const float* const cols = G::kSwap ? shared.a : shared.b;
#pragma unroll
    for (int r = 0; r < G::kRowBlocks; ++r) {
      const float* const row = rows + acc.first_row(warp, r) + acc.row(0, lane);
      const float of_rows[2] = {row[0], row[8]};
#pragma unroll
      for (int i = 0; i < G::kCols / 2; i += 4) {
        const float2 pair = *reinterpret_cast<const float2*>(cols + acc.col(i, lane));
#pragma unroll
        for (int v = 0; v < 4; ++v) {
          float& value = acc.values[r][i + v];
          // The weight's comes first in either orientation, so that both give the same bits.
          const float of_row = of_rows[v / 2], of_col = v % 2 ? pair.y : pair.x;
          value = __fmul_rn(value * (G::kSwap ? of_row : of_col), G::kSwap ? of_col : of_row);
        }
      }
    }
  }
};

}  // namespace dg
