// The FP8 block-scaled GEMM. The renderer defines `Config` ahead of this file; every size of the
// problem is a run-time argument.
//
// A CTA is one to three math warpgroups and a producer warpgroup, in which two warps load the
// scales, one loads the operands, and one stores the results.
#include "gemm/clear_padding.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/load_operands.cuh"
#include "gemm/load_scales.cuh"
#include "gemm/mainloop.cuh"
#include "gemm/scheduler.cuh"
#include "gemm/split_k.cuh"
#include "gemm/store_tiles.cuh"

namespace dg {

using G = Geometry<Config>;
static_assert(sizeof(SharedStorage<G>) == G::kSmemBytes, "Python plans with another size");

constexpr int kLoaderWarp = G::kMathWarps + G::kScaleWarps;

// A warp sets up one barrier at a time, so four share the work.
DG_DEVICE void set_up(SharedStorage<G>& shared, int warp) {
  if (warp >= 4 || !ptx::elect_one()) return;
  if (warp == 0) {
    shared.stage_ring.init_full(1);
  } else if (warp == 1) {
    shared.stage_ring.init_empty(G::kMathWarps * G::kMulticast);
  } else if (warp == 2) {
    // A thread that fills a slab arrives twice: for its copies, and for its stores.
    shared.slab_ring.init_full(2 * 32 * G::kScaleWarps);
    shared.slab_ring.init_empty(32 * G::kMathWarps);
  } else {
    shared.staging_ring.init_full(32 * G::kMathWarps);
    shared.staging_ring.init_empty(32);
#pragma unroll
    for (int i = 0; G::kSplitK > 1 && i < G::kMathWarps; ++i) shared.exchange[i].init(1);
  }
  ptx::fence_barrier_init();
}

DG_DEVICE void compute(const GemmParams& p, const Place<G>& place, SharedStorage<G>& shared,
                       int warp) {
  Mainloop<G> mainloop(place, shared, warp);
  SplitK<G> split(place, shared, warp);
  Cursor<1> staging_at;
  ptx::wait_for_preceding_kernel();
  for (Tile next = mainloop.first_tile(); __all_sync(kAllLanes, next.group >= 0);) {
    const Tile tile = uniform(next);
    Sums<G> sums;
    split.begin_tile();
    next = mainloop.run(sums, tile, p.bias != nullptr, p.keeps_step);
    split.exchange(sums);
    if (split.owns()) Epilogue<G>(p, shared, warp).store(sums, tile, staging_at, next.group < 0);
    staging_at.advance();
    // Proves convergence to the compiler, which then keeps the main loop in uniform registers.
    __syncwarp();
  }
  Epilogue<G>(p, shared, warp).finish();
}

// The loading warps share this loop, so that the kernel holds the scheduler's code only once.
//
// A batched GEMM gives every CTA a first tile, which is prepared early: while the barriers are set
// up and the preceding kernel runs. The other layouts must wait to read their routing.
DG_DEVICE void load(const GemmParams& p, const Place<G>& place, SharedStorage<G>& shared,
                    bool loads_operands) {
  OperandLoader<G> operands(p, place, shared);
  ScaleLoader<G> scales(p, place, shared);
  const bool is_batched = p.layout == Layout::kBatched;
  if (!is_batched) {
    if (loads_operands) operands.prefetch_experts();
    wait_for_set_up<G>();
    ptx::wait_for_preceding_kernel();
  }
#pragma unroll 1
  for (Scheduler<G> work(p, place); work.next(); __syncwarp()) {
    const bool is_early = is_batched && work.is_at_first_tile();
    if (loads_operands) {
      if (work.expert >= 0) operands.load_tile(work.tile, work.expert, is_early);
    } else {
      if (work.expert >= 0) scales.load_tile(work.tile, work.expert, is_early);
      // These warps run several blocks ahead of the math, so they have the time.
      if (p.layout == Layout::kContiguous && place.part == 0) clear_padding<G>(p, work.tile);
    }
  }
  loads_operands ? operands.finish() : scales.finish();
}

extern "C" __global__ void __launch_bounds__(G::kThreads, G::kCtasPerSm)
    dg_aot_gemm(const __grid_constant__ GemmParams p) {
  extern __shared__ __align__(1024) u8 memory[];
  SharedStorage<G>& shared = *reinterpret_cast<SharedStorage<G>*>(memory);
  const Place<G> place(p.k_blocks);
  const int warp = ptx::uniform(threadIdx.x / 32);

  // All warps start with an equal share of the registers. The producers give up most of theirs.
  if (warp < G::kMathWarps) {
    set_up(shared, warp);
    wait_for_set_up<G>();
    if constexpr (G::kProducerRegisters > 0) ptx::grow_registers<G::kMathRegisters>();
    compute(p, place, shared, warp);
  } else {
    if constexpr (G::kProducerRegisters > 0) ptx::shrink_registers<G::kProducerRegisters>();
    if (warp <= kLoaderWarp) {
      load(p, place, shared, warp == kLoaderWarp);
    } else {
      store_tiles(p, shared);
    }
  }
}

}  // namespace dg
