// The scalings of moe_down.cu, whose K runs through several experts. Every weight's scale changes
// from expert to expert, so all are applied in the main loop.
#pragma once

#include "common/fp8.cuh"
#include "gemm/scales/blocks.cuh"
#include "moe/chosen.cuh"

namespace dg {

// The splits of K take turns block by block, so that all start with the prefetched experts.
template <class G>
struct ExpertBlock {
  int expert, block;

  // Of this CTA's block number `own`.
  DG_DEVICE ExpertBlock(const GemmParams& p, u32 own) {
    const u32 index = own * G::kSplitK + blockIdx.x % G::kSplitK;
    expert = ChosenExperts::own()[index / p.k_blocks], block = index % p.k_blocks;
  }
};

// A scale warp's thread serves one block of each scale stage. `Policy` copies the weights' scales.
template <class G, class Policy>
class ChainCopier {
  static constexpr int kPerBlock = 32 * G::kScaleWarps / G::kScaleStageBlocks;

 public:
  DG_DEVICE ChainCopier(const GemmParams& p, const Tile& tile, int, u32 thread)
      : p(p), n(tile.n), block(thread / kPerBlock), index(thread % kPerBlock) {
    // The weights' scales are as cold as the weights.
    if (thread < tile.k.end) Policy::prefetch(p, ExpertBlock<G>(p, thread), n);
  }

  template <class Shared>
  DG_DEVICE void copy(Shared& shared, int left) const {
    if (block >= left) return;
    const ExpertBlock<G> at(p, done + block);
    Policy::template copy_weights<kPerBlock>(p, shared, block, at, n, index);
#pragma unroll 1
    for (int token = index; token < p.m; token += kPerBlock) {
      ptx::copy_word(&shared.a()[block][token], p.a_scale.at(at.expert, token, at.block));
    }
  }

  DG_DEVICE void advance() { done += G::kScaleStageBlocks; }

 private:
  const GemmParams& p;
  const int n, block, index;
  int done = 0;
};

template <class G>
struct ChainBlockScales : BlockScales<G> {
  static_assert(BlockScales<G>::kGranules == 1, "a tile's weights have one scale");
  using Copier = ChainCopier<G, ChainBlockScales>;

  DG_DEVICE static void prefetch(const GemmParams& p, ExpertBlock<G> at, u32 n) {
    ptx::prefetch_line(p.b_scale.at(at.expert, n / kScaleBlock, at.block));
  }

  template <int kThreads>
  DG_DEVICE static void copy_weights(const GemmParams& p, typename BlockScales<G>::Shared& shared,
                                     int block, ExpertBlock<G> at, u32 n, int index) {
    const float* const scale = p.b_scale.at(at.expert, n / kScaleBlock, at.block);
    if (index == 0) ptx::copy_word(shared.b[block], scale);
  }
};

// Each weight row gets a scale for each of a block's kCount slices. With one slice it is the row's
// own, and with four that of 32 values of K.
template <class G, int kCount>
struct ChainSliceScales : ScalingBase {
  static constexpr int kSlices = kCount;
  using Copier = ChainCopier<G, ChainSliceScales>;

  struct Shared : TokenBlocks<G> {
    float b[G::kScaleStageBlocks * kSlices][G::kTileN];
  };

  DG_DEVICE static void prefetch(const GemmParams& p, ExpertBlock<G> at, int n) {
#pragma unroll 1
    for (int row = n; row < n + G::kTileN; row += kSlices > 1 ? G::kWeightRows : 32) {
      ptx::prefetch_line(address_of(p, at, row, 0));
      if (kSlices > 1 && G::kWeightRows == 1) break;
    }
  }

  template <int kThreads>
  DG_DEVICE static void copy_weights(const GemmParams& p, Shared& shared, int block,
                                     ExpertBlock<G> at, int n, int index) {
    const int slice = index % kSlices;
    float* const to = shared.b[block * kSlices + slice];
    if (kSlices > 1 && p.b_scale_is_e8m0) {
#pragma unroll 8
      for (int i = index / kSlices; i < G::kTileN; i += kThreads / kSlices) {
        to[i] = widen_e8m0(*address_of(p, at, n + i, slice));
      }
    } else {
#pragma unroll 2
      for (int i = index / kSlices; i < G::kTileN; i += kThreads / kSlices) {
        ptx::copy_word(to + i, reinterpret_cast<const float*>(address_of(p, at, n + i, slice)));
      }
    }
  }

  struct Fragment {
    using Acc = Accumulators<G>;
    float a[G::kTileM / 4], b[2];

    DG_DEVICE void load(const Shared& shared, int block, int warp, int slice) {
      const float* const row = &shared.b[block * kSlices + slice][Acc::first_row(warp, 0)];
      b[0] = row[Acc::row(0)] * G::Weights::row_factor(0);
      b[1] = row[Acc::row(2)] * G::Weights::row_factor(1);
#pragma unroll
      for (int i = 0; i < G::kTileM / 4; i += 2) {
        const float2 pair = *reinterpret_cast<const float2*>(&shared.a()[block][Acc::col(2 * i)]);
        a[i] = pair.x, a[i + 1] = pair.y;
      }
    }

    DG_DEVICE float promote(int, int v, float product, float sum) const {
      return fmaf(multiply_yielding(product, b[v / 2 % 2]), a[v / 4 * 2 + v % 2], sum);
    }
  };

 private:
  // Reads are clamped to the last row, and to the last slice, whose products are zeros.
  DG_DEVICE static const u8* address_of(const GemmParams& p, ExpertBlock<G> at, int row,
                                        int slice) {
    const Scales& b = p.b_scale;
    const int col = kSlices > 1 ? min(at.block * kSlices + slice, p.scale_cols - 1) : 0;
    const u32 own = u32(min(row, p.n - 1)) / G::kWeightRows;
    const i64 index = at.expert * b.group_stride + own * b.row_stride + col * b.col_stride;
    return reinterpret_cast<const u8*>(b.data) + index * (kSlices > 1 && p.b_scale_is_e8m0 ? 1 : 4);
  }
};

template <class G>
using ChainRowScales = ChainSliceScales<G, 1>;
template <class G>
using ChainNarrowScales = ChainSliceScales<G, G::kTileK / kNarrowBlock>;

}  // namespace dg
