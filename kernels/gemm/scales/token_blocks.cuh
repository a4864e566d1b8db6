// The tokens' side of the scalings in which they have one FP32 scale for each 1x128 block.
//
// Scales can be copied word by word, so any strides work and no layout needs a transposing pass.
#pragma once

#include "gemm/accumulators.cuh"
#include "gemm/storage.cuh"

namespace dg {

template <class G>
struct TokenBlocks {
  static_assert(kScaleBlock % G::kTileK == 0, "a product is promoted with one scale of each token");

  // Padding between the blocks spreads one token's scales over the banks, for row-major sources.
  using Block = float[G::kTileM + 4];
  alignas(16) float tokens[G::kScaleStageBlocks * (G::kTileM + 4) - 4];

  DG_DEVICE Block* a() { return reinterpret_cast<Block*>(tokens); }
  DG_DEVICE const Block* a() const { return reinterpret_cast<const Block*>(tokens); }
  DG_DEVICE void set_token(int block, int token, float scale) { a()[block][token] = scale; }
};

// A scale warp's thread, as it walks along a tile's K. It serves one block of each scale stage,
// and every few tokens. Those past the end keep stale scales, which reach only results that are
// never stored.
template <class G>
class TokenBlockCopier {
 protected:
  static constexpr int kPerBlock = 32 * G::kScaleWarps / G::kScaleStageBlocks;

  const GemmParams& p;
  int block, index;  // its block of the stage, and its number among that block's threads

  DG_DEVICE TokenBlockCopier(const GemmParams& params, const Tile& tile, u32 thread) : p(params) {
    // Neighbouring lanes take neighbouring addresses, whichever way the source lies.
    const bool by_rows = p.a_scale.col_stride < p.a_scale.row_stride;
    block = by_rows ? thread % G::kScaleStageBlocks : thread / kPerBlock;
    index = by_rows ? thread / G::kScaleStageBlocks : thread % kPerBlock;
    by_fours = !G::Loader::kGathers && p.a_scale_is_packed && tile.m % 4 == 0;
    first_token = by_fours ? 4 * index : index;
    tokens = min(G::kTileM, tile.m_end - tile.m) - first_token;
    const int row = tile.m + first_token;
#pragma unroll
    for (int i = 0; i < kGathered; ++i) {
      if constexpr (G::Loader::kGathers) {
        gathered[i] = G::Loader::token_of(p, min(row + i * kPerBlock, tile.m_end - 1));
      }
    }
    a = p.a_scale.at(tile.group, G::Loader::kGathers ? 0 : row, tile.k.first + block);
  }

  // Starts the copies into one stage, where its block exists.
  DG_DEVICE void copy_tokens(TokenBlocks<G>& shared) const {
    float* const scales = &shared.a()[block][first_token];
    if constexpr (G::Loader::kGathers) {
      gather(scales);
    } else if constexpr (G::Loader::kTokensByTma) {
      by_fours ? copy_runs<4>(scales, a) : copy_runs<1>(scales, a);
    }
  }

  DG_DEVICE void advance_tokens() { a += G::kScaleStageBlocks * p.a_scale.col_stride; }

 private:
  static constexpr int kGathered = ceil_div(G::kTileM, kPerBlock);

  const float* a;
  int first_token, tokens;
  int gathered[kGathered];  // its rows' tokens, if the loader gathers
  bool by_fours;

  DG_DEVICE void gather(float* to) const {
    static_assert(G::kTileM % kPerBlock == 0, "each thread has as many tokens");
    const int row_bytes = 4 * int(p.a_scale.row_stride);
#pragma unroll
    for (int i = 0; i < kGathered; ++i) {
      const u8* const from = ptx::row_address(a, gathered[i], row_bytes);
      ptx::copy_word(to + i * kPerBlock, reinterpret_cast<const float*>(from));
    }
  }

  template <int kRun>
  DG_DEVICE void copy_runs(float* to, const float* from) const {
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

}  // namespace dg
