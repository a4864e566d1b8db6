// A config's derived sizes, and the shared memory that they add up to.
//
// `m` counts tokens and `n` counts rows of the weights. `rows` and `cols` are wgmma's own sides:
// rows are tokens and cols are weights, or the reverse when the operands are swapped.
#pragma once

#include "gemm/pipeline.cuh"
#include "ptx/launch.cuh"

namespace dg {

template <class Config>
struct Geometry : Config {
  using C = Config;
  static constexpr int kRows = C::kSwap ? C::kTileN : C::kTileM;
  static constexpr int kCols = C::kSwap ? C::kTileM : C::kTileN;
  static constexpr int kRowBlocks = kRows / (64 * C::kWarpgroups);  // for each warpgroup
  static constexpr int kColParts = kCols / C::kWgmmaCols;
  static constexpr int kWarpValues = kRowBlocks * kCols / 2;  // accumulators of one thread

  // A tile that takes two products across can also run as one of its halves, which two CTAs share
  // out when the last wave would leave most SMs idle. The bits stay the same.
  static constexpr bool kHalves = C::kHalvesTiles;
  static constexpr int kHalfN = C::kTileN / 2;

  // The CTAs that share a tile of an operand each fetch a slice of it for all of them. A box of
  // weights is at most half a tile where tiles can be halved.
  static constexpr int kSliceM = C::kTileM / C::kClusterN, kSliceN = C::kTileN / C::kClusterM;
  static constexpr int kBoxesN = kHalves ? 2 / C::kClusterM : 1, kBoxN = kSliceN / kBoxesN;

  static constexpr int kMathWarps = 4 * C::kWarpgroups;
  static constexpr int kScaleWarps = 2;
  static constexpr int kThreads = 128 * (C::kWarpgroups + 1);

  // What one cluster covers.
  static constexpr int kSpanM = C::kTileM * C::kClusterM, kSpanN = C::kTileN * C::kClusterN;
  static constexpr int kMulticast = C::kClusterM * C::kClusterN;
  static constexpr int kClusterSize = kMulticast * C::kSplitK;
  // With K split, math warp w of the CTA with part w % kSplitK adds and stores that warp's values.
  static constexpr int kStoringWarps = ceil_div(kMathWarps, C::kSplitK);

  // Tiles start on multiples of kTileN, so no run of kGranule weights crosses a scale block.
  static constexpr int kLowestBit = C::kTileN & -C::kTileN;
  static constexpr int kGranule = kLowestBit < kScaleBlock ? kLowestBit : kScaleBlock;
  static constexpr int kGranules = C::kTileN / kGranule;

  static_assert(kRowBlocks * 64 * C::kWarpgroups == kRows, "wgmma has 64 rows");
  static_assert(kColParts * C::kWgmmaCols == kCols && C::kWgmmaCols % 8 == 0,
                "wgmma's width is a multiple of 8");
  static_assert(C::kTileM <= 256 && C::kTileN <= 256, "a TMA box has at most 256 rows");
  static_assert(C::kTileM % (8 * C::kClusterN) == 0 && C::kTileN % (8 * C::kClusterM) == 0,
                "each CTA multicasts whole swizzle atoms of 8 rows");
  static_assert(C::kTileN % 16 == 0, "the epilogue stores 16 weights at a time");
  static_assert(kCols % 16 == 0 || kCols == 8, "and 16 tokens, or the only 8");
  static_assert(!kHalves || (!C::kSwap && kColParts == 2 && kRowBlocks == 1 &&
                             kHalfN % C::kChunkCols == 0 && C::kClusterM <= 2),
                "a half is one product, whole chunks of results, and one box of weights");
  static_assert(kClusterSize <= 8, "larger clusters are not portable");
};

// Each warp calls it once, as late as it can: after it the barriers are ready, in every CTA of
// the cluster.
template <class G>
DG_DEVICE void wait_for_set_up() {
  __syncwarp();
  if constexpr (G::kClusterSize > 1) {
    ptx::cluster_sync();
  } else {
    asm volatile("barrier.sync 1, %0;" ::"n"(G::kThreads) : "memory");
  }
}

// A CTA's place in its cluster, and its part of K.
template <class G>
struct Place {
  int rank, m, n, part, first_block, end_block;

  DG_DEVICE explicit Place(int k_blocks) {
    rank = blockIdx.x % G::kClusterSize;
    m = rank % G::kClusterM;
    n = rank / G::kClusterM % G::kClusterN;
    part = rank / G::kMulticast;
    first_block = k_blocks * part / G::kSplitK;
    end_block = k_blocks * (part + 1) / G::kSplitK;
  }
};

struct alignas(16) Tile {
  static constexpr int kHalf = 1, kHoles = 2;

  short group;  // of `a` and `out`; negative once the work is done
  short flags;
  int m, n;   // the first token and the first weight
  int m_end;  // tokens from here on belong to another group, or to none

  // Only the first half of its weights count.
  DG_DEVICE bool is_half() const { return flags & kHalf; }
  // Some of its rows before `m_end` are padding of the contiguous layout.
  DG_DEVICE bool has_holes() const { return flags & kHoles; }
};

// One block of K of both operands.
template <class G>
struct alignas(1024) Stage {
  u8 a[G::kTileM][kScaleBlock];
  u8 b[G::kTileN][kScaleBlock];

  DG_DEVICE const u8* row(int index) const { return G::kSwap ? b[index] : a[index]; }
  DG_DEVICE const u8* col(int index) const { return G::kSwap ? a[index] : b[index]; }
};

// Everything else that the math warps need for a few blocks of K.
template <class G>
struct alignas(16) Slab {
  Tile tile;
  float bias[G::kTileN];  // each pair has changed places: see `Sums`
  // The padding spreads one token's scales over the banks, for row-major sources.
  alignas(16) float a[G::kSlabBlocks][G::kTileM + 4];
  float b[G::kSlabBlocks][ceil_div(G::kGranules, 4) * 4];
};

// The partial sums that the other parts of K send to one warp.
template <class G>
struct Inbox {
  float4 values[G::kSplitK > 1 ? G::kStoringWarps * (G::kSplitK - 1) * G::kWarpValues * 8 : 1];

  DG_DEVICE float4* slot(int warp, int sender) {
    return &values[(warp / G::kSplitK * (G::kSplitK - 1) + sender) * G::kWarpValues * 8];
  }
};

template <class G>
struct SharedStorage {
  Stage<G> stages[G::kStages];
  u8 staging[G::kStoringWarps][G::kStagingBytes];
  union {
    Inbox<G> inbox;
    Tile staged;  // whose results `staging` holds for `store_tiles`, which needs K whole
  };
  Slab<G> slabs[G::kSlabs];
  Ring<G::kStages> stage_ring;
  Ring<G::kSlabs> slab_ring;
  Ring<1> staging_ring;
  ptx::Barrier exchange[G::kMathWarps];
};

}  // namespace dg
