// Writes zeros to the rows of `out` that the contiguous layout marks as padding.
#pragma once

#include "gemm/row_layouts.cuh"

namespace dg {

// The scale warps call it together, and take every other row. The epilogue leaves these rows alone.
template <class G>
DG_DEVICE void clear_padding(const GemmParams& p, const OutputTile& tile) {
  static_assert(G::kScaleWarps == 2, "the rows are shared by their parity");
  const int end = min(tile.m + G::kTileM, p.m), size = size_of(p.out_type);
  const int first = tile.has_holes() ? tile.m : max(tile.m, tile.m_end);
  const int width = tile.is_subtile() ? G::kSubtileN : G::kTileN;
  const int bytes = min(max(p.n - tile.n, 0), width) * size;
  const int cell_bytes = p.out_aligned ? bytes & -16 : 0;
  const int lane = ptx::fresh_lane(), parity = ptx::uniform(threadIdx.x / 32 % 2);
#pragma unroll 1
  for (int row = first + parity; row < end; row += 2) {
    if (row < tile.m_end && !is_padding(p, row)) continue;
    u8* const start = p.out + row * p.out_row_bytes + i64(tile.n) * size;
#pragma unroll 1
    for (int at = 16 * lane; at < cell_bytes; at += 16 * 32) {
      *reinterpret_cast<uint4*>(start + at) = make_uint4(0, 0, 0, 0);
    }
#pragma unroll 1
    for (int at = cell_bytes + 2 * lane; at < bytes; at += 2 * 32) {
      *reinterpret_cast<u16*>(start + at) = 0;
    }
  }
}

}  // namespace dg
