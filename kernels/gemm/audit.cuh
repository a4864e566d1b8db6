// The rows of `out` that no product reaches: those of no group become zeros, and those whose
// routing is bad become NaN. Bad routing is also reported to the host.
#pragma once

#include "gemm/row_layouts.cuh"

namespace dg {

constexpr u32 kNanInAnyType = ~0u;

// A warp fills `bytes` of a row of `out`.
DG_DEVICE void fill_row(const GemmParams& p, u8* start, int bytes, u32 bits) {
  const int cell_bytes = p.out_aligned ? bytes & -16 : 0, lane = ptx::fresh_lane();
#pragma unroll 1
  for (int at = 16 * lane; at < cell_bytes; at += 16 * 32) {
    *reinterpret_cast<uint4*>(start + at) = make_uint4(bits, bits, bits, bits);
  }
#pragma unroll 1
  for (int at = cell_bytes + 2 * lane; at < bytes; at += 2 * 32) {
    *reinterpret_cast<u16*>(start + at) = bits;
  }
}

// For the contiguous layout. The scale warps call it together, and take every other row. The
// epilogue leaves these rows alone.
template <class G>
DG_DEVICE void fill_padding(const GemmParams& p, const OutputTile& tile) {
  static_assert(G::kScaleWarps == 2, "the rows are shared by their parity");
  const int end = min(tile.m + G::kTileM, p.m), size = size_of(p.out_type);
  const int first = tile.has_holes() ? tile.m : max(tile.m, tile.m_end);
  const int width = tile.is_subtile() ? G::kSubtileN : G::kTileN;
  const int bytes = min(max(p.n - tile.n, 0), width) * size;
#pragma unroll 1
  for (int row = first + ptx::uniform(threadIdx.x / 32 % 2); row < end; row += 2) {
    if (row < tile.m_end && !is_padding(p, row)) continue;
    u8* const start = p.out + row * p.out_row_bytes + i64(tile.n) * size;
    fill_row(p, start, bytes, tile.is_spoiled() ? kNanInAnyType : 0);
  }
}

// For the contiguous layout. The warps that load have no register to spare for a report, so the
// math warps of all CTAs look at each block again, after their last tile.
template <class G>
DG_DEVICE void report_bad_blocks(const GemmParams& p, int warp) {
  using Rows = ContiguousRows<G>;
  const u32 blocks = ceil_div(p.m, Rows::kBlockRows), warps = G::kMathWarps * gridDim.x;
#pragma unroll 1
  for (u32 block = warp * gridDim.x + blockIdx.x; block < blocks; block += warps) {
    Tile tile = {};
    Rows::read_expert(p, tile, block * Rows::kBlockRows);
    if (tile.is_spoiled()) return Rows::report(p);
  }
}

// For a routing of counts or ends. All math warps check it while they wait for their first tile, so
// that it delays no load.
template <class G>
DG_DEVICE bool has_bad_bounds(const GemmParams& p, int warp) {
  constexpr int kThreads = 32 * G::kMathWarps;
  if (!G::Scheduler::has_bounds(p)) return false;
  const Bounds bounds = G::Scheduler::bounds(p);
  const bool found = bounds.finds_bad<kThreads>(32 * warp + ptx::fresh_lane());
  return __any_sync(kAllLanes, ptx::any_among<kThreads>(found));
}

// The math warps of all CTAs fill the rows of no group. One bad count or end puts every group's
// rows in doubt, so all of `out` then becomes NaN.
template <class G>
DG_DEVICE void fill_unowned(const GemmParams& p, int warp, bool is_bad) {
  constexpr int kWarps = G::kMathWarps;
  constexpr int kPieceCols = 1 << 28;  // whose bytes fit in an int
  if (!G::Scheduler::has_bounds(p) || !(is_bad || p.clears_unowned)) return;
  const bool is_packed = p.layout == RowLayout::kGrouped;
  const int size = size_of(p.out_type);
  u32 row = blockIdx.x * kWarps + warp;
  if (is_bad && !row && !ptx::fresh_lane()) G::Scheduler::bounds(p).report(p.reporter);
  if (is_packed && !is_bad) row += p.routing_at(p.groups - 1);
#pragma unroll 1
  for (u32 group = 0;; row += gridDim.x * kWarps) {
    group += row / p.m, row %= p.m;
    if (group >= (is_packed ? 1 : p.groups)) return;
    if (!is_bad && !is_packed && row < p.routing_at(group)) continue;
    u8* const start = p.out + group * p.out_group_bytes + row * p.out_row_bytes;
#pragma unroll 1
    for (u32 col = 0; col < p.n; col += kPieceCols) {
      const int bytes = min(p.n - col, kPieceCols) * size;
      fill_row(p, start + i64(col) * size, bytes, is_bad ? kNanInAnyType : 0);
    }
  }
}

}  // namespace dg
