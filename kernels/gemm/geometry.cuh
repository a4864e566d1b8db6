// The sizes that follow from a config, and a CTA's position in its cluster.
//
// `m` counts tokens and `n` counts rows of the weights. `rows` and `cols` are wgmma's own sides:
// rows are tokens and cols are weights, or the reverse when the operands are swapped.
#pragma once

#include "gemm/policies.cuh"

namespace dg {

// A token's part of a stage is one line of TMA's swizzle, and four wgmma instructions. The
// config's kTileK is the values in it, which are one block of K.
constexpr int kLineBytes = 128;
constexpr int kAllBlocks = 1 << 24;  // of the longest K

template <class Config>
struct Geometry : Config {
  using C = Config;
  static constexpr int kTokenBytes = kLineBytes / C::kTileK;  // of one value
  // Where a value has two bytes.
  static constexpr FloatType kTokenType = C::kHasFp16Tokens ? FloatType::kFp16 : FloatType::kBf16;
  static constexpr int kRows = C::kSwap ? C::kTileN : C::kTileM;
  static constexpr int kCols = C::kSwap ? C::kTileM : C::kTileN;
  static constexpr int kRowBlocks = kRows / (64 * C::kWarpgroups);  // for each warpgroup
  static constexpr int kColParts = kCols / C::kWgmmaCols;
  static constexpr int kAccumulators = kRowBlocks * kCols / 2;  // of one thread

  // With kGated, the weights are a gate's rows and then as many of an up projection. A tile takes
  // one scale block of each, and every thread holds both values of its results.
  static constexpr bool kRowsAlternate = (C::kGated && C::kSwap) || C::kRowSubtiles;
  // From a warpgroup's first row to that of the next warpgroup, and to its own next row block.
  static constexpr int kWarpgroupStep = kRowsAlternate ? 64 : 64 * kRowBlocks;
  // Widened rows can be any, so there a warp takes neighbours, and stores longer runs.
  static constexpr int kWarpStep = C::kIsPacked && !kRowsAlternate ? 16 * kRowBlocks : 16;
  static constexpr int kRowBlockStep =
      kRowsAlternate ? 64 * C::kWarpgroups : C::kIsPacked ? 16 : 64;

  // With kSubtiles, a tile is two wgmma instructions wide. Where the last wave would leave most SMs
  // idle, two CTAs then take one of those subtiles each. The result's bits stay the same. A gated
  // tile cannot be cut so, and its subtiles are the rows of either warpgroup. With kRowSubtiles, a
  // subtile is just a tile of half the rows, which are each warpgroup's first row block.
  static constexpr int kSubtileN = C::kTileN / 2;

  // The CTAs that share a tile of an operand each load a slice of it and multicast that. A TMA box
  // of weights is at most one subtile, or the gate's part of a tile.
  static constexpr int kSliceM = C::kTileM / C::kClusterN, kSliceN = C::kTileN / C::kClusterM;
  static constexpr int kBoxesN = C::kSubtiles || C::kGated ? 2 / C::kClusterM : 1;
  static constexpr int kBoxN = kSliceN / kBoxesN;

  static constexpr int kMathWarps = 4 * C::kWarpgroups;
  static constexpr int kScaleWarps = 2;
  static constexpr int kThreads = 128 * (C::kWarpgroups + 1);

  static constexpr int kClusterTileM = C::kTileM * C::kClusterM;
  static constexpr int kClusterTileN = C::kTileN * C::kClusterN;
  static constexpr int kMulticast = C::kClusterM * C::kClusterN;
  static constexpr int kClusterSize = kMulticast * C::kSplitK;
  // With K split, math warp w of split w % kSplitK adds up and stores that warp's values.
  static constexpr int kStoringWarps = ceil_div(kMathWarps, C::kSplitK);

  static_assert(kRowBlocks * 64 * C::kWarpgroups == kRows, "wgmma has 64 rows");
  static_assert(kColParts * C::kWgmmaCols == kCols && C::kWgmmaCols % 8 == 0,
                "wgmma's width is a multiple of 8");
  static_assert(C::kTileM <= 256 && C::kTileN <= 256, "a TMA box has at most 256 rows");
  static_assert(C::kTileM % (8 * C::kClusterN) == 0 && C::kTileN % (8 * C::kClusterM) == 0,
                "each CTA multicasts whole swizzle atoms of 8 rows");
  static_assert(C::kTileN % 16 == 0, "the epilogue stores 16 weights at a time");
  static_assert(kCols % 16 == 0 || kCols == 8, "and 16 tokens, or the only 8");
  static_assert(!C::kSubtiles || (!C::kSwap && kColParts == 2 && kRowBlocks == 1 &&
                                  kSubtileN % C::kChunkCols == 0 && C::kClusterM <= 2),
                "a subtile is one product, whole chunks of results, and one box of weights");
  static_assert(!C::kGated || (C::kTileN == 2 * kScaleBlock && kRowBlocks == 1 + C::kSwap &&
                               C::kClusterM <= 2 && C::kClusterN == 1),
                "a thread holds a gate and its up value, and a CTA a whole block of results");
  static_assert(kClusterSize <= 8, "larger clusters are not portable");

  // The row of `b` that lies `offset` into the tile that starts at `n`.
  DG_DEVICE static int weight_row(const GemmParams& p, int n, int offset) {
    if constexpr (!C::kGated) return n + offset;
    return n / 2 + u32(offset) % kScaleBlock + u32(offset) / kScaleBlock * (p.has_gate * p.n / 2);
  }

  // The same, but never past the last row.
  DG_DEVICE static int clamped_row(const GemmParams& p, int n, int offset) {
    return min(weight_row(p, n, offset), (C::kGated && !p.has_gate ? p.n / 2 : p.n) - 1);
  }

  // The rows of `b` from there to the end, or to the end of a gated kernel's half.
  DG_DEVICE static int rows_from(int rows, int n, int offset) {
    return C::kGated ? (rows - n) / 2 : rows - n - offset;
  }

  // The rows of `b` that a tile multiplies.
  DG_DEVICE static int weights_of(int rows, const OutputTile& tile) {
    return min(max(rows - tile.n, 0), !C::kGated && tile.is_subtile() ? kSubtileN : C::kTileN);
  }
};

// A CTA's rank in its cluster, and the same as coordinates along M, N and the splits of K.
template <class G>
struct ClusterCoord {
  int rank, m, n, split;

  DG_DEVICE ClusterCoord() {
    rank = blockIdx.x % G::kClusterSize;
    m = rank % G::kClusterM;
    n = rank / G::kClusterM % G::kClusterN;
    split = rank / G::kMulticast;
  }

  // Where the slices start that this CTA loads for its cluster.
  DG_DEVICE int first_token() const { return n * G::kSliceM; }
  DG_DEVICE int first_weight() const { return m * G::kSliceN; }

  // This CTA's share of a K of `blocks` blocks.
  DG_DEVICE KRange share_of(int blocks) const {
    return {blocks * split / G::kSplitK, blocks * (split + 1) / G::kSplitK};
  }
};

}  // namespace dg
