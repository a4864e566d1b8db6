// The loader whose rows of `a` are a list of tokens, so that a token is quantised once for all its
// experts. TMA cannot gather, so two warps copy the tokens in cells of 16 bytes.
//
// Each of their instructions delays a math warp, so a cell takes two: its address, and its copy.
#pragma once

#include "gemm/load/tma.cuh"

namespace dg {

template <class G>
class GatheringLoader : public TmaLoader<G> {
  using Base = TmaLoader<G>;
  // Eight lanes take a token's line, so the two warps take eight tokens a step.
  static constexpr int kSteps = G::kTileM / 8;
  // A producer has too few registers for more tokens. The eight lanes then share them out.
  static constexpr int kSharers = kSteps > 16 ? 8 : 1, kHeld = ceil_div(kSteps, kSharers);
  static_assert(G::kClusterN == 1, "tokens are not multicast");

 public:
  static constexpr bool kTokensByTma = false, kGathers = true;
  static constexpr int kArrivals = Base::kArrivals + 64;

  using Base::Base;

  DG_DEVICE static int token_of(const GemmParams& p, int row) {
    return G::all_of(p).token_of_row[row];
  }

  DG_DEVICE void load_tile(const Tile& tile, int expert, bool is_early) {
    const TokenSource& x = G::all_of(this->p).tokens;
    const u32 thread = kSharers > 1 ? ptx::fresh_thread() : threadIdx.x;
    const u32 row = thread % 64 / 8, cell = thread % 8;
    rows = ptx::uniform(tile.m_end - tile.m);
    // The last token stands in for the rows behind it.
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int step = i * kSharers + cell % kSharers;
      tokens[i] = token_of(this->p, min(tile.m + 8 * step + int(row), tile.m_end - 1));
    }
    source = x.data + tile.k.first * kLineBytes + 16 * cell;
    // TMA's swizzle: a line's number flips that of each of its cells.
    offset = row * kLineBytes + 16 * (cell ^ row), end = x.k - 16 / G::kTokenBytes * cell;
    Base::load_tile(tile, expert, is_early);
  }

  DG_DEVICE void load_beside_tma(u32 stage, ptx::Barrier& full, int k) {
    const int row_bytes = G::all_of(this->p).tokens.row_bytes;
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      // Swapped tiles are often far from full.
      if ((i == 2 || i == 8 || (G::kSwap && i % 4 == 0 && i > 0)) && rows <= 8 * i) break;
      int token = tokens[i / kSharers];
      if constexpr (kSharers > 1) token = __shfl_sync(kAllLanes, token, i % kSharers, kSharers);
      const u8* const from = ptx::row_address(source, token, row_bytes);
      ptx::copy_cell(stage + offset + 8 * i * kLineBytes, from, k < end ? 16 : 0);
    }
    full.arrive_after_copies();
    source += kLineBytes;
  }

  DG_DEVICE void finish() {
    Base::finish();
    ptx::wait_words();
  }

 private:
  int tokens[kHeld];
  const u8* source;  // this thread's cell of the first token, in the next block
  u32 offset;        // of its first cell in a stage
  int rows, end;     // a block that starts at `end` or later has no such cell
};

}  // namespace dg
