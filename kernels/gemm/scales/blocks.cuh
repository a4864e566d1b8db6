// The scaling with one FP32 scale for each 1x128 block of `a` and each 128x128 block of `b`.
//
// Scales can be copied word by word, so any strides work and no layout needs a transposing pass.
#pragma once

#include "gemm/accumulators.cuh"
#include "gemm/params.cuh"
#include "gemm/storage.cuh"

namespace dg {

template <class G>
struct BlockScales : ScalingBase {
  static_assert(kScaleBlock == G::kTileK, "a product is promoted with one scale of each operand");

  // Scales are read a step early, unless they are a swapped tile's, which take many registers.
  static constexpr bool kReadsAhead = !G::kSwap;

  // A granule is a run of a tile's weights that shares one scale wherever the tile starts. Tiles
  // start on multiples of kTileN, so its length is the largest power of two that divides kTileN.
  // An up projection starts where its gate ends, which the host lets be any multiple of a granule.
  static constexpr int kGranule =
      G::kGated ? (G::kSwap ? 16 : 64) : smaller(G::kTileN & -G::kTileN, kScaleBlock);
  static constexpr int kGranules = G::kTileN / kGranule;

  // What a scale stage holds.
  struct Shared {
    // Padding between the blocks spreads one token's scales over the banks, for row-major sources.
    using Block = float[G::kTileM + 4];
    alignas(16) float tokens[G::kScaleStageBlocks * (G::kTileM + 4) - 4];
    float b[G::kScaleStageBlocks][ceil_div(kGranules, 4) * 4];

    DG_DEVICE Block* a() { return reinterpret_cast<Block*>(tokens); }
    DG_DEVICE const Block* a() const { return reinterpret_cast<const Block*>(tokens); }
  };

  // A scale warp's thread, as it walks along a tile's K. It serves one block of each scale stage:
  // one granule of the weights, and every few tokens.
  //
  // Reads of B's scales are clamped to the last row, and tokens past the end keep stale scales.
  // Both reach only results that are never stored.
  class Copier {
    static constexpr int kPerBlock = 32 * G::kScaleWarps / G::kScaleStageBlocks;
    static_assert(kGranules <= kPerBlock, "each granule needs a thread");
    static constexpr int kGathered = ceil_div(G::kTileM, kPerBlock);

   public:
    DG_DEVICE Copier(const GemmParams& params, const Tile& tile, int expert, u32 thread)
        : p(params) {
      // Neighbouring lanes take neighbouring addresses, whichever way the source lies.
      const bool by_rows = p.a_scale.col_stride < p.a_scale.row_stride;
      block = by_rows ? thread % G::kScaleStageBlocks : thread / kPerBlock;
      index = by_rows ? thread / G::kScaleStageBlocks : thread % kPerBlock;
      by_fours = !G::Loader::kGathers && p.a_scale_is_packed && tile.m % 4 == 0;
      const int first_block = tile.k.first + block;
      first_token = by_fours ? 4 * index : index;
      tokens = min(G::kTileM, tile.m_end - tile.m) - first_token;
      const int weight = min(G::weight_row(p.n, tile.n, index * kGranule), p.n - 1);
      const int row = tile.m + first_token;
#pragma unroll
      for (int i = 0; i < kGathered; ++i) {
        if constexpr (G::Loader::kGathers) {
          gathered[i] = G::Loader::token_of(p, min(row + i * kPerBlock, tile.m_end - 1));
        }
      }
      a = p.a_scale.at(tile.group, G::Loader::kGathers ? 0 : row, first_block);
      b = p.b_scale.at(expert, u32(weight) / kScaleBlock, first_block);
      // The weights' scales are as cold as the weights.
      if (index < kGranules && block < tile.k.blocks()) ptx::prefetch_line(b);
    }

    // Starts the copies into one stage. The tile has `left` blocks to go.
    DG_DEVICE void copy(Shared& shared, int left) const {
      if (block < left) {
        if (index < kGranules) ptx::copy_word(&shared.b[block][index], b);
        float* const scales = &shared.a()[block][first_token];
        if constexpr (G::Loader::kGathers) {
          gather_tokens(scales);
        } else if constexpr (G::Loader::kTokensByTma) {
          by_fours ? copy_tokens<4>(scales, a) : copy_tokens<1>(scales, a);
        }
      }
    }

    DG_DEVICE void advance() {
      a += G::kScaleStageBlocks * p.a_scale.col_stride;
      b += G::kScaleStageBlocks * p.b_scale.col_stride;
    }

   private:
    const GemmParams& p;
    const float *a, *b;
    int block, index;  // its block of the stage, and its number among that block's threads
    int first_token, tokens;
    int gathered[kGathered];  // its rows' tokens, if the loader gathers
    bool by_fours;

    DG_DEVICE void gather_tokens(float* to) const {
      const int row_bytes = 4 * int(p.a_scale.row_stride);
#pragma unroll
      for (int i = 0; i < kGathered; ++i) {
        const u8* const from = ptx::row_address(a, gathered[i], row_bytes);
        ptx::copy_word(to + i * kPerBlock, reinterpret_cast<const float*>(from));
      }
    }

    template <int kRun>
    DG_DEVICE void copy_tokens(float* to, const float* from) const {
      constexpr int kStep = kRun * kPerBlock;
      int token = 0;
#pragma unroll(kRun)
      for (; token < G::kTileM && token + kRun <= tokens; token += kStep) {
        if constexpr (kRun == 4) {
          ptx::copy_four_words(to + token, from + token);
        } else {
          ptx::copy_word(to + token, from);
          from += kStep * p.a_scale.row_stride;
        }
      }
      // The last run may be short, and the tensor may end with it.
#pragma unroll 1
      for (; kRun > 1 && token < tokens; ++token) ptx::copy_word(to + token, from + token);
    }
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
