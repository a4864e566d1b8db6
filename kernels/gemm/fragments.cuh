// What a math thread keeps in its registers, in wgmma's layout.
#pragma once

#include "gemm/storage.cuh"
#include "ptx/launch.cuh"

namespace dg {

DG_DEVICE Tile uniform(const Tile& tile) {
  using ptx::uniform;
  return {short(uniform(tile.group)), short(uniform(tile.flags)), uniform(tile.m),
          uniform(tile.n), uniform(tile.m_end)};
}

// One thread's share of a tile.
//
// A sum and its product must lie in different register banks, one even and one odd, or promotion
// takes twice as long. Values that move as a vector get neighbouring registers, as products do. So
// wherever sums move as a vector, each pair changes places, which pins them to the other bank.
template <class G>
struct Sums {
  float values[G::kRowBlocks][G::kCols / 2];

  // The first of the 16 rows that `warp` holds in a row block.
  DG_DEVICE static int first_row(int warp, int row_block) {
    return (warp / 4 * G::kRowBlocks + row_block) * 64 + warp % 4 * 16;
  }

  // Where value i lies among those 16 rows and the tile's columns.
  DG_DEVICE static int row(int i, u32 lane = ptx::lane()) { return lane / 4 + 8 * (i / 2 % 2); }
  DG_DEVICE static int col(int i, u32 lane = ptx::lane()) {
    return 8 * (i / 4) + 2 * (lane % 4) + i % 2;
  }
};

// The scales of one step, which is one product of 64 rows by kWgmmaCols.
template <class G>
struct StepScales {
  static constexpr int kValues = G::kWgmmaCols / 2;
  float a[G::kSwap ? kValues / 2 : 2], b[G::kSwap ? 1 : G::kGranules];

  DG_DEVICE void load(const Slab<G>& slab, int block, int warp, int step) {
    const int row = Sums<G>::first_row(warp, step / G::kColParts);
    if constexpr (G::kSwap) {
      b[0] = slab.b[block][u32(row) / G::kGranule];
#pragma unroll
      for (int v = 0; v < kValues; v += 4) {
        const int col = Sums<G>::col(step % G::kColParts * kValues + v);
        const float2 pair = *reinterpret_cast<const float2*>(&slab.a[block][col]);
        a[v / 2] = pair.x, a[v / 2 + 1] = pair.y;
      }
    } else {
      a[0] = slab.a[block][row + Sums<G>::row(0)];
      a[1] = slab.a[block][row + Sums<G>::row(2)];
      // The compiler drops the granules that this step does not touch.
#pragma unroll
      for (int i = 0; i < G::kGranules; ++i) b[i] = slab.b[block][i];
    }
  }

  DG_DEVICE static constexpr int granule_of(int step, int v) {
    return (step % G::kColParts * G::kWgmmaCols + 8 * (v / 4)) / G::kGranule;
  }

  DG_DEVICE float of(int step, int v) const {
    if constexpr (G::kSwap) {
      return a[v / 4 * 2 + v % 2] * b[0];
    } else {
      return a[v / 2 % 2] * b[granule_of(step, v)];
    }
  }
};

}  // namespace dg
