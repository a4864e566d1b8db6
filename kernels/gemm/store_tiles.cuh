// The warp that sends staged tiles to `out`.
//
// TMA takes stores slowly, and whoever hands them over waits. This warp waits in place of the math
// warps, and hands over a little at a time so that loads can pass between. A CTA's last tile has
// nothing to hide behind, so the math warps store that one themselves.
#pragma once

#include "gemm/epilogue.cuh"

namespace dg {

template <class G>
DG_DEVICE void store_tiles(const GemmParams& p, SharedStorage<G>& shared) {
  // For the operands' loader, which has no time to spare.
  if (ptx::elect_one()) {
    if (p.n >= G::kBoxN) ptx::prefetch_map(p.b_maps.full_box);
    if (p.m >= G::kSliceM) ptx::prefetch_map(p.a_maps.full_box);
    if (p.short_rows < G::kSliceM) ptx::prefetch_map(p.a_maps.short_box);
    if (u32(p.n) % G::kBoxN) ptx::prefetch_map(p.b_maps.short_box);
  }
  wait_for_set_up<G>();
  if (!p.out_is_packed) return;
  if (ptx::elect_one()) ptx::prefetch_map(p.out_map);
  if (!Epilogue<G>::kCanDelegate) return;
  for (Cursor<1> at;; at.advance()) {
    shared.staging_ring.wait_full(at);
    const Tile tile = uniform(shared.staged);
    if (tile.group < 0) return;
    ptx::fence_for_tma();
#pragma unroll 1
    for (int warp = 0; warp < G::kMathWarps; ++warp) {
      const Epilogue<G> epilogue(p, shared, warp);
      if (epilogue.suits_tma(tile)) epilogue.template send_chunks<Epilogue<G>::kChunks>(tile, 0);
      ptx::commit_stores();
      // With few stages, a load can afford to queue behind only one warp's results.
      ptx::wait_stores_read<(G::kStages > 3)>();
    }
    ptx::wait_stores_read<0>();
    shared.staging_ring.empty[0].arrive();
  }
}

}  // namespace dg
