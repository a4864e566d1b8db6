// The warp that sends staged tiles to `out`.
//
// TMA takes stores slowly, and whoever hands them over waits. This warp waits in place of the math
// warps, and hands over a little at a time so that loads can pass between. A CTA's last tile has
// nothing to hide behind, so the math warps store that one themselves.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/scheduler.cuh"

namespace dg {

template <class G>
DG_DEVICE void store_tiles(const GemmParams& p, const Place<G>& place, SharedStorage<G>& shared) {
  wait_for_set_up<G>();
  if (!p.out_is_packed) return;
  if (ptx::elect_one()) ptx::prefetch_map(p.out_map);
  if (!Epilogue<G>::kCanDelegate) return;
  Scheduler<G> scheduler(p, place);
  ptx::wait_for_preceding_kernel();
  if (!scheduler.next()) return;
  Cursor<1> at;
  for (Tile tile = scheduler.tile; scheduler.next(); tile = scheduler.tile, at.advance()) {
    shared.staging_ring.wait_full(at);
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
