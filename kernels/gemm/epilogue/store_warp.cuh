// The warp that sends staged tiles to `out`.
//
// Issuing a TMA store blocks while earlier ones drain. This warp blocks in place of the math warps,
// and issues a few at a time so that loads can pass between. No product follows a CTA's last tile,
// so the math warps store that one themselves.
#pragma once

#include "gemm/params.cuh"
#include "gemm/storage.cuh"

namespace dg {

template <class G>
DG_DEVICE void store_staged_tiles(const GemmParams& p, SharedStorage<G>& shared) {
  using Epilogue = typename G::Epilogue;
  if (!p.out_is_packed) return;
  if (ptx::elect_one()) ptx::prefetch_map(p.out_map);
  if constexpr (Epilogue::kHasStoreWarp) {
    for (RingPosition<1> at;; at.advance()) {
      shared.staging_ring.wait_full(at);
      const OutputTile tile = uniform(shared.staged);
      if (tile.group < 0) return;
      ptx::fence_for_async_proxy();
#pragma unroll 1
      for (int warp = 0; warp < G::kMathWarps; ++warp) {
        const Epilogue epilogue(p, shared, warp);
        if (epilogue.can_use_tma(tile)) epilogue.template send_chunks<Epilogue::kChunks>(tile, 0);
        ptx::commit_stores();
        // With few stages, a load can afford to queue behind only one warp's results.
        ptx::wait_stores_read<(G::kStages > 3)>();
      }
      ptx::wait_stores_read<0>();
      shared.staging_ring.empty[0].arrive();
    }
  }
}

}  // namespace dg
