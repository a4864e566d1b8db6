// The scaling with one FP32 scale for each 1x128 block of `a` and each 128x128 block of `b`.
#pragma once

#include "gemm/scales/token_blocks.cuh"

namespace dg {

template <class G>
struct BlockScales : ScalingBase {
  // Scales are read a step early, unless they are a swapped tile's, which take many registers.
  static constexpr bool kReadsAhead = !G::kSwap;

  // A granule is a run of a tile's weights that shares one scale wherever the tile starts. Tiles
  // start on multiples of kTileN, so its length is the largest power of two that divides kTileN.
  // An up projection starts where its gate ends, which the host lets be any multiple of a granule.
  static constexpr int kGranule =
      G::kGated ? (G::kSwap ? 16 : 64) : smaller(G::kTileN & -G::kTileN, kScaleBlock);
  static constexpr int kGranules = G::kTileN / kGranule;

  struct Shared : TokenBlocks<G> {
    float b[G::kScaleStageBlocks][ceil_div(kGranules, 4) * 4];
  };

  // Beside its tokens, a thread serves one granule of the weights. Its reads are clamped to the
  // last row, whose copies reach only results that are never stored.
  class Copier : TokenBlockCopier<G> {
    using Base = TokenBlockCopier<G>;
    using Base::block, Base::index, Base::p;
    static_assert(kGranules <= Base::kPerBlock, "each granule needs a thread");

   public:
    DG_DEVICE Copier(const GemmParams& p, const Tile& tile, int expert, u32 thread)
        : Base(p, tile, thread) {
      const u32 weight = G::clamped_row(p, tile.n, index * kGranule);
      b = p.b_scale.at(expert, weight / kScaleBlock, tile.k.first + block);
      // The weights' scales are as cold as the weights.
      if (index < kGranules && block < tile.k.blocks()) ptx::prefetch_line(b);
    }

    DG_DEVICE void copy(Shared& shared, int left) const {
      if (block < left) {
        if (index < kGranules) ptx::copy_word(&shared.b[block][index], b);
        this->copy_tokens(shared);
      }
    }

    DG_DEVICE void advance() {
      this->advance_tokens();
      b += G::kScaleStageBlocks * p.b_scale.col_stride;
    }

   private:
    const float* b;
  };

  // A math thread's scales for one step, which is one product of 64 rows by kWgmmaCols.
  struct Fragment {
    static constexpr int kValues = G::kWgmmaCols / 2;
    float a[G::kSwap ? kValues / 2 : 2], b[G::kSwap ? 1 : kGranules];

    DG_DEVICE void load(const Shared& shared, int block, int warp, int step) {
      using Acc = Accumulators<G>;
      const int row = Acc::first_row(warp, step / G::kColParts);
      if constexpr (G::kSwap) {
        b[0] = shared.b[block][u32(row) / kGranule];
#pragma unroll
        for (int v = 0; v < kValues; v += 4) {
          const int col = Acc::col(step % G::kColParts * kValues + v);
          const float2 pair = *reinterpret_cast<const float2*>(&shared.a()[block][col]);
          a[v / 2] = pair.x, a[v / 2 + 1] = pair.y;
        }
      } else {
        a[0] = shared.a()[block][row + Acc::row(0)];
        a[1] = shared.a()[block][row + Acc::row(2)];
        // The compiler drops the granules that this step does not touch.
#pragma unroll
        for (int i = 0; i < kGranules; ++i) b[i] = shared.b[block][i];
      }
    }

    // Adds the product's value `v` to its accumulator.
    DG_DEVICE float promote(int step, int v, float product, float sum) const {
      return fmaf(product, of(step, v), sum);
    }

    DG_DEVICE float of(int step, int v) const {
      if constexpr (G::kSwap) {
        return a[v / 4 * 2 + v % 2] * b[0];
      } else {
        const int col = step % G::kColParts * G::kWgmmaCols + 8 * (v / 4);
        // A gate starts on a block.
        return a[v / 2 % 2] * b[G::kGated && col < kScaleBlock ? 0 : col / kGranule];
      }
    }
  };
};

}  // namespace dg
