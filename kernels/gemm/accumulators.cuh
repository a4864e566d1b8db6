// One math thread's share of a tile's FP32 results, in wgmma's layout.
#pragma once

#include "ptx/launch.cuh"

namespace dg {

// For a value that takes two instructions to promote. ptxas has every other FFMA yield, so that the
// other warpgroup can issue its products, but no FMUL. The zero makes this one an FFMA too.
DG_DEVICE float multiply_yielding(float x, float y) { return __fmaf_rn(x, y, 0.0f); }

// An accumulator and the product that is added to it must lie in different register banks, one even
// and one odd, or promotion takes twice as long. Values that move as a vector get neighbouring
// registers, as products do. So wherever accumulators move as a vector, the two of each pair are
// swapped, which pins them to the other bank.
template <class G>
struct Accumulators {
  float values[G::kRowBlocks][G::kCols / 2];

  // The first of the 16 rows that `warp` holds in a row block.
  DG_DEVICE static int first_row(int warp, int row_block) {
    return warp / 4 * G::kWarpgroupStep + row_block * G::kRowBlockStep + warp % 4 * G::kWarpStep;
  }

  // Where value i lies among those 16 rows and the tile's columns.
  DG_DEVICE static int row(int i, u32 lane = ptx::lane()) { return lane / 4 + 8 * (i / 2 % 2); }
  DG_DEVICE static int col(int i, u32 lane = ptx::lane()) {
    return 8 * (i / 4) + 2 * (lane % 4) + i % 2;
  }

  // An order of the columns in which, of every 16, the four that a thread holds lie side by side.
  DG_DEVICE static u32 place_of(u32 col) { return (col & ~14u) | (col & 6) << 1 | (col & 8) >> 2; }
};

}  // namespace dg
